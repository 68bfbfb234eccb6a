"""The rows of an Excel workbook, as the text that a CSV of it would hold."""

import json
import logging
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import closing
from datetime import datetime, time
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from openpyxl import load_workbook
from openpyxl.cell.read_only import EMPTY_CELL
from openpyxl.utils.escape import unescape

from trl_ext.data.arrow import Row
from trl_ext.data.decimals import StoredNumber, with_plain_numbers
from trl_ext.data.headers import SEARCHED_LINES, Line, fold, header_fit, rows_under_header
from trl_ext.errors import UsageError

logger = logging.getLogger(__name__)

_MAX_UNPACKED_BYTES = 2**30  # its texts are held in memory while it is read


class _FormulaError(str):
    """What Excel shows for a formula that failed, such as #NAME?."""


def xlsx_rows(
    path: Path, expected: Collection[str], number_columns: Collection[str], as_written: bool
) -> Iterator[Row]:
    try:
        with ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist()) > _MAX_UNPACKED_BYTES:
                raise UsageError(f"{path} unpacks to over 1 GiB, the limit for a workbook. Save it as CSV.")
        with closing(_open(path, saved_values=True)) as workbook:
            yield from _rows(workbook, path, expected, number_columns, as_written)
    except UsageError:
        raise
    except (BadZipFile, KeyError, IndexError, SyntaxError, TypeError, ValueError) as error:
        raise UsageError(f"{path} cannot be read ({error}). Save it again as .xlsx, with no password.") from error


def _open(path: Path, saved_values: bool) -> Any:
    with warnings.catch_warnings(action="ignore"):  # about styles and charts
        return load_workbook(path, read_only=True, data_only=saved_values)


def _rows(
    workbook: Any, path: Path, expected: Collection[str], numbers: Collection[str], as_written: bool
) -> Iterator[Row]:
    sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
    fits = {sheet.title: header_fit(list(islice(_lines(sheet), SEARCHED_LINES)), expected) for sheet in sheets}
    most = max((fit.expected_names for fit in fits.values()), default=-1)
    if most < 0:
        return
    title, *rivals = (title for title, fit in fits.items() if fit.expected_names == most)
    if rivals and most:
        raise UsageError(f'{path}: both the sheets "{title}" and "{rivals[0]}" have the columns. Save each by itself.')
    if not most:  # no name points to a sheet, and a cover has a title, or labels beside their values
        title = max((title, *rivals), key=lambda each: fits[each].is_no_title and fits[each].width > 2)
    if sum(fit.width > 0 for fit in fits.values()) > 1:
        logger.info('%s has several sheets; reading "%s".', path, title)
    place, wanted = f'{path}, sheet "{title}", row', set(map(fold, expected))

    @cache
    def rows_with_formulas() -> set[int]:
        with closing(_open(path, saved_values=False)) as written:
            return {number for number, cells in _cells(written[title]) if any(cell.data_type == "f" for cell in cells)}

    def lines() -> Iterator[Line]:
        for number, cells in _cells(workbook[title]):
            texts = [_text(cell) for cell in cells]
            # Such a row looks blank. A formula that was computed to an empty text has another type.
            is_unset = not any(texts) and {cell.data_type for cell in cells if cell is not EMPTY_CELL} == {"n"}
            if is_unset and number in rows_with_formulas():
                raise UsageError(
                    f"{place} {number}, holds formulas with no saved value. Open the workbook in a spreadsheet "
                    "program, and save it."
                )
            yield Line(number, texts)

    def rows() -> Iterator[Row]:
        return rows_under_header(lines(), -fits[title].earliness, place, "Give each column a name.", as_written)

    def value(cell: str) -> str | float:
        return json.loads(cell) if as_written and isinstance(cell, StoredNumber) else str(cell)

    for row in with_plain_numbers(rows, numbers, True, place):
        for name, cell in row.cells.items():
            if isinstance(cell, _FormulaError) and fold(name) in wanted:
                raise UsageError(f'{place} {row.line}: "{name}" holds the error {cell}. Enter it again as text.')
        yield row._replace(cells={name: value(cell) for name, cell in row.cells.items()})


def _cells(sheet: Any) -> Iterator[tuple[int, Any]]:
    sheet.reset_dimensions()  # some programs state a size that would cut rows off
    return enumerate(sheet.iter_rows(), start=1)


def _lines(sheet: Any) -> Iterator[Line]:
    for number, cells in _cells(sheet):
        yield Line(number, [_text(cell) for cell in cells])


def _text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return _FormulaError(value)
    if isinstance(value, str):
        return str(unescape(value)).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        text = _with_shown_zeros(int(value), cell.number_format or "")
        return StoredNumber(text) if text == str(int(value)) else text
    return StoredNumber(value) if isinstance(value, float) else str(value)


def _with_shown_zeros(number: int, number_format: str) -> str:
    """The format `000` shows 7 as 007. So may those of phone numbers: `00000 000000`, `0#### ######`, `"0"#`."""
    pattern = re.sub(r"\\?[ ()-]|;.*", "", number_format)
    if found := re.fullmatch(r'(?:"(0+)"|\\(0))?(#*)(0[0#]*)?', pattern):
        return (found[1] or found[2] or "") + str(number).zfill(len(found[4] or ""))
    return str(number)
