import ast
import csv

import peft
import pytest
from datasets import Dataset

from tests import processes, tiny
from tests.scripts.recipes import QUICK, call, inputs, report
from trl_ext.errors import UsageError

PPO, SFT, RLHF = (f"recipes/{name}.py" for name in ("summarize_ppo", "summarize_sft", "rlhf_ppo"))
EXAMPLE = processes.ROOT / "examples" / "custom_instructor.py"


@pytest.mark.slow
def test_summarize_learns_and_leaves_a_model_a_report_and_a_picture(tmp_path, capsys):
    output, given = tmp_path / "run", inputs(tmp_path, rows=80)
    learning = ["--max_steps", 32, "--learning_rate", "1e-2", "--freeze_encoder", "false", "--eval_steps", 16]
    learning += ["--sft_steps", 0, "--reward_funcs", "rouge1", "--keep_model", "last"]
    learning += ["--temperature", 1]  # a random model finds its first good word only by chance
    call(PPO, *given, *QUICK, *learning, "--test_file", given[-1], "--max_eval_samples", 6, "--output_dir", output)
    result = report(output)
    assert result["after"]["rouge1"] > result["before"]["rouge1"] + 0.2
    for split in (result, result["test"]):
        gain = split["gain"]["rouge1"]
        assert gain["low"] <= gain["gain"] == split["after"]["rouge1"] - split["before"]["rouge1"] <= gain["high"]
        assert split["gain"].keys() >= {"rouge2", "rougeL", "rougeLsum", "bleu", "length", "distinct_2", "cut_off"}
        assert split["lead"]["rouge1"] == 0
    assert (result["world_size"], result["seed"], result["config"]["learning_rate"]) == (1, 42, 0.01)
    assert result["versions"].keys() >= {"trl_ext", "trl", "torch"}
    written = {path.stem for path in (output / "predictions").iterdir()}
    assert written == {"eval-step-0", "eval-step-16", "eval-step-32", "test-step-0", "test-step-32"}
    assert (output / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert f"{result['after']['rouge1']:.4f}" in capsys.readouterr().out
    tiny.auto_class("t5").from_pretrained(output)


@pytest.mark.slow
def test_a_chat_model_trains_with_lora_a_template_and_a_system_prompt(tmp_path):
    prompt = ["--prompt_template", "b {document} c", "--system_prompt", "yes", "--use_peft", "--lora_r", 2]
    own = ["--reward_funcs", "rougeL", f"{EXAMPLE}:ShortSentences", "--metrics", f"{EXAMPLE}:words_per_sentence"]
    call(PPO, *inputs(tmp_path, "llama", chat=True), *QUICK, *prompt, *own, "--output_dir", tmp_path / "run")
    assert report(tmp_path / "run")["after"].keys() >= {
        "rewards/rougeL",
        "rewards/ShortSentences",
        "words_per_sentence",
    }
    assert peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run").peft_config["default"].r == 2


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "flags"), [("t5", []), ("bart", []), ("gpt2", []), ("llama", ["--use_peft"])])
def test_the_warm_start_learns_the_summaries_and_is_a_model_for_ppo(tmp_path, kind, flags):
    given = inputs(tmp_path, kind, chat=kind == "llama")
    flags = [*flags, "--lora_modules_to_save", "lm_head"] if flags else []
    settings = ["--max_steps", 40, "--learning_rate", 0.02, "--eval_strategy", "no", "--save_strategy", "no"]
    call(SFT, *given, *QUICK, *settings, *flags, "--output_dir", tmp_path / "warm")
    assert report(tmp_path / "warm")["after"]["rouge2"] == 1
    call(PPO, *given, *QUICK, "--model_name_or_path", tmp_path / "warm", "--output_dir", tmp_path / "ppo")
    before = report(tmp_path / "ppo")["before"]
    assert (before["rouge2"], before["cut_off"]) == (1, 0)


@pytest.mark.slow
def test_rlhf_takes_verl_rows_a_scorer_in_a_file_and_a_reward_model(tmp_path):
    (tmp_path / "my scorer.py").write_text(
        "def compute_score(data_source, solution_str, ground_truth, extra_info):\n"
        "    return solution_str.split().count(ground_truth)\n"
    )
    rows = [{"prompt": [{"role": "user", "content": "a"}], "reward_model": {"ground_truth": "cat"}}] * 40
    Dataset.from_list(rows).to_parquet(tmp_path / "rows.parquet")
    judge = tiny.saved(tmp_path / "judge", tiny.classifier(labels=2, id2label={0: "bad", 1: "good"}))
    data = ["--train_file", tmp_path / "rows.parquet", "--reward_funcs", tmp_path / "my scorer.py", f"{judge}:good"]
    learning = ["--max_steps", 24, "--learning_rate", 0.01, "--eval_temperature", 1, "--save_strategy", "no"]
    call(RLHF, *inputs(tmp_path, "gpt2", chat=True), *QUICK, *data, *learning, "--output_dir", tmp_path / "run")
    result = report(tmp_path / "run")
    assert result["after"]["reward"] > result["before"]["reward"] + 1
    assert 0 < result["after"]["rewards/judge"] < 1


