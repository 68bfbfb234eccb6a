import json
import re
import shutil
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests import processes, tiny
from tests.dialogue.helpers import QUICK, RECIPE, SMALL, WORDS, logged, read_report, run_recipe
from trl_ext.dialogue import DialoguePolicy
from trl_ext.errors import UsageError

pytestmark = pytest.mark.slow

OWN_USER = """
from trl_ext.dialogue import RuleTracker, UserTurn

class Hasty:
    def start(self, goal, seed):
        return UserTurn([["inform", "hotel", "area", "the moon"]])

    def respond(self, system_acts):
        return UserTurn([], done=True, gave_up="no time")

class Deaf(RuleTracker):
    def update(self, user_acts):
        return {}
"""


def weights(folder):
    return load_file(folder / "model.safetensors")


def assert_same_run(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)
    for stage in ("before", "after"):
        assert read_report(first)[stage] == read_report(second)[stage]
    assert (first / "transcripts-after.txt").read_text() == (second / "transcripts-after.txt").read_text()


def test_the_report(finished):
    report = read_report(finished)
    assert (report["goals"], report["unsatisfiable_goals"], report["world_size"], report["steps"]) == (21, 0, 1, 6)
    assert report["baselines"]["rules"]["success_rate"] == 1
    assert report["before"]["success_rate"] > 0.3
    assert "fallback_rate" in report["with_fallback"].keys() - report["after"].keys()
    assert report["after"].keys() >= {"completion_rate", "booking_rate", "inform_precision", "inform_f1", "turns"}
    rate, z2 = report["after"]["success_rate"], 1.959964**2 / 21
    half = (z2 * rate * (1 - rate) + z2**2 / 4) ** 0.5
    wilson = [(rate + z2 / 2 + side * half) / (1 + z2) for side in (-1, 1)]
    assert report["success_interval"]["after"] == pytest.approx(wilson, abs=1e-6)
    assert not (finished / "README.md").exists()
    _, loading = AutoModelForCausalLM.from_pretrained(finished, output_loading_info=True)
    assert not loading["missing_keys"] and not loading["unexpected_keys"]


def test_imitation_ends_when_its_held_out_loss_stops_falling(finished):
    record = read_report(finished)["imitation"]
    *earlier, best, last = record["held_out_losses"]
    assert best < min(earlier) and best <= last
    assert (record["best_epoch"], record["converged"]) == (len(earlier) + 1, True)


def test_each_rollout_logs_success_and_kl_from_the_imitation_policy(finished):
    assert list(logged(finished, "env/success_rate")) == [1, 3, 5]
    first, *later = logged(finished, "kl").values()
    assert first == pytest.approx(0, abs=1e-6) and all(later)


def test_transcripts_put_failures_first_each_with_a_reason(finished):
    dialogues = (finished / "transcripts-before.txt").read_text().split("\n\n")
    failed = ["FAILURE" in dialogue for dialogue in dialogues]
    assert 0 < sum(failed) == round(21 * (1 - read_report(finished)["before"]["success_rate"]))
    assert failed == sorted(failed, reverse=True) == ["\nreason " in dialogue for dialogue in dialogues]
    assert len(set(re.findall(r"== (test\d+)", "".join(dialogues)))) == 21


@pytest.mark.parametrize(("model", "stage"), [("imitation", "before"), ("checkpoint-6", "after")])
def test_evaluating_alone_repeats_the_report(tmp_path, finished, town_dir, model, stage):
    flags = ("--config", "dialogue_multiwoz.yaml", "--data_dir", town_dir, "--max_turns", 12, "--report_to", "none")
    report = run_recipe(tmp_path, *flags, "--model_name_or_path", finished / model, "--eval_only")
    assert "before" not in report
    assert report["after"] == pytest.approx(read_report(finished)[stage])


@pytest.mark.matrix
def test_ppo_mends_what_imitation_got_wrong(tmp_path, finished, town_dir):
    """The town's clerk tells facts unasked, and is slow to admit that nothing matches."""
    start = ("--model_name_or_path", finished / "imitation", "--skip_imitation", "--data_dir", town_dir, *QUICK)
    longer = (
        "--max_steps",
        48,
        "--per_device_train_batch_size",
        32,
        "--steps_per_generation",
        8,
        "--save_strategy",
        "no",
    )
    kl_in_reward = ("--use_kl_loss", "false", "--kl_loss_coef", 0.001, "--use_kl_in_reward")
    report = run_recipe(tmp_path, *start, *longer, *kl_in_reward)
    assert report["after"]["success_rate"] > report["before"]["success_rate"] + 0.1
    assert report["after"]["inform_precision"] > report["before"]["inform_precision"]


