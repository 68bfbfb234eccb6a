"""The reward recipe's data, and its run."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from datasets import Dataset

from trl_ext.data.sample import marked_summaries
from trl_ext.errors import UsageError
from trl_ext.options.fields import option_names
from trl_ext.reward_training.checker_trainer import CHECKER_DEFAULTS, CheckerTrainer
from trl_ext.reward_training.labels import COLUMNS, holds_pairs, only_class, read_labels
from trl_ext.reward_training.layouts import in_our_columns
from trl_ext.reward_training.trainer import LabelTrainer, trainer_class
from trl_ext.rewards.text_formats import as_plain_text
from trl_ext.scripts.data_options import DataOptions, Splits
from trl_ext.scripts.parsing import Options
from trl_ext.scripts.text_run import train_and_report

logger = logging.getLogger(__name__)


@dataclass
class LabelData(DataOptions):
    """Preference pairs, labelled steps or error spans, told apart by their columns. By default a built-in sample."""

    _keeps_order = True

    def load(self, has_chat_template: bool) -> Splits:
        """The labels, checked, as `.train`, `.eval` and `.test`."""
        self.was_split_by_row = False  # labels never were
        splits = self._load(COLUMNS, marked_summaries, partial(self._prepare, has_chat_template))
        is_calibrated = trainer_class(splits.train) is CheckerTrainer  # on the held-out rows
        if found := only_class(splits.train) or (is_calibrated and only_class(splits.eval)):
            raise UsageError(f"Once rows are held out, {found}. Label more rows, or pass --eval_file.")
        for name, table in (("validation", splits.eval), ("test", splits.test)):
            if table is not None and trainer_class(table) is not trainer_class(splits.train):
                raise UsageError(f"Row 0 of the {name} data is of another kind than the training rows. Pass one kind.")
        return splits

    def has_documents(self) -> bool:
        """Whether the training rows are labelled against a document."""
        table, source = self._sources(COLUMNS, marked_summaries)["train"]()
        first = next(iter(in_our_columns(table, COLUMNS, source).values()))
        return "document" in first and not first.get("chosen")

    def _prepare(self, has_chat_template: bool, table: Dataset, source: str) -> Dataset:
        labels = read_labels(table, source)
        if found := only_class(labels):
            raise UsageError(f"{source}: {found} (counting from 0). Give both sound and flawed steps.")
        if self.use_chat_template and not (has_chat_template and holds_pairs(labels)):
            raise UsageError(
                "--use_chat_template needs preference pairs, and a tokenizer with a template. Leave it out.",
                option="use_chat_template",
            )
        prompts = list(labels["prompt"])
        if has_chat_template and holds_pairs(labels) and self.use_chat_template is not False:
            prompts = [[{"role": "user", "content": each}] if isinstance(each, str) else each for each in prompts]
        elif has_chat_template:
            prompts = [as_plain_text(each) for each in prompts]
        return Dataset.from_dict(labels.to_dict() | {"prompt": prompts})


def defaults_for_labels(options: Options) -> Options:
    """A checker starts from another model than the other kinds do."""
    if not (options.get("train_file") or options.get("dataset_name")):
        return {}
    data = LabelData(**{name: options[name] for name in option_names(LabelData) & options.keys()})
    return CHECKER_DEFAULTS if data.has_documents() else {}


def train_and_judge(trainer: LabelTrainer, test_dataset: Dataset | None, options: Sequence[Any]) -> None:
    """`train_and_report`, and a line on how to use the reward."""
    train_and_report(trainer, test_dataset, options)
    folder = trainer.args.output_dir
    if isinstance(trainer, CheckerTrainer):
        logger.info("To use it: --reward_funcs entailment:%s, or for summaries, content support:%s", folder, folder)
    else:
        logger.info("To use it: --reward_funcs %s%s", "process:" * (trainer.main_metric == "auc"), folder)
