"""Summarize the documents of a file, or of standard input.

  trl-ext predict --model_name_or_path runs/summarize-1 --input_file new.csv --output_file summaries.csv
  trl-ext predict --model_name_or_path runs/summarize-1 --input_format document < article.txt
  trl-ext predict --ranker runs/summarize-rank-1 --input_file new.csv

The prompt and the decoding default to those of the model's own run. Standard output gets nothing but the results.
"""

import logging
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, nullcontext, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, TextIO

from datasets import Dataset
from tqdm import trange

from trl_ext.data.columns import with_prompts
from trl_ext.data.csv_rows import separator_of
from trl_ext.data.files import FILE_FORMS, ending_of, existing, read_table, require_column, rows_as_written
from trl_ext.data.output import new_file, write_csv, write_jsonl
from trl_ext.data.text import read_lines
from trl_ext.errors import UsageError
from trl_ext.generation.episodes import Row
from trl_ext.options.fields import check_options, option, option_names
from trl_ext.rewards import EntailmentInstructor
from trl_ext.rewards.passages import document_text
from trl_ext.rewards.reference_free import NLI_MODEL
from trl_ext.runs.output_folder import report_of
from trl_ext.scripts import trained
from trl_ext.scripts.data_options import DataOptions, PromptData, SummaryData
from trl_ext.scripts.model_options import MetricOptions, ModelOptions
from trl_ext.scripts.parsing import Options, parse_options
from trl_ext.scripts.text_run import RUN_DEFAULTS, SUMMARY_DEFAULTS
from trl_ext.sft.trainer import WarmStartConfig
from trl_ext.slateq.model.ranker import replies_of

logger = logging.getLogger(__name__)

_OUTPUT_VERSION = 1
_OUTPUT_FORMATS = ("txt", "jsonl", "csv", "tsv")
_PREDICTION, _UNSUPPORTED = "prediction", "unsupported"


@dataclass
class PredictOptions:
    """The documents, and where their summaries go."""

    input_file: str | None = option(None, f"{FILE_FORMS}; or .txt. By default, standard input.")
    input_format: str | None = option(
        None,
        "A document on each line, one document in all, or a table. By default a file's ending says, and else lines.",
        choices=("lines", "document", "csv", "json", "jsonl"),
    )
    document_column: str | None = option(
        None, "A table's column of documents. By default the one of the model's run, or \"document\"."
    )
    output_file: str | None = option(None, "A new file. By default, standard output.")
    output_format: str | None = option(
        None,
        'A summary on each line, or each row with a "prediction". By default output_file\'s ending says, and else txt.',
        choices=_OUTPUT_FORMATS,
    )
    ranker: str | None = option(
        None, "A folder of `trl-ext summarize-rank`: write its pick of several samples. It brings its own model."
    )
    faithfulness_model: str | None = option(
        None,
        "A checker from `trl-ext reward`, or an NLI model; alone, the default one. The sentences that it finds "
        'unsupported are marked: as spans in a column "unsupported", or in text as [[this]].',
        nargs="?",
        const=NLI_MODEL,
    )
    min_support: float = option(0.5, "A sentence that scores less is marked.", low=0, high=1)
    use_chat_template: bool | None = DataOptions.__dataclass_fields__["use_chat_template"]  # type: ignore[assignment]

    def __post_init__(self) -> None:
        check_options(self)
        if self.min_support != PredictOptions.min_support and not self.faithfulness_model:
            raise UsageError("--min_support has no effect without a checker. Pass --faithfulness_model.")
        if self.input_file == "-":
            self.input_file = None
        if self.input_format is None and (not self.input_file or ending_of(self.input_file) in (".txt", ".md")):
            self.input_format = "lines"
        if self.document_column and self.input_format in ("lines", "document"):
            raise UsageError("--document_column names a table's column, and the input is text. Pass --input_format.")
        if self.output_format is None:
            self.output_format = Path(self.output_file).suffix[1:].lower() if self.output_file else "txt"
            if self.output_format not in _OUTPUT_FORMATS:
                raise UsageError(f"--output_file {self.output_file} must end in .txt, .jsonl, .csv or .tsv.")

    @property
    def new_columns(self) -> list[str]:
        return [_PREDICTION, _UNSUPPORTED] if self.faithfulness_model else [_PREDICTION]

    @property
    def source(self) -> str:
        return self.input_file or "Standard input"


class _Input(NamedTuple):
    table: Dataset
    column: str
    filled: Sequence[int]
    """The rows that have a document. A blank line keeps its place in the output."""
    rows: Callable[[], Iterable[Row]]
    """The same rows as the user wrote them."""
    separator: str = ","


OPTIONS = (PredictOptions, ModelOptions, WarmStartConfig)
DEFAULTS = SUMMARY_DEFAULTS | {"per_device_eval_batch_size": RUN_DEFAULTS["per_device_eval_batch_size"]}
_OF_A_RUN = trained.TRAINING_ONLY | option_names(SummaryData, PromptData, MetricOptions)
TRAINING_ONLY = _OF_A_RUN - option_names(PredictOptions)