@pytest.mark.slow
def test_a_data_set_is_loaded_by_name_with_its_validation_split(tmp_path):
    for split, rows in (("train", 12), ("validation", 3)):
        tiny.prompts(rows).rename_column("summary", "completion").to_parquet(tmp_path / "hub" / f"{split}.parquet")
    data = ["--dataset_name", tmp_path / "hub", "--document_column", "prompt", "--summary_column", "completion"]
    call(PPO, *inputs(tmp_path)[:2], *QUICK, *data, "--output_dir", tmp_path / "run")
    assert len((tmp_path / "run" / "predictions" / "eval-step-0.jsonl").read_text().splitlines()) == 3


@pytest.mark.slow
def test_resuming_by_flag_keeps_before_and_ends_as_the_whole_run_did(tmp_path):
    flags = [
        *inputs(tmp_path),
        *QUICK,
        "--max_steps",
        6,
        "--save_steps",
        3,
        "--learning_rate",
        0.02,
        "--eval_temperature",
        1,
    ]
    call(PPO, *flags, "--output_dir", tmp_path / "whole")
    call(
        PPO, *flags, "--output_dir", tmp_path / "rest", "--resume_from_checkpoint", tmp_path / "whole" / "checkpoint-3"
    )
    whole, rest = report(tmp_path / "whole"), report(tmp_path / "rest")
    assert whole["before"] != whole["after"]
    assert [rest[key] for key in ("before", "after", "gain")] == [whole[key] for key in ("before", "after", "gain")]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--train_file", "nowhere.csv"], "nowhere.csv does not exist"),
        (
            ["--summary_column", "abstract"],
            r'no column "abstract" \(it has: document, summary\). Pass --summary_column',
        ),
        (["--truncation", "error", "--max_prompt_length", 2], "limit is 2. Raise max_prompt_length"),
        (["--per_device_train_batch_size", 64], "one rollout needs 64 prompts"),
        (["--num_generations", 5], "divisible by num_generations"),
        (["--use_adaptive_entropy"], "use_adaptive_entropy is not supported"),
        (["--learning_rat", 1], 'Did you mean "--learning_rate"'),
        (["--gamma", "high"], "invalid float value"),
        (["--lora_r", 4], "has no effect without use_peft"),
        (["--reward_funcs", "rogue1"], 'Did you mean "rouge1"'),
        (["--reward_funcs", f"{EXAMPLE}:nothing"], 'defines no "nothing"'),
        (["--use_peft", "--lora_target_modules", "nothing"], "not found in the base model"),
        (["--report_to", "tensorbord"], "tensorbord is not supported"),
        (["--dataset_name", "both"], "Pass one of them"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_stops_the_run_before_anything_is_written(tmp_path, flags, message):
    with pytest.raises(UsageError, match=message):
        call(PPO, *inputs(tmp_path), *QUICK, *flags, "--output_dir", tmp_path / "run")
    assert not list((tmp_path / "run").glob("*"))


def test_empty_summaries_are_reported_by_row(tmp_path):
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("document", "summary"), ("a", "null"), ("b", " "), ("c", "0"), ("d", "")])
    with pytest.raises(ValueError, match=r'rows.csv: "summary" is empty in rows 1, 3'):
        call(PPO, *inputs(tmp_path), *QUICK, "--train_file", tmp_path / "rows.csv", "--output_dir", tmp_path / "run")


@pytest.mark.slow
def test_the_command_prints_a_mistake_without_a_traceback(tmp_path):
    output = processes.run("trl_ext/cli.py", "summarize", *inputs(tmp_path), "--eval_file", "x.csv", succeeds=False)
    assert output.splitlines()[-1].startswith("error: x.csv does not exist") and "Traceback" not in output


@pytest.mark.matrix
@pytest.mark.parametrize("config", ["multi_gpu", "deepspeed_zero2", "deepspeed_zero3"])
def test_summarize_runs_on_two_ranks_from_the_shipped_files(tmp_path, config):
    output = tmp_path / "run"
    shipped = ["--config", processes.ROOT / "recipes" / "configs" / "summarize_scitldr.yaml"]
    best = ["--eval_steps", 1, "--load_best_model_at_end", "--report_to", "wandb", "--adv_estimator", "gae"]
    processes.run(PPO, *shipped, *inputs(tmp_path), *QUICK, *best, "--output_dir", output, config=config)
    assert report(output)["world_size"] == 2
    assert len(list((output / "wandb").glob("offline-run-*"))) == 1
    loaded, problems = tiny.auto_class("t5").from_pretrained(output, output_loading_info=True)
    assert not any(problems.values())
    step = report(output)["best_step"]
    assert bool(tiny.changed(tiny.weights(tiny.model("t5")), tiny.weights(loaded))) == bool(step)
    kept = tiny.auto_class("t5").from_pretrained(output / (f"checkpoint-{step}" if step else "model-at-step-0"))
    assert not tiny.changed(tiny.weights(kept), tiny.weights(loaded))


@pytest.mark.slow
@pytest.mark.matrix
def test_the_example_runs(tmp_path):
    output = processes.run(EXAMPLE, tiny.saved(tmp_path / "model", tiny.model()), cwd=tmp_path)
    assert ast.literal_eval(output.splitlines()[-1]).keys() == {"gain", "low", "high"}
