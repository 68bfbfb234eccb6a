"""`trainer.report()`: the kept model, its own report, and that what is served is what was evaluated."""

import json
import os
import signal
import stat
from contextlib import suppress

import pytest
import torch
import transformers
import wandb
from safetensors.torch import load_file

from tests import tiny
from tests.scripts.recipes import QUICK, call, inputs, report
from trl_ext import PPOConfig, PPOTrainer
from trl_ext.errors import UsageError
from trl_ext.runs import checkpoints

HELD_OUT, TEST = (tiny.prompts(24).select(rows) for rows in (range(16, 20), range(20, 24)))


def scripted(folder, scores, on_test=1, **options):
    """Evaluation gets the score that is set for its step. The weights hardly move, so no junk rises."""

    def reward(completions, prompts, trainer_state, **arguments):
        step = trainer_state.global_step * (-1 if prompts[0] in TEST["prompt"] and len(prompts) == 4 else 1)
        if len(prompts) != 4:
            return [sum(row) % 7 for row in arguments["completion_ids"]]
        return [scores[abs(step)] * (1 if step >= 0 else on_test)] * 4

    options = {"max_steps": len(scores) - 1, "eval_strategy": "steps", "eval_steps": 1, "learning_rate": 1e-5} | options
    return tiny.trainer(folder, rewards=reward, given={"eval_dataset": HELD_OUT}, **options)


def saved(folder):
    return load_file(folder / "model.safetensors")


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_python_evaluates_first_keeps_the_best_and_reports_on_test_rows_before_and_after(tmp_path):
    trainer = scripted(tmp_path, [1, 3, 2])
    trainer.train()
    kept = tiny.weights(trainer.model)
    found = trainer.report(TEST)
    assert (found.verdict, found.before["reward"], found.after["reward"]) == ("better", 1, 3)
    assert (found.test.before["reward"], found.test.after["reward"], found.figures["last"]["step"]) == (1, 3, 2)
    assert found.to_dict().items() <= report(tmp_path).items()
    assert not tiny.changed(kept, tiny.weights(trainer.model))
    assert not tiny.changed(saved(tmp_path), saved(tmp_path / "model-at-step-1"))
    assert tiny.changed(saved(tmp_path), saved(tmp_path / "model-at-step-2"))
    assert [each["prompt"] for each in lines(tmp_path / "predictions" / "test-step-0.jsonl")] == list(TEST["prompt"])
    assert stat.S_IMODE((tmp_path / "model.safetensors").stat().st_mode) == stat.S_IMODE(
        (tmp_path / "report.json").stat().st_mode
    )


def test_test_rows_that_got_worse_overrule_the_rows_that_chose_the_model(tmp_path):
    trainer = scripted(tmp_path, [1, 3], on_test=-1)
    trainer.train()
    found = trainer.report(TEST)
    assert (found.verdict, found.test.verdict) == ("unclear", "worse") and "On the test data" in found.reasons[-1]


def test_the_start_is_never_shown_against_itself(tmp_path):
    trainer = scripted(tmp_path, [3, 1, 2])
    trainer.train()
    found = trainer.report()
    assert (found.verdict, found.figures["gain"], found.after) == ("worse", {}, found.before)
    assert "reward fell from 3.000 at step 0 to 2.000 at step 2" in str(found)
    assert str(found).count("start, step 0") == 1 and "kept, step" not in str(found)


def test_a_model_that_writes_nothing_is_not_kept_though_it_earns_the_most(tmp_path):
    def brevity(completions, **_):
        return [-len(text.split()) for text in completions]

    trainer = tiny.trained(tmp_path, "llama", brevity, given={"eval_dataset": HELD_OUT}, max_steps=30)
    found = trainer.report()
    assert found.figures["last"]["after"]["empty"] == 1 and (found.verdict, trainer.weights_step) == ("worse", 0)