def main() -> None:
    with TemporaryDirectory() as scratch, ExitStack() as stack:

        def adapt_defaults(options: Options) -> Options:
            stack.enter_context(redirect_stdout(sys.stderr))  # from here on, since --help is a result too
            defaults = _as_ranked(options["ranker"]) if options.get("ranker") else trained.as_trained(options)
            if defaults.get("truncation") in ("error", "drop"):  # every document gets its summary
                del defaults["truncation"]
            return defaults | {"output_dir": scratch}

        stdout = sys.stdout
        options, model, args = parse_options(
            OPTIONS, DEFAULTS, description=__doc__, adapt_defaults=adapt_defaults, training_only=TRAINING_ONLY
        )
        if args.truncation == "drop":
            raise UsageError("--truncation drop would leave documents without a summary. Pass left, right or middle.")
        is_sheet = options.output_format in ("csv", "tsv")  # Excel reads UTF-8 only after a byte-order mark
        target = options.output_file
        with new_file(target, "utf-8-sig" if is_sheet else "utf-8") if target else nullcontext(stdout) as file:
            path = existing(options.input_file) if options.input_file else _saved_stdin(Path(scratch, "standard input"))
            is_text = options.input_format in ("lines", "document")
            given = _read_text(path, options) if is_text else _read_table(path, options, model)
            _write(_predict(options, model, args, given), given, options, file)
        if target:
            logger.info("The summaries are in %s", target)


def _as_ranked(name: str) -> Options:
    replies = replies_of(name)
    if not replies:
        raise UsageError(f"--ranker {name} holds no ranker of samples. Pass the folder of `trl-ext summarize-rank`.")
    return trained.as_ranked(replies)


def _predict(options: PredictOptions, model: ModelOptions, args: WarmStartConfig, given: _Input) -> Iterator[Row]:
    """Each input row with its prediction."""
    table, source = given.table, options.source
    for name in options.new_columns:
        if name in table.column_names and options.output_format != "txt":
            raise UsageError(f'{source} has a column "{name}" already. Rename it, so that both are kept.')
    checker_name = options.faithfulness_model
    checker = EntailmentInstructor(checker_name, trust_remote_code=args.trust_remote_code) if checker_name else None
    tokenizer = model.tokenizer(args.trust_remote_code) if model.model_name_or_path else None
    has_chat_template = bool(tokenizer and tokenizer.chat_template)
    as_chat = has_chat_template if options.use_chat_template is None else options.use_chat_template
    prompts = with_prompts(table.select(given.filled), given.column, source, as_chat)
    texts = trained.load_writer(model, tokenizer, options.ranker, args).predict(prompts, source)
    wanted, marked = set(given.filled), 0
    for number, row in zip(trange(len(table), unit="row", disable=None), given.rows(), strict=True):
        row = row | {_PREDICTION: next(texts).strip() if number in wanted else ""}
        if checker:
            document = document_text(table[number][given.column])
            row[_UNSUPPORTED] = checker.unsupported(document, row[_PREDICTION], options.min_support)
            marked += len(row[_UNSUPPORTED])
        yield row
    if checker:
        logger.info("Sentences marked as unsupported: %d.", marked)


def _as_line(row: Row, is_marked: bool) -> str:
    text = row[_PREDICTION]
    for span in reversed(row[_UNSUPPORTED]) if is_marked else ():
        text = f"{text[: span['start']]}[[{span['text']}]]{text[span['end'] :]}"
    return " ".join(text.splitlines()) + "\n"


def _saved_stdin(path: Path) -> Path:
    if sys.stdin.isatty():
        raise UsageError("There is nothing to summarize. Pass --input_file, or pipe text in.")
    with path.open("wb") as file:
        shutil.copyfileobj(sys.stdin.buffer, file)
    return path


def _read_text(path: Path, options: PredictOptions) -> _Input:
    lines = read_lines(path)
    texts = [text.strip() for text in (lines if options.input_format == "lines" else ["".join(lines)])]
    if not any(texts):
        raise UsageError(f"{options.source} is empty. Pass text to summarize.")
    table = Dataset.from_dict({"document": texts})
    return _Input(table, "document", [row for row, text in enumerate(texts) if text], lambda: table)


def _read_table(path: Path, options: PredictOptions, model: ModelOptions) -> _Input:
    run = report_of(options.ranker) if options.ranker else report_of(model.model_name_or_path, model.model_revision)
    flags = run.get("config", {})
    of_the_run = flags.get("document_column") or flags.get("prompt_column") or "document"
    names = [options.document_column] if options.document_column else [of_the_run, "document"]
    ending = f".{options.input_format}" if options.input_format else ending_of(path)
    table = read_table(path, names, ending=ending)
    column = next((name for name in names if name in table.column_names), names[0])
    require_column(table, column, options.source, "Pass --document_column.")
    separator = separator_of(path, names) if ending == ".csv" and path.is_file() else ","
    return _Input(table, column, range(len(table)), partial(rows_as_written, path, names, ending), separator)


def _write(rows: Iterable[Row], given: _Input, options: PredictOptions, file: TextIO) -> None:
    output_format = options.output_format
    if output_format == "txt":
        file.writelines(_as_line(row, bool(options.faithfulness_model)) for row in rows)
    elif output_format == "jsonl":
        write_jsonl((row | {"format_version": row.get("format_version", _OUTPUT_VERSION)} for row in rows), file)
    else:
        names = dict.fromkeys(name for row in given.rows() for name in row)  # a JSON key may come late
        write_csv(rows, [*names, *options.new_columns], file, given.separator if output_format == "csv" else "\t")
