"""The reranking recipe from start to end: sample, train the head, save, and compare it with the other ways."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import wandb
from datasets import Dataset

from trl_ext.evaluation.verdict import judge, junk_changes
from trl_ext.options.fields import option
from trl_ext.scripts.outcome import log_outcome, print_outcome
from trl_ext.scripts.progress import show_progress
from trl_ext.scripts.report import plot_curves, print_table, write_report
from trl_ext.slateq.replies.trainer import RerankTrainer

logger = logging.getLogger(__name__)

_SHOWN = ("td_loss", "eval_reward", "eval_rouge1")
_COLUMNS = ("reward", "rouge1", "rouge2", "rougeL", "length", "loops", "cut_off", "invented")
_FOR_NO_GAIN = "Sample from more rows. If the oracle is near greedy, change temperature or raise num_generations."
_FOR_JUNK = "Add a reward that charges for what rose. For outputs that are cut off, raise max_completion_length."


@dataclass
class SamplingModel:
    """The model that samples. It is not trained."""

    model_name_or_path: str | None = option(None, "A Hub id, or a folder such as another run's. An adapter is merged.")
    model_revision: str | None = option(None, "A branch, tag or commit of a model on the Hub.")


def train_and_compare(trainer: RerankTrainer, test_dataset: Dataset | None, options: Sequence[Any]) -> None:
    """`options` are the recipe's other dataclasses, for the report."""
    args = trainer.args
    show_progress(trainer, _SHOWN)
    if test_dataset is not None:  # now, and not after all the sampling
        test_dataset = trainer.evaluator.checked(test_dataset, "test")
    start = time.perf_counter()
    trainer.train()
    seconds = time.perf_counter() - start  # with the sampling
    trainer.save_without_push()  # which waits for the report
    result = trainer.comparison()
    test = None if test_dataset is None else trainer.comparison(test_dataset, "test")
    if trainer.is_world_process_zero():
        verdict = judge(result)
        advice = _FOR_JUNK if junk_changes(result, 1) else _FOR_NO_GAIN
        report = result | replace(verdict, advice=[advice] * bool(verdict.advice)).for_report()
        report |= {"test": test, "steps": trainer.state.global_step, "train_seconds": seconds}
        report["kept"] = "the ranker, with the model that it samples from"
        write_report(args, options, report)
        plot_curves(trainer.state.log_history, _SHOWN, Path(args.output_dir) / "curves.png")
        log_outcome(args, report)
        wandb.finish()
        for title, each in (("Validation", result), ("Test", test)):
            if each:
                _print_ways(f"{title}: one output of {args.num_generations} samples", each)
        logger.info("To use it: trl-ext predict --ranker %s", args.output_dir)
        print_outcome(report, args.output_dir)
    if args.push_to_hub:
        trainer.push_to_hub()
    trainer.accelerator.end_training()


def _print_ways(title: str, result: dict[str, Any]) -> None:
    rows = []
    for way, metrics in result["ways"].items():
        gain = result["gain_over"].get(way, {}).get("rouge1", {})
        lead = None if gain.get("low") is None else f"{gain['gain']:+.3f} ({gain['low']:+.3f} to {gain['high']:+.3f})"
        rows.append([way.replace("_", " "), *(metrics.get(name) for name in _COLUMNS), lead])
    print_table(title, ["chosen by", *_COLUMNS, "the pick's lead in rouge1"], rows)