def test_a_report_needs_a_run_and_rows_and_says_if_they_were_trained_on(tmp_path, caplog):
    trainer = tiny.trainer(tmp_path, save_strategy="steps")
    with pytest.raises(UsageError, match="Nothing was trained yet"):
        trainer.report(TEST)
    trainer.train()
    with pytest.raises(UsageError, match="needs held-out data"):
        trainer.report()
    found = trainer.report(tiny.prompts(20).select(range(14, 20)))
    assert found.before and "2 of the 6 test rows have a document that is trained on" in found.reasons[-1]
    assert found.reasons[-1] in caplog.text


def test_a_report_goes_with_its_weights_and_with_no_others(tmp_path):
    first = scripted(tmp_path, [1, 2], save_strategy="steps")
    first.train()
    first.report()
    first.save_model(tmp_path / "copy")
    assert report(tmp_path / "copy") == report(tmp_path)
    again = scripted(tmp_path, [1, 2], save_strategy="steps")
    again.train(True)
    again.save_model()
    assert report(tmp_path)["steps"] == 1
    further = scripted(tmp_path, [1, 2, 3])
    further.train(True)
    further.save_model()
    assert not (tmp_path / "report.json").exists()
    for refused in (first.save_model, first.report, scripted(tmp_path / "new", [1, 2]).save_model):
        with pytest.raises(UsageError, match="holds work of another run"):
            refused(*[tmp_path / "copy"] * (refused.__self__ is not first))
    assert not tiny.changed(saved(tmp_path), tiny.weights(further.model))


def own_loop(folder, steps, **options):
    args = tiny.arguments(folder, **{"max_steps": -1, "save_strategy": "steps", "save_steps": 2} | options)
    trainer = PPOTrainer(tiny.model(), args=args, processing_class=tiny.tokenizer())
    trainer.generate(["a"])
    for _ in range(steps):
        trainer.step(["a", "b"], trainer.generate(["a", "b"]), [0, 1])
    return trainer


def test_only_a_named_checkpoint_takes_the_place_of_a_later_model_which_is_then_set_aside(tmp_path, caplog):
    own_loop(tmp_path, 3).save_model()  # and it dies, with a checkpoint of step 2
    latest = saved(tmp_path)
    own_loop(tmp_path, 0, resume_from_checkpoint="auto").save_model()
    assert not tiny.changed(latest, saved(tmp_path)) and "keeps its model of step 3" in caplog.text
    own_loop(tmp_path, 0, resume_from_checkpoint=str(tmp_path / "checkpoint-2")).save_model()
    assert not tiny.changed(saved(tmp_path / "checkpoint-2"), saved(tmp_path))
    assert not tiny.changed(latest, saved(tmp_path / "superseded-1"))


def test_weights_in_memory_that_are_newer_than_the_checkpoint_are_set_aside(tmp_path):
    trainer = tiny.trained(tmp_path, max_steps=1, save_strategy="steps")
    trainer.args.max_steps, trainer.args.save_strategy = 3, "no"
    trainer.train(True)
    newest = tiny.weights(trainer.model)
    trainer.train(True)
    assert not tiny.changed(saved(tmp_path / "superseded-1" / "model-at-step-3"), newest)


@pytest.mark.parametrize(("number", "stop"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)])
def test_a_signal_between_two_steps_saves_at_once_and_finish_stops_listening(tmp_path, request, number, stop):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores Ctrl-C
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    handler, trainer = signal.getsignal(number), own_loop(tmp_path, 3, save_strategy="no")
    with pytest.raises(stop):
        signal.raise_signal(number)
    assert checkpoints.resolve_resume(True, tmp_path).name == "checkpoint-3"
    trainer.finish()
    assert signal.getsignal(number) is handler


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_a_run_in_bf16_trains_in_bf16_and_evaluates_as_it_is_served(tmp_path, kind):
    trainer, seen = tiny.trainer(tmp_path, kind, given={"eval_dataset": HELD_OUT}, bf16=True, use_cpu=True), set()
    examine, is_evaluating = trainer._examine, []

    def watched(*arguments):
        is_evaluating.append(True)
        result = examine(*arguments)
        is_evaluating.clear()
        return result

    trainer._examine = watched
    for layer in trainer.model.modules():
        if type(layer).__name__ in ("Linear", "Conv1D") and layer not in trainer.model.critic.modules():
            layer.register_forward_hook(lambda _, __, output: seen.add((bool(is_evaluating), output.dtype)))
    trainer.train()
    assert {dtype for evaluates, dtype in seen if evaluates} == {torch.float32} and (False, torch.bfloat16) in seen