def test_a_resumed_run_ends_the_same_and_does_not_imitate_again(tmp_path, finished, flags):
    folder = shutil.copytree(finished, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoint-6", "report.json"))
    (folder / "model.safetensors").unlink()
    run_recipe(folder, *flags, "--resume_from_checkpoint", "true")  # step 3 is the middle of a rollout
    assert_same_run(folder, finished)
    assert read_report(folder)["imitation"] == read_report(finished)["imitation"]


def test_a_run_from_before_the_word_confirm_resumes_with_its_own_vocabulary(tmp_path, town_dir):
    flags = ("--data_dir", town_dir, *QUICK, *SMALL, "--skip_imitation", "--max_eval_samples", 2, "--save_steps", 1)
    acts, states = ([word for word in words if "confirm" not in word] for words in (WORDS.acts, WORDS.states))
    with patch("trl_ext.scripts.dialogue_start.vocabulary_of", lambda _: SimpleNamespace(acts=acts, states=states)):
        run_recipe(tmp_path, *flags, "--max_steps", 1)
    assert run_recipe(tmp_path, *flags, "--max_steps", 2, "--resume_from_checkpoint", "true")["steps"] == 2
    assert "confirm" not in (tmp_path / "tokenizer.json").read_text()


def test_tuning_never_reads_the_test_goals_and_a_user_and_tracker_can_be_named(tmp_path, town_dir):
    data = shutil.copytree(town_dir, tmp_path / "data")
    (data / "test.json").write_text("not JSON")
    (tmp_path / "own.py").write_text(OWN_USER)
    own = ("--user", f"{tmp_path}/own.py:Hasty", "--tracker", f"{tmp_path}/own.py:Deaf")
    report = run_recipe(tmp_path / "run", "--data_dir", data, "--test_split", "none", *QUICK, "--skip_imitation", *own)
    assert (report["goals"], report["imitation"], report["after"]["turns"]) == (18, None, 1)
    assert report["before"]["unparsed_acts"] > 0
    transcripts = (tmp_path / "run/transcripts-after.txt").read_text()
    assert transcripts.count("ending  no time") == transcripts.count("matches_many") == 18


def test_another_model_with_an_adapter_is_trained_and_served(tmp_path, town_dir):
    vocabulary = [*tiny.WORDS, *WORDS.acts[:-1], *WORDS.states]
    base = tiny.saved(tmp_path / "base", tiny.model("llama", vocab_size=len(vocabulary)), words=vocabulary, chat=True)
    model = ("--model_name_or_path", base, "--use_peft", "--lora_target_modules", "q_proj", "v_proj")
    short = ("--imitation_max_epochs", 1, "--max_steps", 1, "--max_completion_length", 3, "--max_eval_samples", 4)
    report = run_recipe(
        tmp_path / "run", "--data_dir", town_dir, *QUICK, *model, *short, "--gradient_accumulation_steps", 2
    )
    assert (report["config"]["learning_rate"], report["imitation"]["converged"]) == (1e-5, False)
    assert list(logged(tmp_path / "run", "kl").values()) == [pytest.approx(0, abs=1e-6)]
    policy = DialoguePolicy.from_pretrained(tmp_path / "run")
    replies = [policy.respond([["Request", "Hotel", "Phone", "?"]]) for _ in range(2)]
    assert ["Inform", "Hotel", "Phone"] in [act[:3] for reply in replies for act in reply]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (("--model_name_or_path", "./runs/mistyped"), "mistyped"),
        (("--resume_from_checkpoint", "./runs/mistyped"), "holds no whole checkpoint"),
        (("--eval_only",), "eval_only has no effect without model_name_or_path"),
        (("--eval_only", "--model_name_or_path", "FINISHED", "--lam", 0.5), "--lam is an option of training"),
        (("--model_name_or_path", "FINISHED", "--num_layers", 3), "has no effect without a new model"),
        (("--skip_imitation", "--imitation_patience", 9), "imitation_patience has no effect"),
        (("--hidden_size", 40), "multiple of 16"),
        (("--keep_history",), "reads the state text alone"),
        (("--reward_manager", "dapo"), "dapo"),
        (("--test_split", "val"), "Test on other dialogues"),
        (("--train_split", "train"), r"no train\.json"),
        (
            ("--user", "own.py:User", "--change_of_mind", 0.5),
            "change_of_mind has no effect without the built-in user",
        ),
        (("--user", "nobody.py:User"), "names no Python file"),
    ],
)
def test_mistakes_are_named_before_imitation(tmp_path, town_dir, finished, mistake, message):
    with pytest.raises(UsageError, match=message):
        run_recipe(tmp_path, "--data_dir", town_dir, *(finished if each == "FINISHED" else each for each in mistake))
    assert not (tmp_path / "imitation").exists()


def test_a_used_folder_and_shared_dialogues_are_refused(tmp_path, town_dir, finished, flags):
    with pytest.raises(UsageError, match="already holds a run"):
        run_recipe(finished, *flags)
    data = shutil.copytree(town_dir, tmp_path / "data")
    (data / "test.json").write_text(json.dumps({"val0003": json.loads((data / "val.json").read_text())["val0003"]}))
    with pytest.raises(UsageError, match="val0003 is in train_split and in test_split"):
        run_recipe(tmp_path / "run", "--data_dir", data)


@pytest.mark.matrix
def test_the_same_seed_gives_the_same_dialogues_in_a_new_process(tmp_path, finished, flags):
    processes.run(RECIPE, "--output_dir", tmp_path, *flags, env={"PYTHONHASHSEED": "12345"})
    assert_same_run(tmp_path, finished)


@pytest.mark.matrix
@pytest.mark.parametrize("config", ["multi_gpu", "deepspeed_zero2", "deepspeed_zero3"])
def test_two_ranks_in_the_built_in_town(tmp_path, config):
    short = ("--keep_model", "last", "--imitation_max_epochs", 2, "--max_steps", 2, "--max_eval_samples", 21)
    processes.run(RECIPE, "--output_dir", tmp_path, *QUICK, *SMALL, *short, config=config)
    report = read_report(tmp_path)
    assert (report["world_size"], (tmp_path / "transcripts-after.txt").read_text().count("== test")) == (2, 21)
    assert tiny.changed(weights(tmp_path / "imitation"), weights(tmp_path))
    alone = run_recipe(
        tmp_path / "alone", "--model_name_or_path", tmp_path, "--eval_only", *short[-2:], "--max_turns", 12, *QUICK[-4:]
    )
    assert alone["after"] == pytest.approx(report["after"])
