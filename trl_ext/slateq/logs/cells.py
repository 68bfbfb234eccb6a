"""The columns of a log, and the reading of one cell. A CSV gives strings, with lists written as JSON."""

import json
import logging
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from datasets import Dataset, IterableDataset

from trl_ext.data.files import read_table
from trl_ext.errors import UsageError, did_you_mean
from trl_ext.slateq.model.observations import CATEGORY_KEYS, tidy_category, tidy_id, tidy_text, to_seconds

logger = logging.getLogger(__name__)

Row = dict[str, Any]
Table: TypeAlias = str | Path | Dataset

IF_IDS = 'If these are the ids of the clicked items, name the column "clicked"'
_FLAGS = {"true": True, "yes": True, "false": False, "no": False}
_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
_LARGEST = float(np.finfo(np.float32).max)


class CellError(ValueError):
    """What is wrong with a row. The reader adds the file and the row's number."""


def row_error(source: str, number: int, fault: object) -> UsageError:
    return UsageError(f"{source}, row {number} (counting from 0, without the header): {fault}.")


def _number(cell: Any) -> float:
    if isinstance(cell, str) and not _NUMBER.fullmatch(cell.strip()):
        raise CellError(f"holds {cell!r:.40}, which is no number. Write it like 1234.5")
    try:
        value = float(cell)
    except (TypeError, OverflowError) as error:
        raise CellError(f"holds {cell!r:.40} in place of a number. Fill it in") from error
    if not abs(value) <= _LARGEST:
        raise CellError(f"holds {'NaN' if math.isnan(value) else 'infinity'}. Fill in a number")
    return value


def _flag(cell: Any) -> bool:
    if isinstance(cell, str) and cell.strip().lower() in _FLAGS:
        return _FLAGS[cell.strip().lower()]
    if (value := _number(cell)) not in (0, 1):
        raise CellError(f"holds {value:g}. Give 0 or 1")
    return bool(value)


def _whole(cell: Any) -> int:
    if isinstance(cell, int) and cell >= 0:  # a float would round a timestamp
        return cell
    if isinstance(cell, str) and cell.strip().isdecimal():
        return int(cell)
    if (value := _number(cell)) < 0 or value % 1:
        raise CellError(f"holds {value:g}. Give a whole number from 0 up")
    return int(value)


def _time(cell: Any) -> float:
    try:
        return to_seconds(cell)
    except (ValueError, OverflowError) as error:
        raise CellError(f"holds {cell!r:.40}. Write a date-time like 2024-05-21 18:30:00, or seconds") from error


def _step(cell: Any) -> float:
    is_number = isinstance(cell, int | float) or (isinstance(cell, str) and _NUMBER.fullmatch(cell.strip()))
    return _whole(cell) if is_number else _time(cell)


def _probability(cell: Any) -> float:
    if not 0 < (value := _number(cell)) <= 1:
        raise CellError(f"holds {value:g}. Give a probability above 0 and at most 1")
    return value


def _text(cell: Any) -> str:
    if isinstance(cell, float) and cell.is_integer():  # pandas turns the integers of a column with gaps into floats
        cell = int(cell)
    if not isinstance(cell, str | int):
        raise CellError(f"holds {cell!r:.40}. Give a string or an integer")
    return str(cell)


def _id(cell: Any) -> str:
    return tidy_id(_text(cell))


def _query(cell: Any) -> str:
    return tidy_text(_text(cell))


def _as_list(cell: Any) -> list[Any]:
    if isinstance(cell, str):
        try:
            cell = json.loads(cell)
        except (ValueError, RecursionError) as error:
            raise CellError(f'holds {cell!r:.40}. Write a JSON list, such as [1, 2] or ["a", "b"]') from error
    if not isinstance(cell, list):
        raise CellError(f"holds {cell!r:.40}. Give a list")
    return cell


def _list_of(read: Callable[[Any], Any]) -> Callable[[Any], list[Any]]:
    return lambda cell: [read(item) for item in _as_list(cell)]


def _click_flags(cell: Any) -> list[bool]:
    try:
        return _list_of(_flag)(cell)
    except CellError as error:
        raise CellError(f"{error}. {IF_IDS}") from error