@pytest.mark.slow
def test_every_model_of_a_run_predicts_what_its_evaluation_saw_from_the_runs_own_columns(tmp_path):
    run, rows = tmp_path / "run", tiny.prompts(40).rename_columns({"prompt": "text", "summary": "gist"})
    rows.to_csv(tmp_path / "own.csv")
    flags = ["--train_file", tmp_path / "own.csv", "--eval_file", tmp_path / "own.csv", "--bf16", "--use_cpu"]
    flags += ["--document_column", "text", "--summary_column", "gist", "--learning_rate", 0.01, "--keep_model", "last"]
    call("recipes/summarize_sft.py", *inputs(tmp_path, "bart"), *QUICK, *flags, "--output_dir", run)
    (run / "report.json").rename(tmp_path / "report.json")  # as while it still runs
    for name, step in (("model-at-step-0", 0), ("checkpoint-1", 1), ("", 2)):
        output = ["--input_file", tmp_path / "own.csv", "--output_file", tmp_path / f"{step}.jsonl"]
        call("trl_ext/commands/predict.py", "--model_name_or_path", run / name, *output)
        evaluated = lines(run / "predictions" / f"eval-step-{step}.jsonl")
        assert [row["prediction"] for row in lines(output[-1])] == [row["prediction"].strip() for row in evaluated]


@pytest.mark.slow
def test_the_wandb_artifact_is_the_kept_model_with_its_report_and_no_data(tmp_path, monkeypatch):
    monkeypatch.setitem(os.environ, "WANDB_LOG_MODEL", "end")
    monkeypatch.setitem(os.environ, "WANDB_DATA_DIR", str(tmp_path / "staging"))
    logged, log_artifact = [], wandb.Run.log_artifact

    def noted(run, artifact, **options):
        logged.append({name: entry.local_path for name, entry in artifact.manifest.entries.items()})
        if "config.json" in logged[-1]:
            logged[-1]["weights"] = load_file(logged[-1]["model.safetensors"])
        return log_artifact(run, artifact, **options)

    monkeypatch.setattr(wandb.Run, "log_artifact", noted)
    trainer = scripted(tmp_path / "run", [1, 3, 2], report_to="wandb")
    try:
        trainer.train()
        trainer.report()
    finally:
        wandb.finish()
    models = [each for each in logged if "config.json" in each]
    assert ["report.json" in each for each in models] == [False, True]
    for each in models:
        assert not tiny.changed(each["weights"], saved(tmp_path / "run" / "model-at-step-1"))
        assert not [name for name in each if name.endswith((".bin", ".npy", ".jsonl"))]


