"""The dialogue recipe from PPO on: what it adds to a run's report, and its transcripts."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import wandb
from datasets import Dataset
from scipy.stats import binomtest

from trl_ext.dialogue.environment import measure
from trl_ext.dialogue.goals import is_satisfiable
from trl_ext.dialogue.imitation import read_record
from trl_ext.dialogue.policy import Rules
from trl_ext.dialogue.transcripts import transcripts
from trl_ext.evaluation.report import Report, Table, store_report
from trl_ext.ppo.trainer import PPOTrainer
from trl_ext.scripts import text_run
from trl_ext.scripts.dialogue_options import DialogueTask, goal_rows
from trl_ext.scripts.dialogue_start import IMITATION_FOLDER
from trl_ext.scripts.progress import show_progress
from trl_ext.training.reporting import with_provenance

logger = logging.getLogger(__name__)

_WATCHED = ("env/success_rate", "env/inform_precision", "turns", "kl", "eval_success_rate")
_PLOTTED = ("reward", "env/unfilled_acts", "entropy", "explained_variance")
_PRINTED = (
    *("success_rate", "completion_rate", "booking_rate", "inform_precision", "inform_recall", "inform_f1"),
    *("turns", "unparsed_acts", "unfilled_acts", "fallback_rate", "reward"),
)


def train_and_report(trainer: PPOTrainer, task: DialogueTask, options: Sequence[Any]) -> None:
    """As for a text recipe, with the rules' scores and the transcripts."""

    def amend(of_held_out: Report) -> Report:
        report = replace(of_held_out.test or of_held_out, test=None, outputs=[])
        of_the_run = {name: of_held_out.figures[name] for name in ("steps", "best_step", "kept", "train_seconds")}
        report.figures = report.figures | of_the_run | {"held_out": replace(of_held_out, test=None).to_dict()}
        report.figures["imitation"] = read_record(Path(trainer.args.output_dir, IMITATION_FOLDER))
        if not trainer.weights_step:  # there is nothing to test, and the held-out goals tell why
            report.verdict, report.reasons, report.advice = of_held_out.verdict, of_held_out.reasons, of_held_out.advice
        _add_baselines(report.figures, trainer, task)
        report.shown = _tables(report.figures, trainer.weights_step, task)
        return report

    trainer.watched, trainer.plotted = _WATCHED, _PLOTTED
    text_run.train_and_report(trainer, goal_rows(task.test) if task.test else None, options, amend)


def evaluate_and_report(trainer: PPOTrainer, task: DialogueTask, options: Sequence[Any]) -> None:
    """Score the policy beside the rules, with no training, and write the report and the transcripts."""
    trainer.args.note_recipe(options)
    show_progress(trainer, _WATCHED)
    figures = {"after": _measure(trainer, goal_rows(task.test or task.validation), _reported_split(task))}
    _add_baselines(figures, trainer, task)
    if trainer.is_world_process_zero():
        store_report(Path(trainer.args.output_dir), with_provenance(figures, trainer.args))
        wandb.finish()
        print(*_tables(figures, 0, task), sep="\n", flush=True)
        logger.info("report.json and the transcripts are in %s", trainer.args.output_dir)
    trainer.accelerator.end_training()


def _measure(trainer: PPOTrainer, rows: Dataset, split: str) -> dict[str, float]:
    trainer.evaluate(rows, metric_key_prefix=split)
    return dict(trainer.comparison(split)["after"])


def _reported_split(task: DialogueTask) -> str:
    return "test" if task.test else "eval"


def _add_baselines(figures: dict[str, Any], trainer: PPOTrainer, task: DialogueTask) -> None:
    """The entry "with_fallback" is as `DialoguePolicy` serves by default. All else is of the model alone."""
    dialogues, output_dir = task.test or task.validation, Path(trainer.args.output_dir)
    figures["with_fallback"] = _measure(trainer, goal_rows(dialogues, fallback=True), "fallback")
    steps = {stage: step for stage, step in (("before", 0), ("after", trainer.weights_step)) if stage in figures}
    figures |= {
        "success_interval": {
            stage: _success_interval(figures[stage]["success_rate"], len(dialogues)) for stage in steps
        },
        "baselines": {"rules": measure(task.environment(), Rules(task.database.ontology), goal_rows(dialogues))},
        "goals": len(dialogues),
        "unusable": task.unusable,
        "unsatisfiable_goals": sum(not is_satisfiable(each.goal, task.database) for each in dialogues),
    }
    for stage in ("before", "after") if trainer.is_world_process_zero() else ():
        path = output_dir / f"transcripts-{stage}.txt"
        path.unlink(missing_ok=True)
        predictions = output_dir / "predictions" / f"{_reported_split(task)}-step-{steps.get(stage)}.jsonl"
        if stage in steps and predictions.exists():  # an older checkpoint may bring the start's scores alone
            path.write_text(transcripts(dialogues, predictions), encoding="utf-8")


def _success_interval(rate: float, goals: int) -> list[float]:
    """Wilson's 95% interval, which stays sound near 0 and 1."""
    return [float(end) for end in binomtest(round(rate * goals), goals).proportion_ci(method="wilson")]


def _tables(figures: dict[str, Any], step: int, task: DialogueTask) -> list[Table | str]:
    stages = {"start, step 0": "before"} if step and "before" in figures else {}
    stages[f"kept, step {step}" if "steps" in figures else "the model"] = "after"
    columns = {name: figures[stage] for name, stage in stages.items()}
    columns |= {"with fallback": figures["with_fallback"]} | figures["baselines"]
    rows: list[list[object]] = [[name, *(each.get(name) for each in columns.values())] for name in _PRINTED]
    intervals = ["{:.3f} to {:.3f}".format(*figures["success_interval"][stage]) for stage in stages.values()]
    rows.insert(1, ["  95% interval", *intervals])
    table = Table(f"{figures['goals']} {'test' if task.test else 'held-out'} goals", ["metric", *columns], rows)
    if count := figures["unsatisfiable_goals"]:
        return [table, f"Nothing in the database meets {count} of these goals. They count as failures."]
    return [table]
