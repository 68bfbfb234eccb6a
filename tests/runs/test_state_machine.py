"""Random jobs in one folder, each a real process that may be signalled or killed: no work is lost, and no report lies.

A job's weights are known by a checksum. It writes to a journal which step had which, and evaluation reports it too.
"""

import json
import os
import random
import signal
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import pytest
import transformers
from safetensors.torch import load_file

from tests import tiny
from trl_ext import PPOTrainer
from trl_ext.errors import UsageError
from trl_ext.evaluation import Examiner
from trl_ext.runs import checkpoints
from trl_ext.runs.restoring import has_weights

JOBS = 5
KILLED, REFUSED, CRASHED, SIGNALLED = 9, 3, 4, 128 + signal.SIGTERM
WATCHED = "transformer.wte.weight"


@dataclass
class Job:
    steps: int
    is_own_loop: bool
    resume: str | None
    options: dict
    eval_rows: int
    calls: list[str]
    """What follows the training."""
    save_at: int | None
    signal_at: int | None
    kill_at: int | None
    """It dies before this change to the folder."""


def draw(rng, run, reached):
    whole = [each for each in checkpoints.list_checkpoints(run) if not checkpoints.find_flaw(each)]
    named = [str(rng.choice(whole))] if whole else []
    steps = max(reached + rng.choice([-1, 0, 1, 2, 3]), 1)
    options = {"keep_model": rng.choice(["best", "best", "best", "last"]), "learning_rate": rng.choice([1e-5, 2e-5])}
    options |= {"save_strategy": rng.choice(["steps"] * 5 + ["no"]), "save_steps": rng.randint(1, 3)}
    options |= {"eval_steps": rng.randint(1, 2), "save_total_limit": rng.choice([1, 2, None])}
    fate = rng.choice(["lives", "lives", "signal", "kill", "kill"])
    return Job(
        steps,
        is_own_loop=rng.random() < 0.5,
        resume=rng.choice([None, "true", *["auto"] * 5, *named]),
        options=options,
        eval_rows=rng.choice([2, 3]),
        calls=rng.sample(["save_model", "report", "report"], rng.randint(0, 2)),
        save_at=rng.choice([None, rng.randint(1, steps)]),
        signal_at=rng.randint(max(steps - 2, 1), steps) if fate == "signal" else None,
        kill_at=rng.randint(1, 70) if fate == "kill" else None,
    )


def checksum(weight):
    return round(weight.double().abs().sum().item() * 1e9) % 2**23


