"""The rows of a CSV or TSV file. Every cell stays text."""

import csv
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from trl_ext.data.arrow import Row
from trl_ext.data.decimals import with_plain_numbers
from trl_ext.data.headers import SEARCHED_LINES, Line, header_fit, rows_under_header
from trl_ext.data.limits import MAX_ROW_BYTES, row_too_large
from trl_ext.data.text import read_lines
from trl_ext.errors import UsageError, warn_once

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"


def csv_rows(path: Path, expected: Collection[str], number_columns: Collection[str], as_written: bool) -> Iterator[Row]:
    header_number, dialect = _find_header(path, expected)
    if dialect["delimiter"] == "\t" and _has_bare_quotes(path, header_number, dialect):
        dialect["quoting"] = csv.QUOTE_NONE
    place = f"{path}, line"

    def rows() -> Iterator[Row]:
        way_out = f"Put double quotes around text that contains {dialect['delimiter']!r}."
        return rows_under_header(_records(path, header_number, dialect), header_number, place, way_out, as_written)

    if not number_columns:
        return rows()
    return with_plain_numbers(rows, number_columns, dialect["delimiter"] != ";", place)


def separator_of(path: Path, expected: Collection[str]) -> str:
    """A comma for a file of one column."""
    return str(_find_header(path, expected)[1]["delimiter"]).replace(_NO_DELIMITER, ",")


def _find_header(path: Path, expected: Collection[str]) -> tuple[int, dict[str, Any]]:
    """The header's line, and the arguments of `csv.reader` that it points to."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    texts = list(islice(read_lines(path), SEARCHED_LINES))

    def split(text: str, delimiter: str) -> list[str]:
        return next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))

    # Each line is split by the delimiter that suits it best, since under the others a header looks like a title.
    fits = []
    for number, text in enumerate(texts, start=1):
        if not text.strip(_DELIMITERS + " \r\n"):  # a spreadsheet's empty row, which is a name under another delimiter
            continue
        by_delimiter = {each: header_fit([Line(number, split(text, each))], expected) for each in _DELIMITERS}
        delimiter = max(by_delimiter, key=lambda each: (by_delimiter[each].expected_names, by_delimiter[each].width))
        fits.append((by_delimiter[delimiter], delimiter, text))
    if not fits:
        return 1, {"delimiter": ","}
    fit, delimiter, text = max(fits)
    if fit.width == 1:  # with one column, a comma is text
        return -fit.earliness, {"delimiter": _NO_DELIMITER}
    is_spaced = text.count(f"{delimiter} ") == text.count(delimiter)  # as in `a, b, c`
    return -fit.earliness, {"delimiter": delimiter, "skipinitialspace": is_spaced}


def _has_bare_quotes(path: Path, header_number: int, dialect: dict[str, Any]) -> bool:
    """Many programs write TSV with no quoting. Such a file is no valid CSV, and has equally many tabs in each line."""

    def is_even() -> bool:
        texts = islice(read_lines(path), header_number - 1, None)
        return len({text.count("\t") for text in texts if text.strip()}) == 1

    try:
        records = _records(path, header_number, dialect)
        joined = min(
            (number for number, cells in records if number > header_number and "\n" in "".join(cells)), default=0
        )
    except UsageError:
        return is_even()
    if joined and is_even():
        warn_once(
            f"{path}, line {joined}, opens a quote that joins several lines into one row, though each looks like a "
            "row. If they are rows, remove that quote."
        )
    return False


def _records(path: Path, header_number: int, dialect: dict[str, Any]) -> Iterator[Line]:
    """Each record with the line that it starts in."""
    texts, start, size = read_lines(path), max(header_number, 1), 0
    for number, text in enumerate(islice(texts, start - 1), start=1):  # a title need not be valid CSV
        yield Line(number, text.split(dialect["delimiter"]))

    def measured() -> Iterator[str]:
        nonlocal size
        for text in texts:
            if (size := size + len(text)) > MAX_ROW_BYTES:
                raise row_too_large(f"{path}, line {start}")
            yield text

    reader, first = csv.reader(measured(), strict=True, **dialect), start
    try:
        for cells in reader:
            yield Line(start, cells)
            start, size = first + reader.line_num, 0
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {start}, is not valid CSV: a quoted cell does not end where its quote closes. Put double "
            'quotes around the whole cell, and write each quote inside it twice ("").'
        ) from error
