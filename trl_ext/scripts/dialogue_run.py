"""The dialogue recipe from PPO on: evaluate, train, save, evaluate again, and write the report and the transcripts."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import wandb
from scipy.stats import binomtest

from trl_ext.dialogue.corpus import Dialogue
from trl_ext.dialogue.environment import measure
from trl_ext.dialogue.goals import is_satisfiable
from trl_ext.dialogue.imitation import read_record
from trl_ext.dialogue.policy import Rules
from trl_ext.dialogue.transcripts import transcripts
from trl_ext.ppo.trainer import PPOTrainer
from trl_ext.scripts.dialogue_options import DialogueTask, goal_rows
from trl_ext.scripts.dialogue_start import IMITATION_FOLDER
from trl_ext.scripts.outcome import log_outcome, print_outcome
from trl_ext.scripts.progress import show_progress
from trl_ext.scripts.report import plot_curves, print_table, write_report
from trl_ext.scripts.text_run import train_between_evaluations

logger = logging.getLogger(__name__)

_SHOWN = ("env/success_rate", "env/inform_precision", "turns", "kl", "eval_success_rate", "test_success_rate")
_PLOTTED = (
    *("env/success_rate", "eval_success_rate", "reward", "env/inform_precision", "turns", "env/unfilled_acts"),
    *("kl", "entropy", "explained_variance"),
)
_PRINTED = (
    *("success_rate", "completion_rate", "booking_rate", "inform_precision", "inform_recall", "inform_f1"),
    *("turns", "unparsed_acts", "unfilled_acts", "fallback_rate", "reward"),
)


def train_and_report(trainer: PPOTrainer, task: DialogueTask, options: Sequence[Any]) -> None:
    """`options` are the recipe's other dataclasses, for the report."""
    facts = train_between_evaluations(trainer, goal_rows(task.test) if task.test else None, _SHOWN, options)
    facts |= _with_fallback(trainer, task)
    if trainer.is_world_process_zero():
        output_dir = Path(trainer.args.output_dir)
        plot_curves(trainer.state.log_history, _PLOTTED, output_dir / "curves.png")
        stages = {"held_out": trainer.comparison("eval"), "imitation": read_record(output_dir / IMITATION_FOLDER)}
        _report(trainer, task, options, trainer.comparison(_reported_split(task)) | facts | stages)
    if trainer.args.push_to_hub:
        trainer.push_to_hub()
    trainer.accelerator.end_training()


def evaluate_and_report(trainer: PPOTrainer, task: DialogueTask, options: Sequence[Any]) -> None:
    split = _reported_split(task)
    show_progress(trainer, _SHOWN)
    trainer.evaluate(goal_rows(task.test or task.validation), metric_key_prefix=split)
    facts = _with_fallback(trainer, task)
    if trainer.is_world_process_zero():
        _report(trainer, task, options, {"after": trainer.comparison(split)["after"]} | facts)
    trainer.accelerator.end_training()


def _with_fallback(trainer: PPOTrainer, task: DialogueTask) -> dict[str, Any]:
    """The reported goals once more, as `DialoguePolicy` serves them by default. All else is of the model alone."""
    trainer.evaluate(goal_rows(task.test or task.validation, fallback=True), metric_key_prefix="fallback")
    return {"with_fallback": trainer.comparison("fallback")["after"]}


def _reported_split(task: DialogueTask) -> str:
    return "test" if task.test else "eval"


def _report(trainer: PPOTrainer, task: DialogueTask, options: Sequence[Any], results: dict[str, Any]) -> None:
    dialogues, output_dir = task.test or task.validation, Path(trainer.args.output_dir)
    steps = {stage: step for stage, step in (("before", 0), ("after", trainer.weights_step)) if stage in results}
    intervals = {stage: _success_interval(results[stage]["success_rate"], len(dialogues)) for stage in steps}
    results |= {
        "success_interval": intervals,
        "baselines": {"rules": measure(task.environment(), Rules(task.database.ontology), goal_rows(dialogues))},
        "goals": len(dialogues),
        "unusable": task.unusable,
        "unsatisfiable_goals": sum(not is_satisfiable(each.goal, task.database) for each in dialogues),
    }
    for stage in ("before", "after"):
        (output_dir / f"transcripts-{stage}.txt").unlink(missing_ok=True)
    for stage, step in steps.items():
        predictions = output_dir / "predictions" / f"{_reported_split(task)}-step-{step}.jsonl"
        _write_transcripts(dialogues, predictions, output_dir / f"transcripts-{stage}.txt")
    write_report(trainer.args, options, results)
    if "verdict" in results:
        log_outcome(trainer.args, results)
    wandb.finish()
    _print(results, f"{len(dialogues)} {'test' if task.test else 'held-out'} goals")
    logger.info("report.json and the transcripts are in %s", output_dir)
    if "verdict" in results:
        if task.test:
            logger.info("The verdict is of the %d held-out goals, and not of the test goals.", len(task.validation))
        print_outcome(results, str(output_dir))


def _success_interval(rate: float, goals: int) -> list[float]:
    """Wilson's 95% interval, which stays sound near 0 and 1."""
    return [float(end) for end in binomtest(round(rate * goals), goals).proportion_ci(method="wilson")]


def _write_transcripts(dialogues: Sequence[Dialogue], predictions: Path, path: Path) -> None:
    if predictions.exists():  # those of step 0 stay behind when a run is resumed into another folder
        with predictions.open(encoding="utf-8") as lines:
            path.write_text(transcripts(dialogues, [json.loads(line) for line in lines]), encoding="utf-8")


def _print(results: dict[str, Any], title: str) -> None:
    columns = {stage: results[stage] for stage in results["success_interval"]}
    columns |= {"with fallback": results["with_fallback"]} | results["baselines"]
    rows: list[list[object]] = [[name, *(each.get(name) for each in columns.values())] for name in _PRINTED]
    intervals = [f"{low:.3f} to {high:.3f}" for low, high in results["success_interval"].values()]
    rows.insert(1, ["  95% interval", *intervals])
    print_table(title, ["metric", *columns], rows)
    if count := results["unsatisfiable_goals"]:
        logger.info("Nothing in the database meets %d of these goals. They count as failures.", count)