@pytest.mark.parametrize("is_own_loop", [False, True])
def test_a_report_ends_an_unfinished_run_with_its_best_model(tmp_path, is_own_loop):
    class Interrupt(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 3 and not is_own_loop:
                raise KeyboardInterrupt

    trainer = scripted(tmp_path, [1, 5, 2, 0, 9])
    trainer.add_callback(Interrupt())
    with suppress(KeyboardInterrupt):
        for _ in range(3 * is_own_loop):
            trainer.step(["a", "b"], trainer.generate(["a", "b"]), [0, 1])
        if not is_own_loop:
            trainer.train()
    found = trainer.report()
    trainer.finish()
    trainer.save_model()
    assert (found.after["reward"], found.figures["last"]["step"], report(tmp_path)["best_step"]) == (5, 3, 1)
    assert not tiny.changed(saved(tmp_path), saved(tmp_path / "model-at-step-1"))


def test_a_resume_that_fails_leaves_the_kept_model_and_its_report(tmp_path):
    first = scripted(tmp_path, [1, 3, 2], save_strategy="steps")
    first.train()
    first.report()
    failing = tiny.trainer(tmp_path, rewards=lambda **_: 1 / 0, given={"eval_dataset": HELD_OUT}, max_steps=4)
    with pytest.raises(ZeroDivisionError):
        failing.train(True)
    failing.save_model()
    assert report(tmp_path)["best_step"] == 1 and not tiny.changed(saved(tmp_path), tiny.weights(first.model))
    assert not tiny.changed(saved(tmp_path / "checkpoint-2"), tiny.weights(failing.model))


def test_the_best_by_an_earlier_measure_is_set_aside_and_the_last_step_stays_a_candidate(tmp_path):
    scripted(tmp_path, [1, 3, 2, 4], save_strategy="steps", eval_steps=2).train()  # 3 is evaluated after its checkpoint
    best = saved(tmp_path / "model-at-step-3")
    same = scripted(tmp_path, [1, 3, 2, 4, 2], save_strategy="steps")
    same.train(True)
    assert same.weights_step == 3
    scripted(tmp_path, [0] * 5, save_strategy="steps").train(True)
    assert not tiny.changed(saved(tmp_path / "superseded-1" / "model-at-step-3"), best)


def test_saving_elsewhere_sets_a_reported_model_aside_and_never_enters_another_run(tmp_path):
    first, second = (scripted(tmp_path / name, [1, 2], seed=seed) for seed, name in enumerate("ab"))
    for trainer in (first, second):
        trainer.train()
        trainer.report()
        trainer.save_model(tmp_path / "final")
    assert not tiny.changed(saved(tmp_path / "final" / "superseded-1"), saved(tmp_path / "a"))
    with pytest.raises(UsageError, match="holds work of another run"):
        second.save_model(tmp_path / "a" / "model-at-step-1")


def test_every_validation_set_is_reported_and_one_that_got_worse_overrules(tmp_path):
    trainer = scripted(tmp_path, [1, 3], on_test=-1)
    trainer.eval_dataset = trainer.evaluator.for_trainer({"near": HELD_OUT, "far": TEST})
    trainer.train()
    found = trainer.report()
    assert (found.verdict, found.figures["sets"]["far"]["verdict"]) == ("unclear", "worse") and "on far" in str(found)


def test_less_junk_is_better_and_other_rows_leave_the_reports_outputs_alone(tmp_path):
    trainer = scripted(tmp_path, [1, 2], metric_for_best_model="cut_off")
    trainer.train()
    trainer.evaluate(tiny.prompts(6))
    assert trainer.args.greater_is_better is False and len(lines(tmp_path / "predictions" / "eval-step-1.jsonl")) == 4


def test_load_best_model_at_end_needs_no_other_option(tmp_path):
    def reward(completions, trainer_state, **_):
        return [[1, 3, 2][trainer_state.global_step]] * len(completions)

    options = {"max_steps": 2, "learning_rate": 1e-5, "max_completion_length": 4, "bf16": False}
    args = PPOConfig(str(tmp_path), load_best_model_at_end=True, **options)
    trainer = PPOTrainer(tiny.model(), reward, args, tiny.prompts(16), HELD_OUT, tiny.tokenizer())
    trainer.train()
    assert trainer.report().figures["best_step"] == 1


@pytest.mark.parametrize("shared", [0, 3])
def test_it_says_how_many_test_rows_repeat_the_validation_rows(tmp_path, caplog, shared):
    trainer = scripted(tmp_path, [1, 3])
    trainer.train()
    found = trainer.report(tiny.prompts(24).select(range(20 - shared, 24 - shared)))
    said = [reason[:20] for reason in found.reasons if "no independent check" in reason]
    assert said == ["3 of the 4 test rows"] * bool(shared)
    assert ("no independent check" in caplog.text) == bool(shared)
