"""Where a recipe's rows come from, and how they become prompts."""

import logging
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import ClassVar

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray

from trl_ext.data.columns import require_texts, with_prompts
from trl_ext.data.documents import documents_of, numbered
from trl_ext.data.files import FILE_FORMS, read_table, require_column, with_row_numbers
from trl_ext.data.hub import NamedDataset
from trl_ext.data.sample import review_openings, workshop_notes
from trl_ext.errors import UsageError, about_option
from trl_ext.options.fields import check_options, option
from trl_ext.options.rules import Rule, Rules, refuse_idle
from trl_ext.rewards.answers import as_ground_truth
from trl_ext.rewards.rouge import as_references
from trl_ext.rewards.sentences import split_words

logger = logging.getLogger(__name__)

_HELD_OUT_SHARE = 0.1
_MOST_HELD_OUT = 500
_ROWS_LOOKED_AT = 20
_SPLIT_SEED = 0  # not the run's seed: runs with different seeds are then judged on the same rows

_Source = Callable[[], tuple[Dataset, str]]  # reads a table, and says what a message calls it
_Prepare = Callable[[Dataset, str], Dataset]  # checks such a table, and gives it a "prompt" column


@dataclass(frozen=True)
class Splits:
    train: Dataset
    eval: Dataset
    test: Dataset | None = None


def refuse_two_sources(train_file: str | None, dataset_name: str | None) -> None:
    if train_file and dataset_name:
        raise UsageError(
            "--train_file and --dataset_name both name the training data. Pass one of them.", option="dataset_name"
        )


@dataclass
class DataOptions:
    """Data. By default a built-in sample is used."""

    train_file: str | None = option(None, f"{FILE_FORMS}.")
    eval_file: str | None = option(None, "Validation rows. Without them, a tenth of the documents is held out.")
    test_file: str | None = option(None, "Test rows, evaluated before and after training.")
    dataset_name: str | None = option(None, "A data set on the Hub, instead of train_file.")
    dataset_config: str | None = option(None, "The data set's configuration.")
    dataset_train_split: str = option("train", "The data set's split for training.")
    dataset_eval_split: str | None = option(None, 'Its split for validation. By default "validation", if it has one.')
    dataset_test_split: str | None = option(None, "Its split for the test. By default there is no test.")
    max_train_samples: int | None = option(None, "Train on the first this many rows.", low=1)
    max_eval_samples: int | None = option(None, "Evaluate on the first this many rows of each split.", low=1)
    use_chat_template: bool | None = option(
        None, "Send text as a user's message. By default, if the tokenizer has a chat template.", nargs="?", const=True
    )

    IDLE_ERRORS: ClassVar[Rules] = [Rule("dataset_name", lambda c: c.dataset_name, ("dataset_",))]

    was_split_by_row = False
    """Set for a run of 0.1.0 or 0.2.0, which can only go on with the rows that it began with."""
    _keeps_order = False
    """Whether holding rows out leaves both parts in the table's order, and not shuffled."""

    def __post_init__(self) -> None:
        check_options(self)
        refuse_two_sources(self.train_file, self.dataset_name)
        refuse_idle(self)
        self._check_training_data()

    def _check_training_data(self) -> None:
        if (self.eval_file or self.test_file) and not (self.train_file or self.dataset_name):
            raise UsageError(
                "There is data to evaluate on and none to train on. Pass --train_file or --dataset_name.",
                option="train_file",
            )

    def _say_unused(self, *names: str) -> None:
        """A command that takes a recipe's flags may have no use for some."""
        if given := [f"--{name}" for name in names if getattr(self, name)]:
            logger.warning("These have no effect here: %s.", ", ".join(given))

    def _load(self, columns: Collection[str], sample: Callable[[], Dataset], prepare: _Prepare) -> Splits:
        splits = self._prepared(self._sources(columns, sample), prepare)
        if "eval" not in splits:
            splits["train"], splits["eval"] = self._hold_out(splits["train"])
        return Splits(**splits)

    def _prepared(self, sources: dict[str, _Source], prepare: _Prepare) -> dict[str, Dataset]:
        splits = {}
        for split, read in sources.items():
            table, source = read()
            limit = self.max_train_samples if split == "train" else self.max_eval_samples
            splits[split] = prepare(with_row_numbers(_first(table, limit)), source)
        return splits

    def _sources(self, columns: Collection[str], sample: Callable[[], Dataset]) -> dict[str, _Source]:
        """How to read each split that was given."""

        def from_file(split: str, path: str) -> tuple[Dataset, str]:
            with about_option(f"{split}_file"):
                return read_table(path, columns), path

        sources = self._from_hub(self.dataset_name, columns) if self.dataset_name else {}
        files = {"train": self.train_file, "eval": self.eval_file, "test": self.test_file}
        sources |= {split: partial(from_file, split, path) for split, path in files.items() if path}
        if not sources:
            logger.info("No data was given, so the built-in sample is used. Pass --train_file for your own.")
            sources["train"] = lambda: (sample(), "The built-in sample")
        return sources

    def _from_hub(self, name: str, columns: Collection[str]) -> dict[str, _Source]:
        found = NamedDataset(name, self.dataset_config, columns)
        validation = self.dataset_eval_split or ("validation" if "validation" in found else None)
        wanted = {"train": self.dataset_train_split, "eval": validation, "test": self.dataset_test_split}
        return {
            split: partial(found.split, its_name, f"Pass --dataset_{split}_split.")
            for split, its_name in wanted.items()
            if its_name
        }

    def _hold_out(self, table: Dataset) -> tuple[Dataset, Dataset]:
        """Whole documents, or the model would be judged on texts that it has seen."""
        documents = self._documents(table)
        units = np.arange(len(table)) if self.was_split_by_row else documents
        if (total := int(units.max()) + 1) < 2:
            raise UsageError(
                "One document cannot be both trained on and held out. Add others, or pass --eval_file.",
                option="train_file",
            )
        count = min(max(round(total * _HELD_OUT_SHARE), 1), _MOST_HELD_OUT)
        logger.info("No validation data was given, so %d of the %d documents are held out.", count, total)
        places = np.random.default_rng(_SPLIT_SEED).permutation(total).argsort()[units]
        order = np.argsort(places, kind="stable")
        train, held_out = order[places[order] >= count], order[places[order] < count]
        unseen = held_out[~np.isin(documents[held_out], documents[train])]
        held_out = unseen if len(unseen) else held_out
        if self._keeps_order:
            train, held_out = np.sort(train), np.sort(held_out)
        # `train_test_split` would write these orders beside a mapped table, which may be in a user's own folder.
        select = partial(table.select, keep_in_memory=True)
        return select(train), select(held_out[: self.max_eval_samples])

    def _documents(self, table: Dataset) -> NDArray[np.intp]:
        return numbered(documents_of(table))

    def _with_prompts(self, table: Dataset, column: str, source: str, has_chat_template: bool) -> Dataset:
        as_chat = has_chat_template if self.use_chat_template is None else self.use_chat_template
        return with_prompts(table, column, source, as_chat)