def _is_list(cell: Any) -> bool:
    return isinstance(cell, list) or (isinstance(cell, str) and cell.lstrip().startswith("["))


def _one_or_more_ids(cell: Any) -> list[str]:
    return _list_of(_id)(cell) if _is_list(cell) else [_id(cell)]


def _features(cell: Any) -> np.ndarray:
    numbers = cell if isinstance(cell, np.ndarray) else _as_list(cell)
    try:
        with np.errstate(over="ignore"):
            array = np.array(numbers, np.float32)
    except (TypeError, ValueError, OverflowError) as error:
        raise CellError("holds something else than numbers, or lists of unequal length. Mend it") from error
    if not np.isfinite(array).all():
        raise CellError("holds NaN, infinity or a gap. Fill in the missing numbers")
    return array


def _category(cell: Any) -> str:
    """A gap is a category of its own."""
    return "" if cell is None or (isinstance(cell, float) and math.isnan(cell)) else tidy_category(str(cell))


def _user_categories(cells: tuple[Any, ...]) -> np.ndarray:
    if any(isinstance(cell, list | dict) for cell in cells):
        raise CellError("holds several values in one cell. Give each its own column, and name them as A,B")
    return np.array(list(map(_category, cells)), object)


def _item_categories(cells: tuple[Any, ...]) -> np.ndarray:
    """Of one item, or where each cell is a list, `(candidates, columns)`."""
    if not any(map(_is_list, cells)):
        return _user_categories(cells)
    columns = list(map(_as_list, cells))
    if len(set(map(len, columns))) > 1:
        raise CellError("holds lists of unequal length. Give each candidate one entry in each")
    return np.array(list(map(_user_categories, zip(*columns, strict=True))))


COLUMNS: dict[str, Callable[[Any], Any]] = {
    "session_id": _id,
    "step": _step,
    "time": _time,
    "truncated": _flag,
    "user_id": _id,
    "query": _query,
    "user_features": _features,
    "item_features": _features,
    "user_categories": _user_categories,
    "item_categories": _item_categories,
    "user_clicks": _one_or_more_ids,
    "reward": _number,
    "propensity": _probability,
    # One row for each slate
    "slate": _list_of(_id),
    "candidates": _list_of(_id),
    "item_texts": _list_of(_text),
    "clicks": _click_flags,
    "clicked": _one_or_more_ids,
    "rewards": _list_of(_number),
    "item_propensities": _list_of(_probability),
    # One row for each impression
    "item_id": _id,
    "item_text": _text,
    "position": _whole,
    "click": _flag,
    "slate_propensity": _probability,
}


