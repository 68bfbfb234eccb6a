"""The reward recipe's data, and its run."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray

from trl_ext.data.sample import marked_summaries
from trl_ext.errors import UsageError
from trl_ext.reward_training.labels import COLUMNS, holds_pairs, only_class, read_labels
from trl_ext.reward_training.trainer import LabelTrainer
from trl_ext.rewards.text_formats import as_plain_text
from trl_ext.scripts.data_options import DataOptions, Splits
from trl_ext.scripts.text_run import train_and_report

logger = logging.getLogger(__name__)


@dataclass
class LabelData(DataOptions):
    """Preference pairs, labelled steps or error spans, told apart by their columns. By default a built-in sample."""

    def load(self, has_chat_template: bool) -> Splits:
        self.was_split_by_row = False  # labels never were
        splits = self._load(COLUMNS, marked_summaries, partial(self._prepare, has_chat_template))
        if found := only_class(splits.train):
            raise UsageError(f"Once rows are held out, {found}. Label more rows, or pass --eval_file.")
        for name, table in (("validation", splits.eval), ("test", splits.test)):
            if table is not None and holds_pairs(table) != holds_pairs(splits.train):
                raise UsageError(f"Row 0 of the {name} data is of another kind than the training rows. Pass one kind.")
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

    def _in_order(self, rows: NDArray[np.intp]) -> NDArray[np.intp]:
        return np.sort(rows)


def train_and_judge(trainer: LabelTrainer, test_dataset: Dataset | None, options: Sequence[Any]) -> None:
    """`options` are the recipe's other dataclasses, for the report."""
    train_and_report(trainer, test_dataset, options)
    form = "process:" if trainer.main_metric == "auc" else ""
    logger.info("To use it: --reward_funcs %s%s", form, trainer.args.output_dir)
