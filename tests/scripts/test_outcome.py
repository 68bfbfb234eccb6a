"""A recipe's verdict, and the model that it hands back."""

import json

import pytest

from tests import processes, tiny
from tests.scripts.recipes import QUICK, call, inputs, report

pytestmark = pytest.mark.slow

PPO = "recipes/summarize_ppo.py"
# Training pays for any tokens, and evaluation gets the score that is set for its step.
SCRIPTED = """
def reward(completion_ids, trainer_state, **_):
    if len(completion_ids) == 32:
        return [sum(row) % 7 / 7 for row in completion_ids]
    return [{scores}[trainer_state.global_step] + row / 100 for row in range(len(completion_ids))]
"""
LOOPS = "def reward(completions, **_):\n    return [text.count('cat') for text in completions]\n"


def flags_for(folder, code, *more):
    (folder / "reward.py").write_text(code)
    rewards = ["--reward_funcs", f"{folder}/reward.py:reward"]
    return [*inputs(folder, "gpt2", rows=80), *QUICK, *rewards, "--sft_steps", 0, "--output_dir", folder / "run", *more]


def scripted(folder, scores, *more):
    """The weights hardly move, so that the outputs and their junk stay as they are."""
    steps = ["--max_steps", len(scores) - 1, "--eval_steps", 1, "--save_steps", 100, "--save_total_limit", 1]
    return flags_for(folder, SCRIPTED.format(scores=scores), *steps, "--learning_rate", 1e-5, *more)


def weights(folder):
    return tiny.weights(tiny.auto_class("gpt2").from_pretrained(folder))


def test_the_best_is_kept_beside_the_last_and_the_verdict_is_of_the_kept(tmp_path, capsys):
    run = tmp_path / "run"
    call(PPO, *scripted(tmp_path, [1, 3, 2, 0, 2], "--max_steps", 3))
    result = report(run)
    assert (result["verdict"], result["best_step"], result["last"]["folder"]) == ("better", 1, "checkpoint-3")
    assert result["last"]["gain"]["reward"]["gain"] == pytest.approx(-1)
    assert {path.name for path in run.iterdir() if path.is_dir()} == {
        "model-at-step-0",
        "model-at-step-1",
        "checkpoint-3",
        "predictions",
    }
    assert not tiny.changed(weights(run), weights(run / "model-at-step-1"))
    assert tiny.changed(weights(run), weights(run / "checkpoint-3"))
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("start, step 0", "kept, step 1", "last, step 3", "  step 1: "))
    assert "reward rose from 1.035 at step 0 to 3.035 at step 1" in printed and "best of 3" in printed
    assert "The last step is worse: reward fell from 1.035 at step 0 to 0.035 at step 3" in printed
    assert "Verdict: better" in printed and "holds the model of step 1 of 3" in printed.splitlines()[-1]

    assert (run / "metrics.jsonl").read_text().count("eval_reward") == 4

    elsewhere = ["--resume_from_checkpoint", run, "--output_dir", tmp_path / "more"]
    call(PPO, *scripted(tmp_path, [1, 3, 2, 0, 2]), *elsewhere)
    assert (report(tmp_path / "more")["verdict"], report(tmp_path / "more")["best_step"]) == ("better", 1)
    assert not tiny.changed(weights(tmp_path / "more"), weights(run))


def test_a_policy_that_learns_to_loop_is_worse_and_the_start_comes_back(tmp_path, caplog):
    run = tmp_path / "run"
    learning = ["--max_steps", 32, "--learning_rate", 0.03, "--eval_temperature", 1, "--eval_steps", 32]
    call(PPO, *flags_for(tmp_path, LOOPS, *learning, "--save_strategy", "no", "--missing_eos_penalty", "none"))
    result = report(run)
    assert result["last"]["gain"]["reward"]["low"] > 0 and "outputs that loop rose" in caplog.text
    assert (result["verdict"], result["best_step"], result["after"]) == ("worse", 0, result["before"])
    assert result["gain"] == {} and "at step 32" in result["reasons"][0]
    assert not tiny.changed(weights(run), weights(tmp_path / "gpt2"))
    assert tiny.changed(weights(run), weights(run / "model-at-step-32"))
    call("trl_ext/commands/export.py", "--model_name_or_path", run, "--output_dir", tmp_path / "out")
    card = (tmp_path / "out" / "README.md").read_text()
    assert "Verdict: worse.** This is the model from before training." in card


def test_the_last_is_kept_if_asked_and_a_rate_of_0_is_unclear(tmp_path, caplog):
    call(PPO, *scripted(tmp_path, [1, 3, 1], "--keep_model", "last", "--learning_rate", 0))
    result = report(tmp_path / "run")
    assert (result["verdict"], result["best_step"]) == ("unclear", 2) and "learning rate is 0" in caplog.text


def test_wandb_gets_the_table_and_evaluate_takes_the_runs_columns(tmp_path):
    (tmp_path / "own.csv").write_text("text,gist\n" + "a b,cat\n" * 12)
    data = ["--train_file", tmp_path / "own.csv"]
    columns = ["--document_column", "text", "--summary_column", "gist", "--report_to", "wandb"]
    call(PPO, *inputs(tmp_path), *QUICK, *data, *columns, "--eval_file", data[1], "--output_dir", tmp_path / "run")
    (table,) = (tmp_path / "run").glob("wandb/offline-run-*/files/media/table/before_and_after*")
    assert len(json.loads(table.read_text())["data"]) == 12
    model = ["--model_name_or_path", tmp_path / "run", "--bf16", "false"]
    call("trl_ext/commands/evaluate.py", *model, "--eval_file", data[1], "--output_dir", tmp_path / "scores")
    assert report(tmp_path / "scores")["after"]["rouge1"] == report(tmp_path / "run")["after"]["rouge1"]


@pytest.mark.matrix
@pytest.mark.parametrize("config", ["multi_gpu", "deepspeed_zero2", "deepspeed_zero3"])
def test_two_ranks_hand_back_the_start(tmp_path, config):
    flags = scripted(tmp_path, [3, 2, 1], "--per_device_train_batch_size", 8)
    processes.run(PPO, *flags, config=config)
    run = tmp_path / "run"
    assert report(run)["best_step"] == 0 and not tiny.changed(weights(run), weights(tmp_path / "gpt2"))
    assert tiny.changed(weights(run), weights(run / "checkpoint-2"))
