"""The recipe on tiny models, and its models as rewards."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from tests import processes, tiny
from tests.reward_training.helpers import BRIEF, encoder, rows, train, written
from tests.scripts.recipes import QUICK, call, report
from tests.test_docs import shell_lines
from trl_ext.commands.table import COMMANDS
from trl_ext.errors import UsageError
from trl_ext.publishing.model_card import model_card
from trl_ext.reward_training.trainer import LabelTrainer
from trl_ext.rewards import ProcessRewardInstructor, RewardModel
from trl_ext.shipped import RECIPES

LORA = ("--use_peft", "--lora_target_modules", "all-linear")
KEYS = ("input_ids", "attention_mask")
NO_PAUSES = ("--eval_strategy", "no", "--save_strategy", "no")


def base(folder, kind):
    if kind == "bert":
        return encoder(folder / "base")
    return tiny.saved(folder / "base", tiny.model("llama" if kind == "chat" else kind), chat=kind == "chat")


@pytest.fixture(autouse=True)
def _no_plot(monkeypatch):
    monkeypatch.setattr("trl_ext.training.judged.plot_curves", lambda *_: None)


@pytest.fixture
def trainers(monkeypatch):
    built, original = [], LabelTrainer.train
    monkeypatch.setattr(LabelTrainer, "train", lambda self: built.append(self) or original(self))
    return built


def inputs_of(reward):
    """The rows of tokens that its model will be given, without padding."""
    seen = []

    def record(module, args, kwargs):
        seen.extend(ids[mask.bool()].tolist() for ids, mask in zip(*(kwargs[key] for key in KEYS), strict=True))

    reward._classifier.model.register_forward_pre_hook(record, with_kwargs=True)
    return seen


@pytest.mark.parametrize(
    ("kind", "flags", "first"),
    [
        ("bert", LORA, "<s> a </s> {} </s>"),
        ("chat", (), "<s> user a </s> bot {} </s>"),
        pytest.param("gpt2", ("--max_length", 8), "a {} </s>", marks=pytest.mark.matrix),
        pytest.param("t5", LORA, "a {} </s>", marks=pytest.mark.matrix),
        pytest.param("chat", ("--use_chat_template", "false", *LORA), "a {} </s>", marks=pytest.mark.matrix),
    ],
)
def test_pairs_are_learned_and_then_scored_on_the_same_tokens(tmp_path, trainers, kind, flags, first):
    table = rows("pairs")
    table[1]["prompt"] = "a b c d " * 3
    held_out = written(tmp_path / "eval.jsonl", table[:12])
    result = train(tmp_path, base(tmp_path, kind), table, "--eval_file", held_out, *NO_PAUSES, *flags)
    assert result["after"] == {"accuracy": 1.0} and result["verdict"] == "better"
    assert result["baselines"]["length"]["accuracy"] == 0.5
    encoded = list(trainers[0].eval_dataset["chosen_ids"])
    assert encoded[0] == tiny.ids(first.format(table[0]["chosen"]))
    with torch.no_grad():
        wanted = [trainers[0].model.eval()(input_ids=torch.tensor([ids])).logits.item() for ids in encoded]
    reward = RewardModel(str(tmp_path / "reward"))
    seen, texts = inputs_of(reward), [" " + row["chosen"] for row in table[:12]]
    # Whether prompts arrive as text or as chats depends on the policy.
    for prompts in ([row["prompt"] for row in table], [[{"role": "user", "content": row["prompt"]}] for row in table]):
        seen.clear()
        assert reward(prompts[:12], texts) == pytest.approx(wanted, abs=1e-4)
        assert sorted(seen) == sorted(encoded)


@pytest.mark.parametrize(
    ("labels", "kind", "flags"),
    [
        ("spans", "bert", ("--max_length", 10, "--gradient_accumulation_steps", 2)),
        ("steps", "chat", LORA),
        pytest.param("steps", "bert", LORA, marks=pytest.mark.matrix),
        pytest.param("spans", "gpt2", (), marks=pytest.mark.matrix),
    ],
)
def test_steps_are_learned_and_then_scored_on_the_same_tokens(tmp_path, trainers, labels, kind, flags):
    held_out = written(tmp_path / "eval.jsonl", rows(labels)[:12])
    result = train(tmp_path, base(tmp_path, kind), rows(labels), "--eval_file", held_out, *NO_PAUSES, *flags)
    assert result["after"] == {"auc": 1.0} and result["verdict"] == "better"
    assert result["baselines"].keys() == {"position", "length", "chance"}
    instructor, table = ProcessRewardInstructor(str(tmp_path / "reward")), rows("spans")[:12]
    seen = inputs_of(instructor)
    steps = [instructor.split(row["completion"]) for row in table]
    paid = torch.tensor(instructor.score_sentences([row["prompt"] for row in table], steps))
    assert sorted(seen) == sorted(trainers[0].eval_dataset["input_ids"])
    _, margins = trainers[0]._score(trainers[0].eval_dataset)
    assert (3 * paid).flatten().tolist() == pytest.approx(torch.tensor(margins).sigmoid().tolist(), abs=1e-4)
    is_sound = torch.tensor([row["labels"] for row in rows("steps")[:12]])
    assert paid[is_sound].min() > paid[~is_sound].max()


def test_a_model_that_learned_nothing_gets_a_warning(tmp_path, capsys):
    table = [row | {"completions": ["a cat"] * 3, "labels": [True, True, False]} for row in rows("steps")]
    result = train(tmp_path, base(tmp_path, "bert"), table, "--max_steps", 1, *NO_PAUSES)
    assert result["verdict"] != "better" and result["baselines"]["position"]["auc"] == 1
    printed = capsys.readouterr().out
    assert "before you train a policy on it" in printed and "than position alone" in printed
    folder = str(tmp_path / "reward")
    model, tokenizer = (each.from_pretrained(folder) for each in (hf.AutoModelForTokenClassification, hf.AutoTokenizer))
    assert "ProcessRewardInstructor('me/reward')" in model_card("me/reward", model, tokenizer, {}, result)
    with pytest.raises(UsageError, match="holds a reward model"):
        call("trl_ext/commands/predict.py", "--model_name_or_path", folder)


@pytest.mark.parametrize("labels", ["spans", pytest.param("pairs", marks=pytest.mark.matrix)])
def test_a_resumed_run_ends_as_the_whole_one_and_other_labels_are_refused(tmp_path, labels):
    model, flags = base(tmp_path, "bert"), ("--max_steps", 4, "--save_steps", 2, "--eval_steps", 2)
    whole = train(tmp_path, model, rows(labels), *flags)
    weights = {name: value.clone() for name, value in load_file(tmp_path / "reward/model.safetensors").items()}
    shutil.rmtree(tmp_path / "reward/checkpoint-4")
    with pytest.raises(UsageError, match="trained on other labels"):
        train(tmp_path, model, rows(labels, 70), *flags, "--resume_from_checkpoint")
    assert train(tmp_path, model, rows(labels), *flags, "--resume_from_checkpoint")["after"] == whole["after"]
    assert not tiny.changed(weights, load_file(tmp_path / "reward/model.safetensors"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--center_rewards_coefficient", 0.1), "center_rewards_coefficient applies to preference pairs"),
        (("--eos_token", "a"), "eos_token is not supported"),
        (("--use_chat_template",), "use_chat_template needs preference pairs"),
        (("--max_length", 65), "reads at most 64 tokens"),
        (("--metric_for_best_model", "accuracy"), "is not measured. Choose one of: auc, loss"),
    ],
)
def test_an_option_that_cannot_work_is_refused(tmp_path, flags, message):
    with pytest.raises(UsageError, match=message):
        train(tmp_path, base(tmp_path, "bert"), rows("steps", 20), *flags)


@pytest.mark.matrix
def test_center_rewards_coefficient_and_margins_reach_trls_loss(tmp_path, trainers):
    model, flags = base(tmp_path, "bert"), ("--max_steps", 1, "--overwrite_output_dir", *NO_PAUSES)
    train(tmp_path, model, rows("pairs"), *flags)
    train(tmp_path, model, rows("pairs"), *flags, "--center_rewards_coefficient", 1000)
    train(tmp_path, model, [row | {"margin": 3} for row in rows("pairs")], *flags)
    plain, centered, wide = (tiny.logged(each, "train_loss")[0] for each in trainers)
    assert plain == pytest.approx(0.69, abs=0.02) and centered > plain + 0.01 and wide == pytest.approx(3.05, abs=0.03)


@pytest.mark.matrix
@pytest.mark.parametrize(("labels", "flags"), [("pairs", ()), ("spans", LORA)])
def test_it_trains_on_the_pretend_gpu(gpu, tmp_path, trainers, labels, flags):
    result = train(tmp_path, base(tmp_path, "bert"), rows(labels), *NO_PAUSES, *flags)
    assert all(weight.is_cuda for weight in trainers[0].model.parameters()) and min(result["after"].values()) > 0.95


@pytest.mark.matrix
def test_the_report_is_of_the_best_checkpoint_and_of_the_test_rows(tmp_path, trainers):
    flipped = [row | {"labels": [not label for label in row["labels"]]} for row in rows("steps")]
    files = ("--eval_file", written(tmp_path / "eval.jsonl", flipped))
    files += ("--test_file", written(tmp_path / "test.jsonl", rows("steps")))
    best = ("--load_best_model_at_end", "--metric_for_best_model", "auc", "--max_steps", 24, "--eval_steps", 2)
    result = train(tmp_path, base(tmp_path, "bert"), rows("steps"), *files, *best, "--save_steps", 2)
    _start, *during, last = tiny.logged(trainers[0], "eval_auc")
    assert result["after"]["auc"] == pytest.approx(max(during)) and max(during) > last and result["best_step"] < 24
    assert result["test"]["after"]["auc"] == pytest.approx(1 - max(during))


@pytest.mark.matrix
def test_an_adapter_resumes_and_goes_on_as_the_start_of_another_run(tmp_path):
    model, flags = base(tmp_path, "bert"), ("--max_steps", 4, "--save_steps", 2, "--eval_strategy", "no")

    def saved(folder):
        return {name: value.clone() for name, value in load_file(folder / "reward/adapter_model.safetensors").items()}

    train(tmp_path, model, rows("pairs"), *flags, *LORA)
    whole = saved(tmp_path)
    shutil.rmtree(tmp_path / "reward/checkpoint-4")
    train(tmp_path, model, rows("pairs"), *flags, *LORA, "--resume_from_checkpoint")
    assert not tiny.changed(whole, saved(tmp_path))
    (tmp_path / "next").mkdir()
    with pytest.raises(UsageError, match="another kind of rows"):
        train(tmp_path / "next", tmp_path / "reward", rows("spans"), *flags)
    train(tmp_path / "next", tmp_path / "reward", rows("pairs"), *flags, "--learning_rate", 1e-6)
    assert tiny.changed(whole, saved(tmp_path / "next"))
    torch.testing.assert_close(saved(tmp_path / "next"), whole, rtol=0, atol=1e-4)


@pytest.mark.matrix
def test_with_no_data_it_trains_on_the_built_in_sample(tmp_path):
    flags = ("--model_name_or_path", base(tmp_path, "bert"), "--max_steps", 1, *BRIEF, *NO_PAUSES)
    call("recipes/reward_model.py", *flags, "--output_dir", tmp_path / "reward")
    assert report(tmp_path / "reward")["prompts"] == 20


@pytest.mark.matrix
@pytest.mark.parametrize(("config", "labels"), [("multi_gpu", "pairs"), ("deepspeed_zero3", "spans")])
def test_two_ranks_score_each_held_out_row_once(tmp_path, config, labels):
    data = ("--train_file", written(tmp_path / "labels.jsonl", rows(labels, 130)), "--output_dir", tmp_path / "reward")
    flags = ("--model_name_or_path", base(tmp_path, "bert"), "--per_device_eval_batch_size", 4, "--save_steps", 20)
    processes.run("recipes/reward_model.py", *data, *flags, *BRIEF, config=config)
    result = report(tmp_path / "reward")
    assert (result["world_size"], result["prompts"], *result["after"].values()) == (2, 13, 1.0)
    reward = (RewardModel if labels == "pairs" else ProcessRewardInstructor)(str(tmp_path / "reward"))
    good, bad = reward(["a"] * 2, ["b cat", "b dog"])
    assert good > bad


@pytest.mark.slow
def test_the_manuals_three_commands_lead_from_labels_to_a_policy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    written(Path("labels.jsonl"), rows("spans"))
    written(Path("questions.jsonl"), tiny.prompts(200).select_columns("prompt"))
    written(Path("new.jsonl"), tiny.prompts(4).select_columns("prompt"))
    learning = ("--max_steps", 24, "--learning_rate", 1e-2, "--max_completion_length", 3, *NO_PAUSES)
    small = {
        "reward": ("--model_name_or_path", base(tmp_path, "bert"), *BRIEF, *NO_PAUSES),
        "ppo": ("--model_name_or_path", tiny.saved(tmp_path / "policy", tiny.model("t5")), *QUICK, *learning),
        "predict": (),
    }
    commands = shell_lines(processes.ROOT / "docs" / "reward_models.md")[:3]
    assert [words[1] for words in commands] == list(small)
    for _, name, *flags in commands:
        target = COMMANDS[name].target
        call(RECIPES / target if COMMANDS[name].is_recipe else f"{target.replace('.', '/')}.py", *flags, *small[name])
    assert report(Path("runs/reward"))["verdict"] == "better"
    assert report(Path("runs/policy"))["gain"]["reward"]["low"] > 0
    assert len(Path("answers.jsonl").read_text().splitlines()) == 4


def test_prompts_on_both_sides_are_announced(tmp_path, caplog):
    table = rows("pairs", 30)
    shared = ["--eval_file", written(tmp_path / "eval.jsonl", table[:2]), "--max_steps", 1, *NO_PAUSES]
    result = train(tmp_path, base(tmp_path, "bert"), table, *shared)
    assert "2 of the 2 validation rows have a document that is trained on" in caplog.text + result["reasons"][-1]