@dataclass
class SummaryData(DataOptions):
    """Documents and their summaries. By default a built-in sample is used."""

    document_column: str = option("document", "The column of the texts to summarize.")
    summary_column: str = option(
        "summary", "The column of the reference summaries: a text or a list of texts. `none` if there are none."
    )

    def load(self, has_chat_template: bool, needs_references: bool = True) -> Splits:
        """The data sets `.train`, `.eval` and `.test`, which may be None. Each row has gained a "prompt"."""
        columns = (self.document_column, self.summary_column)
        splits = self._load(columns, workshop_notes, partial(self._prepare, has_chat_template, needs_references))
        has_them = [bool(self.references_in(rows)) for rows in (splits.train, splits.eval, splits.test) if rows]
        if any(earlier and not later for earlier, later in pairwise(has_them)):
            raise UsageError(
                f'Some held-out rows lack the column "{self.summary_column}", which the other rows have. Add it there.',
                option="summary_column",
            )
        if not has_them[0]:
            logger.info("The training rows have no references, so the model learns from their documents alone.")
        return splits

    def references_in(self, rows: Dataset) -> str | None:
        """The references' column, if these rows have it."""
        return self.summary_column if self.summary_column in rows.column_names else None

    def _prepare(self, has_chat_template: bool, needs_references: bool, table: Dataset, source: str) -> Dataset:
        require_column(table, self.document_column, source, option="document_column")
        if self.summary_column == "prompt":
            raise UsageError(
                'The column "prompt" is kept for what the model reads. Rename it.', option="summary_column"
            )
        if needs_references or self.references_in(table) or self._may_hold_references(table):
            way_out = "" if needs_references else "Pass --summary_column, or --summary_column none to do without."
            require_column(table, self.summary_column, source, way_out, option="summary_column")
            require_texts(table, self.summary_column, source, as_references)
        return self._with_prompts(table, self.document_column, source, has_chat_template)

    def _may_hold_references(self, table: Dataset) -> bool:
        """Under another name, which must not pass for having none. An id or a label is one word."""
        if self.summary_column != SummaryData.summary_column:
            return self.summary_column.lower() != "none"
        first = table.remove_columns(self.document_column)[:_ROWS_LOOKED_AT]
        texts = (text for cells in first.values() for cell in cells for text in as_references(cell))
        return any(len(split_words(text)) > 1 and not re.fullmatch(r"[!-~]+", text) for text in texts)


