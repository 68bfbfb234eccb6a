"""The reward recipe's data, and its run from training to the report."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import wandb
from datasets import Dataset

from trl_ext.data.sample import marked_summaries
from trl_ext.errors import UsageError
from trl_ext.reward_training.labels import COLUMNS, holds_pairs, only_class, prompt_keys, read_labels
from trl_ext.reward_training.trainer import LabelTrainer
from trl_ext.rewards.text_formats import as_plain_text
from trl_ext.scripts.data_options import DataOptions, Splits
from trl_ext.scripts.progress import show_progress
from trl_ext.scripts.report import plot_curves, print_table, write_report

logger = logging.getLogger(__name__)

_SHOWN = ("loss", "accuracy", "eval_loss", "eval_accuracy", "eval_auc")


@dataclass
class LabelData(DataOptions):
    """Preference pairs, labelled steps or error spans, told apart by their columns. By default a built-in sample."""

    def load(self, has_chat_template: bool) -> Splits:
        splits = self._load(COLUMNS, marked_summaries, partial(self._prepare, has_chat_template))
        if found := only_class(splits.train):
            raise UsageError(f"Once rows are held out, {found}. Label more rows, or pass --eval_file.")
        trained_on = set(prompt_keys(splits.train))
        for name, table in (("validation", splits.eval), ("test", splits.test)):
            if table is not None and holds_pairs(table) != holds_pairs(splits.train):
                raise UsageError(f"Row 0 of the {name} data is of another kind than the training rows. Pass one kind.")
            if table is not None and (shared := len(trained_on.intersection(prompt_keys(table)))):
                logger.warning("%d prompts of the %s data are also trained on, so its score is too kind.", shared, name)
        return splits

    def _prepare(self, has_chat_template: bool, table: Dataset, source: str) -> Dataset:
        labels = read_labels(table, source)
        if found := only_class(labels):
            raise UsageError(f"{source}: {found} (counting from 0). Give both sound and flawed steps.")
        if self.use_chat_template and not (has_chat_template and holds_pairs(labels)):
            raise UsageError(
                "--use_chat_template needs preference pairs, and a tokenizer with a template. Leave it out."
            )
        prompts = list(labels["prompt"])
        if has_chat_template and holds_pairs(labels) and self.use_chat_template is not False:
            prompts = [[{"role": "user", "content": each}] if isinstance(each, str) else each for each in prompts]
        elif has_chat_template:
            prompts = [as_plain_text(each) for each in prompts]
        return Dataset.from_dict(labels.to_dict() | {"prompt": prompts})

    def _hold_out(self, table: Dataset, unit: str = "prompts") -> tuple[Dataset, Dataset]:
        """Whole prompts, or the model would be judged on texts that it has partly seen."""
        keys = prompt_keys(table)
        prompts = Dataset.from_dict({"key": list(dict.fromkeys(keys))})
        if len(prompts) < 2:
            raise UsageError("All rows have one prompt, and rows are held out by prompt. Pass --eval_file.")
        kept, held_out = (set(part["key"]) for part in super()._hold_out(prompts, unit))
        train = table.select([row for row, key in enumerate(keys) if key in kept])
        return train, table.select([row for row, key in enumerate(keys) if key in held_out][: self.max_eval_samples])


def train_and_judge(trainer: LabelTrainer, test_dataset: Dataset | None, options: Sequence[Any]) -> None:
    """`options` are the recipe's other dataclasses, for the report."""
    args = trainer.args
    show_progress(trainer, _SHOWN)
    seconds = trainer.train().metrics["train_runtime"]
    trainer.save_without_push()  # which waits for the report
    validation = trainer.quality()
    test = None if test_dataset is None else trainer.quality(test_dataset)
    if trainer.is_world_process_zero():
        facts = {"steps": trainer.state.global_step, "best_step": trainer.state.best_global_step}
        write_report(args, options, validation | facts | {"test": test, "train_seconds": seconds})
        plot_curves(trainer.state.log_history, _SHOWN, Path(args.output_dir) / "curves.png")
        wandb.finish()
        _print_quality("Validation", validation)
        if test:
            _print_quality("Test", test)
        form = "process:" if "auc" in validation["after"] else ""
        logger.info(
            "The model and report.json are in %s. To use it: --reward_funcs %s%s",
            *(args.output_dir, form, args.output_dir),
        )
    if args.push_to_hub:
        trainer.push_to_hub()
    trainer.accelerator.end_training()


def _print_quality(split: str, result: dict[str, Any]) -> None:
    def interval(ends: dict[str, float], sign: str = "") -> str:
        return "" if np.isnan(ends["low"]) else f"{ends['low']:{sign}.4f} to {ends['high']:{sign}.4f}"

    ((metric, value),) = result["after"].items()
    rows = [["the model", value, interval(result["interval"]), None, None]]
    for name, each in result["baselines"].items():
        rows.append([f"{name} alone", each[metric], None, f"{each['gain']:+.4f}", interval(each, "+")])
    title = f"{split}: {result['cases']} {'steps' if metric == 'auc' else 'pairs'} of {result['prompts']} prompts"
    print_table(title, ["scored by", metric, "95% interval", "the model's gain", "95% interval"], rows)
    if result["verdict"] != "better":
        logger.warning(
            "warning: the model may be no better than a baseline on the %s rows. %s Label more rows, or try another "
            "model, before you train a policy on it.",
            *(split.lower(), " ".join(result["reasons"])),
        )