def perform(job, run, start, scores, journal):
    def note(**entry):
        with journal.open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def present():
        return checksum(trainer.model.get_parameter(WATCHED))

    def reward(completions, trainer_state, summary, **_):
        return [scores[trainer_state.global_step] + len(text) / 1e3 for text in completions]

    class Watch(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            note(step=state.global_step, weights=present())

        def on_step_begin(self, args, state, control, **_):
            if state.global_step + 1 == job.signal_at and not job.is_own_loop:
                signal.raise_signal(signal.SIGTERM)

    def save(call):
        note(saving=present(), at=trainer.state.global_step)
        getattr(trainer, call)()

    options = {"max_steps": -1 if job.is_own_loop else job.steps, "eval_strategy": "steps", "use_cpu": True}
    options |= {"per_device_train_batch_size": 2, "max_completion_length": 2, "resume_from_checkpoint": job.resume}
    trainer = PPOTrainer(
        start,
        reward,
        tiny.arguments(run, **options | job.options),
        train_dataset=tiny.prompts(4),
        eval_dataset=tiny.prompts(9).select(range(4, 4 + job.eval_rows)),
        callbacks=[Watch()],
        examiner=Examiner(metrics={"weights": lambda completions, **_: [present()] * len(completions)}),
    )
    try:
        if not job.is_own_loop:
            trainer.train()
        while (
            job.is_own_loop and (completions := trainer.generate(["a", "b"])) and trainer.state.global_step < job.steps
        ):
            trainer.step(["a", "b"], completions, [0, 1])
            if trainer.state.global_step == job.save_at:
                save("save_model")
            if trainer.state.global_step == job.signal_at:
                signal.raise_signal(signal.SIGTERM)
    except UsageError:
        save("save_model")  # as a `finally` would
        raise
    trainer.finish()
    for call in job.calls:
        save(call)


def in_a_process(job, run, *arguments):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    changes = iter(range(1, 10**6))

    def die_in_time(event, details):
        is_change = event in ("os.rename", "os.remove", "os.rmdir") or (event == "open" and "w" in str(details[1]))
        if is_change and next(changes) == job.kill_at:
            os._exit(KILLED)

    status = 0
    try:
        sys.addaudithook(die_in_time)
        with patch("trl_ext.training.judged.plot_curves"), patch("os.fsync"):  # the system outlives the process
            perform(job, run, *arguments)
    except SystemExit as end:
        status = end.code
    except UsageError:
        status = REFUSED
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
        status = CRASHED
    os._exit(status)


def weights_in(folder):
    return checksum(load_file(folder / "model.safetensors")[WATCHED]) if has_weights(folder) else None


def models_in(run):
    """Each whole one, also of those that were set aside."""
    folders = {path.parent for path in run.rglob("model.safetensors") if not path.parent.name.startswith(".")}
    return {
        folder: weights_in(folder)
        for folder in folders
        if not (folder.name.startswith("checkpoint-") and checkpoints.find_flaw(folder))
    }


def play(seed, folder: Path):
    rng, run, journal = random.Random(seed), folder / "run", folder / "journal.jsonl"
    start = tiny.saved(folder / "start", tiny.model())
    scores, step_of, saved_at = rng.sample(range(30), 30), {weights_in(Path(start)): 0}, {}
    reached = root_at = 0
    may_go_back, is_keeping = False, True
    for _ in range(JOBS):
        job, before, read = draw(rng, run, reached), models_in(run), journal.stat().st_size if journal.exists() else 0
        status = in_a_process(job, run, start, scores, journal)
        said = f"seed {seed}: {job} ended with {status}"
        assert status in (0, KILLED, REFUSED, SIGNALLED), said
        entries = [json.loads(line) for line in journal.read_bytes()[read:].splitlines()] if journal.exists() else []
        taken = {each["weights"]: each["step"] for each in entries if "step" in each}
        step_of |= taken
        for each in entries:
            if "saving" in each:
                saved_at[each["saving"]] = max(each["at"], saved_at.get(each["saving"], 0))
        after, is_named = models_in(run), job.resume not in (None, "true", "auto")

        def newest(models, step_of=step_of):
            return max((step_of[each] for each in models.values()), default=0)

        # Where the best is asked for, a candidate gives way to a better one, which is then the later of the two.
        assert newest(after) >= newest(before), f"the newest work is gone; {said}"
        if run in before:
            assert run in after or before[run] in after.values(), f"the model is gone; {said}"
        if job.resume is None and (
            run in before or any("checkpoint" in each.name for each in before if each.parent == run)
        ):
            assert after == before and (status != 0 or not taken), f"a used folder was not refused; {said}"
        may_go_back |= is_named
        if run in after and after[run] != before.get(run):
            assert saved_at[after[run]] >= root_at or may_go_back, f"older work took the place of newer; {said}"
            now = [each["at"] for each in entries if each.get("saving") == after[run]]
            root_at, may_go_back = min(now), False
        if status == SIGNALLED:
            assert not checkpoints.find_flaw(run / f"checkpoint-{job.signal_at}"), f"a signal saved nothing; {said}"
        if job.signal_at in taken.values():
            assert status == SIGNALLED, f"a signal was lost; {said}"
        if (run / "report.json").exists():
            report = json.loads((run / "report.json").read_text())
            assert report["after"]["weights"] == after.get(run), f"the report is of other weights; {said}"
            assert step_of[after[run]] == report["best_step"], f"the report names another step; {said}"
            assert step_of[report["before"]["weights"]] == 0, f"the start is another model; {said}"
            if report["config"]["keep_model"] == "best":
                rivals = [report["before"], report.get("last", report)["after"]]
                assert all(report["after"]["reward"] >= each["reward"] for each in rivals), f"not the best; {said}"

        def best(models, step_of=step_of):
            kept = [each for folder, each in models.items() if folder.name.startswith("model-at-step-")]
            return max((scores[step_of[each]] for each in kept), default=-1)

        is_keeping &= job.options["keep_model"] == "best"
        if is_keeping and best(before) > scores[0]:
            assert best(after) >= best(before), f"the best model is gone; {said}"
        reached = max(taken.values(), default=reached)


@pytest.mark.slow
@pytest.mark.parametrize(
    "seeds",
    [range(4), *(pytest.param(range(at, at + 62), marks=pytest.mark.matrix) for at in range(4, 500, 62))],
    ids=str,
)
def test_no_sequence_of_jobs_loses_work_or_misreports(tmp_path, seeds):
    tiny.trained(tmp_path / "warm-up", given={"eval_dataset": tiny.prompts(2)}).save_model()  # imports, for every fork
    for seed in seeds:
        play(seed, tmp_path / str(seed))