@dataclass
class EvaluationData(SummaryData):
    """The rows to score: the validation and test rows that training with the same flags would have."""

    def _check_training_data(self) -> None:
        """None is needed."""

    def _may_hold_references(self, table: Dataset) -> bool:
        return False

    def load_held_out(
        self,
        has_chat_template: bool,
        of_the_run: Mapping[str, str],
        trained_on: Collection[int] = (),
        needs_references: bool = True,
    ) -> dict[str, Dataset]:
        """The splits "eval" and "test", whichever there are. The run's columns count where a table has them."""

        def prepare(table: Dataset, source: str) -> Dataset:
            vars(self).update({name: column for name, column in of_the_run.items() if column in table.column_names})
            return self._prepare(has_chat_template, needs_references, table, source)

        sources = self._sources((self.document_column, self.summary_column, *of_the_run.values()), workshop_notes)
        if sources.keys() - {"train"} and ("eval" in sources or not self.train_file):
            sources.pop("train", None)
            self._say_unused("train_file", "max_train_samples")
        splits = self._prepared(sources, prepare)
        if "train" in splits:
            held_out = self._hold_out(splits.pop("train"))[1]
            unseen = np.flatnonzero(~np.isin(documents_of(held_out), list(trained_on)))
            if not len(unseen):
                raise UsageError("The run has trained on every document that would be held out. Pass --eval_file.")
            splits = {"eval": held_out.select(unseen, keep_in_memory=True)} | splits
        return splits


@dataclass(kw_only=True)
class _DataWithAnswers(DataOptions):
    answer_column: str | None = option(
        None,
        "The column of right answers. Rewards get it as ground_truth, and as solution unless the data has one. Of "
        "GSM8K's worked answers, they get what follows ####.",
    )

    @property
    def _answer_columns(self) -> list[str]:
        return [self.answer_column] if self.answer_column else []

    def _with_answers(self, table: Dataset, source: str) -> Dataset:
        if not self.answer_column:
            return table
        require_column(table, self.answer_column, source, "Pass another --answer_column.", "answer_column")
        require_texts(table, self.answer_column, source, as_references)
        if "reward_model" in table.column_names:
            raise UsageError(
                f'{source} has its answers in "reward_model", as verl does. Leave out --answer_column.',
                option="answer_column",
            )
        cells = table.select_columns(self.answer_column).to_dict()[self.answer_column]
        truths = [cell if isinstance(cell, list) else as_ground_truth(str(cell)) for cell in cells]
        if "solution" not in table.column_names:
            table = table.add_column("solution", truths)
        others = [name for name in table.column_names if name != "ground_truth"]
        return table.select_columns(others).add_column("ground_truth", truths)


@dataclass
class PromptData(_DataWithAnswers):
    """Prompts, as text or chats; verl's Parquet rows load unchanged. By default a built-in sample is used."""

    prompt_column: str = option("prompt", "The column of the prompts.")
    reference_column: str = option("summary", "The column of reference texts, for the ROUGE rewards.")

    def _documents(self, table: Dataset) -> NDArray[np.intp]:
        """One prompt for all rows is an instruction, and no document."""
        documents = super()._documents(table)
        return documents if documents.any() else np.arange(len(table))

    def load(self, has_chat_template: bool, needs_prompts: bool = True) -> Splits:
        """As `SummaryData.load`."""

        def prepare(table: Dataset, source: str) -> Dataset:
            if not needs_prompts and self.prompt_column == PromptData.prompt_column not in table.column_names:
                return self._with_answers(table, source)
            require_column(table, self.prompt_column, source, option="prompt_column")
            return self._with_answers(self._with_prompts(table, self.prompt_column, source, has_chat_template), source)

        return self._load((self.prompt_column, self.reference_column, *self._answer_columns), review_openings, prepare)


@dataclass
class ProbeData(_DataWithAnswers):
    """The first rows of the training data, named as either recipe names them."""

    num_rows: int = option(16, "How many rows are probed.", low=1)
    document_column: str = option(
        "document", 'The documents or prompts. Where there is no "document", "prompt".', aliases="--prompt_column"
    )
    summary_column: str = option(
        "summary", "The references. Without them, the model's output is the text to beat.", aliases="--reference_column"
    )

    def load(self, has_chat_template: bool) -> tuple[Dataset, str | None]:
        """The rows, and their reference column if they have one."""
        self._say_unused("eval_file", "test_file", "dataset_eval_split", "dataset_test_split", "max_eval_samples")
        columns = (self.document_column, self.summary_column, "prompt", *self._answer_columns)
        table, source = self._sources(columns, workshop_notes)["train"]()
        table = _first(_first(table, self.max_train_samples), self.num_rows)
        column, names = self.document_column, table.column_names
        if column == ProbeData.document_column and column not in names and "prompt" in names:
            column = "prompt"
        require_column(table, column, source, option="document_column")
        has_references = self.summary_column in names or self.summary_column != ProbeData.summary_column
        if has_references:
            require_column(table, self.summary_column, source, option="summary_column")
            require_texts(table, self.summary_column, source, as_references)
        table = self._with_answers(self._with_prompts(table, column, source, has_chat_template), source)
        return table, self.summary_column if has_references else self.answer_column


def _first(table: Dataset, count: int | None) -> Dataset:
    return table.select(range(count)) if count and count < len(table) else table