def columns_to_find(columns: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """The names that a log's columns may have, and those of them that hold one number."""
    numbers = [name for name, read in COLUMNS.items() if read in (_number, _whole, _step, _time, _probability, _flag)]
    own = [part for name in columns for part in _parts(name, columns[name])]
    return [*own, *COLUMNS], [columns.get(name, name) for name in numbers]


def _parts(name: str, own: str) -> list[str]:
    """Categories may come from several columns, as A,B."""
    return [part.strip() for part in own.split(",")] if name in CATEGORY_KEYS else [own]


def _cells(column: pa.Array, name: str) -> list[Any]:
    """Features of one width skip the making of a Python float for each number, which takes most of a log's time."""
    if name.endswith("_features") and pa.types.is_list(column.type) and not column.null_count:
        inner = column.flatten()
        if pa.types.is_list(inner.type) and not inner.null_count and len(inner.value_lengths().unique()) == 1:
            numbers = inner.flatten()
            if pa.types.is_floating(numbers.type) or pa.types.is_integer(numbers.type):
                items = numbers.to_numpy(zero_copy_only=False).reshape(len(inner), len(numbers) // len(inner))
                return np.split(items, np.cumsum(column.value_lengths().to_numpy())[:-1])
    if pa.types.is_timestamp(column.type):  # Python's date-times have no nanoseconds, and need a table of zones
        column = column.cast(pa.timestamp("us"), safe=False)
    return column.to_pylist()


class Rows:
    """The known columns of a file or a dataset, read and checked. `columns` maps our names to the table's own."""

    def __init__(self, table: Table, columns: Mapping[str, str] | None = None, optional: Collection[str] = ()) -> None:
        if not isinstance(table, str | Path | Dataset | IterableDataset):
            raise UsageError(
                f"The table is a {type(table).__name__}. Pass a path or one datasets.Dataset, "
                "such as Dataset.from_list(rows) or Dataset.from_pandas(frame)."
            )
        columns = dict(columns or {})
        for name in columns.keys() - COLUMNS.keys():
            raise UsageError(f'"{name}" is not a log column.{did_you_mean(name, COLUMNS)} See docs/slateq.md.')
        self.source = str(table) if isinstance(table, str | Path) else "The dataset"
        if isinstance(table, str | Path):
            expected, numbers = columns_to_find(columns)
            table = read_table(table, expected, number_columns=numbers)
        self._table: Dataset = table
        self._found = self._table.column_names
        named = {name: _parts(name, own) for name, own in columns.items()}
        for name, parts in named.items():
            for own in parts:
                self._require(own in self._found or name in optional, f'has no column "{own}" to read as {name}')
        named = {name: parts for name, parts in named.items() if set(parts) <= set(self._found)}
        self.columns = {name: columns[name] for name in named}
        taken = {own for name, parts in named.items() if name not in CATEGORY_KEYS for own in parts}
        self._own_names = {name: [name] for name in COLUMNS if name in self._found and name not in taken} | named
        self._read_columns = list({own for parts in self._own_names.values() for own in parts})

    def mention_unread(self) -> None:
        if unread := [own for own in self._found if own not in self._read_columns]:
            listed = ", ".join(unread[:10]) + (f" and {len(unread) - 10} more" if len(unread) > 10 else "")
            logger.info("%s: these columns are not part of the schema, and are not read: %s.", self.source, listed)

    def __len__(self) -> int:
        return len(self._table)

    def __contains__(self, name: str) -> bool:
        return name in self._own_names

    def require_any(self, *names: str) -> None:
        listed = " or ".join(f'"{name}"' for name in names)
        self._require(any(name in self for name in names), f"has no column {listed}")

    def _require(self, holds: bool, fault: str) -> None:
        if not holds:
            raise UsageError(
                f"{self.source} {fault} (it has: {', '.join(self._found)}). "
                "Rename the column, or map it in columns (--log_columns), as NAME=YOURS.",
                option="log_columns",
            )

    def refuse(self, number: int, fault: object) -> UsageError:
        return row_error(self.source, number, fault)

    def __iter__(self) -> Iterator[tuple[int, Row]]:
        """Each row's number and its cells that are not empty."""
        table = self._table.select_columns(self._read_columns).with_format("arrow")
        number = -1
        for block in table.iter(1024):
            columns = []
            for name, parts in self._own_names.items():
                each = [_cells(block[own].combine_chunks(), name) for own in parts]
                columns.append(list(zip(*each, strict=True)) if name in CATEGORY_KEYS else each[0])
            for cells in zip(*columns, strict=True):
                number += 1
                yield number, self._read(number, cells)

    def _read(self, number: int, cells: tuple[Any, ...]) -> Row:
        row = {}
        for name, cell in zip(self._own_names, cells, strict=True):
            if cell is None or (isinstance(cell, str) and not cell.strip()):
                continue
            if isinstance(cell, float) and math.isnan(cell) and name in ("position", "click", "clicked", "user_clicks"):
                continue  # how pandas writes "not shown" and "no click"
            try:
                row[name] = COLUMNS[name](cell)
            except CellError as error:
                raise self.refuse(number, f'"{",".join(self._own_names[name])}" {error}') from error
        return row


def parse_columns(pairs: Collection[str]) -> dict[str, str]:
    """`["click=was_clicked"]`, as a command line gives it, into `{"click": "was_clicked"}`."""
    for pair in pairs:
        if "=" not in pair:
            raise UsageError(
                f'--log_columns has "{pair}". Write each as NAME=YOURS, such as click=was_clicked.',
                option="log_columns",
            )
    return dict(pair.split("=", 1) for pair in pairs)
