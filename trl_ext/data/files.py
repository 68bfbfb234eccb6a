"""One reader for every data file. Text stays text, and no row is dropped in silence."""

import codecs
import csv
import gzip
import hashlib
import io
import json
import logging
import re
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset, load_from_disk

from trl_ext.errors import UsageError

logger = logging.getLogger(__name__)

ROW_COLUMN = "__row__"
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 10
_MAX_CELL_CHARACTERS = 2**27


def read_table(path: str | Path, expected_columns: Collection[str] = ()) -> Dataset:
    """Read JSONL, JSON, CSV or TSV (each also gzipped), Parquet, or a folder saved by `datasets`.

    Cells of a CSV are strings. A column that matches one of `expected_columns` but for case and spacing takes that
    name, and those names also find a header that stands below a title.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise UsageError(f"{path} does not exist (looked from {Path.cwd()}). Check the path.")
    try:
        dataset = _read(path, expected_columns)
    except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
        raise UsageError(f"{path} cannot be read: {error}. Check that the file is whole, or save it again.") from error
    if len(dataset) == 0:
        raise UsageError(f"{path} has no rows. Pass a file with data in it.")
    spellings = {_fold(name): name for name in dataset.column_names}
    renames = {
        spellings[_fold(name)]: name
        for name in expected_columns
        if name not in dataset.column_names and _fold(name) in spellings
    }
    return dataset.rename_columns(renames) if renames else dataset


def require_column(dataset: Dataset, column: str, source: object, way_out: str) -> None:
    """Refuse a table that lacks `column`; `way_out` is a sentence such as "Pass --summary_column."."""
    if column not in dataset.column_names:
        names = ", ".join(name for name in dataset.column_names if name != ROW_COLUMN)
        raise UsageError(f'{source} has no column "{column}" (it has: {names}). {way_out}')


def fingerprint(dataset: Any) -> str | None:
    """Tells one set of prompts from another, by their number and an even sample of them. None for a stream."""
    if not isinstance(dataset, Dataset):
        return None
    sample = dataset[:: max(len(dataset) // 1000, 1)]["prompt"]
    return hashlib.sha256(json.dumps([len(dataset), sample], sort_keys=True).encode()).hexdigest()[:16]


def with_row_numbers(dataset: Dataset) -> Dataset:
    """Rows that remember their place, so that a message can name one after shuffling and dropping."""
    return dataset if ROW_COLUMN in dataset.column_names else dataset.add_column(ROW_COLUMN, [*range(len(dataset))])


def _read(path: Path, expected_columns: Collection[str]) -> Dataset:
    if path.is_dir():
        dataset = load_from_disk(str(path))
        if not isinstance(dataset, Dataset):
            raise UsageError(f"{path} holds several splits ({', '.join(dataset)}). Pass the folder of one of them.")
        return dataset
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix == ".parquet":
        return Dataset(pq.read_table(path))
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _to_dataset(list(_json_rows(_read_text(path), path)), path)
    if suffix in (".csv", ".tsv"):
        return _to_dataset(list(_csv_rows(_read_text(path), path, expected_columns)), path)
    raise UsageError(f'{path} has the unknown ending "{suffix}". Save it as .jsonl, .json, .csv, .tsv or .parquet.')


def _fold(name: str) -> str:
    return "_".join(name.casefold().replace("-", " ").split())


def _read_text(path: Path) -> str:
    raw = path.read_bytes()
    if raw.startswith(b"\x1f\x8b"):
        raw = gzip.decompress(raw)
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        # A file that is partly valid UTF-8 is damaged, not Windows text: guessing would garble the valid part.
        if is_utf16 or not raw.decode("utf-8", errors="ignore").isascii():
            line = raw.count(b"\n", 0, error.start) + 1
            raise UsageError(f"{path}, line {line}, is not valid text. Save the file as UTF-8.") from error
        logger.warning("%s is not UTF-8; reading it as Windows-1252.", path)
        text = raw.decode("cp1252", errors="replace")
    if "\0" in text:
        raise UsageError(f"{path} holds binary data or UTF-16 with no byte-order mark. Save it as UTF-8.")
    fenced = re.fullmatch(r"```\w*(\r?\n.*\n)```\s*", text, re.DOTALL)  # pasted from a chat; line numbers are kept
    return fenced[1] if fenced else text


def _json_rows(text: str, path: Path) -> Iterator[dict[str, Any]]:
    """The objects of a JSON list, or of a file of objects one after another."""
    decoder, position = json.JSONDecoder(), 0
    while True:
        while position < len(text) and text[position].isspace():
            position += 1
        if position == len(text):
            return
        start = position
        try:
            value, position = decoder.raw_decode(text, position)
        except (json.JSONDecodeError, RecursionError) as error:
            line = text.count("\n", 0, start) + 1
            raise UsageError(f"{path}, line {line}, is not valid JSON ({error}). Mend or remove that row.") from error
        for row in value if isinstance(value, list) else [value]:
            if not isinstance(row, dict):
                line = text.count("\n", 0, start) + 1
                raise UsageError(f'{path}, line {line}, holds {row!r:.40}. Each row must be an object: {{"name": …}}.')
            yield row


def _csv_rows(text: str, path: Path, expected_columns: Collection[str]) -> Iterator[dict[str, Any]]:
    csv.field_size_limit(_MAX_CELL_CHARACTERS)
    delimiter, header_line = _find_header(text, expected_columns)
    lines = list(io.StringIO(text, newline=""))[header_line:]
    is_spaced = bool(lines) and lines[0].count(f"{delimiter} ") == lines[0].count(delimiter) > 0  # as in `a, b, c`
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    header: list[str] = []
    try:
        for cells in reader:
            if not any(cell.strip() for cell in cells):
                continue
            if not header:
                header = [cell.strip() for cell in cells]
                if twice := [name for name in header if name and header.count(name) > 1]:
                    raise UsageError(f'{path} has two columns named "{twice[0]}". Rename one of them.')
                continue
            if any(cell.strip() for cell in cells[len(header) :]):
                raise UsageError(
                    f"{path}, line {header_line + reader.line_num}, has {len(cells)} cells under a header of "
                    f"{len(header)}. Put double quotes around text that contains {delimiter!r}."
                )
            cells += [""] * (len(header) - len(cells))
            yield {name: cell.replace("\r\n", "\n") for name, cell in zip(header, cells, strict=False) if name}
    except csv.Error as error:
        line = header_line + reader.line_num
        raise UsageError(f"{path}, line {line}, is not valid CSV ({error}). Check its quotes.") from error


def _find_header(text: str, expected_columns: Collection[str]) -> tuple[str, int]:
    """The delimiter and the header's line: where most expected names stand, else the first line with text."""
    expected = {_fold(name) for name in expected_columns}
    lines = [line for line, _ in zip(io.StringIO(text, newline=""), range(_HEADER_SEARCH_ROWS), strict=False)]

    def fit(choice: tuple[str, int]) -> tuple[int, int, int]:
        delimiter, number = choice
        cells = next(csv.reader([lines[number]], delimiter=delimiter))
        return len(expected & {_fold(cell) for cell in cells}), -number, len(cells)

    choices = [(delimiter, number) for number, line in enumerate(lines) if line.strip() for delimiter in _DELIMITERS]
    return max(choices, key=fit, default=(",", 0))


def _to_dataset(rows: list[dict[str, Any]], path: Path) -> Dataset:
    """Each column's type comes from all of its rows, so one that is empty at first still loads."""
    names = dict.fromkeys(name for row in rows for name in row)
    return Dataset(pa.table({name: _to_column([row.get(name) for row in rows], name, path) for name in names}))


def _to_column(cells: list[Any], name: str, path: Path) -> pa.Array:
    kinds = {type(cell) for cell in cells if cell is not None}
    if kinds == {str, list}:  # one reference in some rows, several in others
        cells = [[cell] if isinstance(cell, str) else cell for cell in cells]
    elif str in kinds and kinds <= {str, int, float, bool}:
        cells = [cell if cell is None or isinstance(cell, str) else json.dumps(cell) for cell in cells]
    try:
        return pa.array(cells)
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise UsageError(
            f'{path}: the values of column "{name}" do not share one type ({error}). Give every row the same kind.'
        ) from error
