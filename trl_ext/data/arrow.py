"""A stream of rows as a `Dataset`: in memory if the file is small, and else mapped from the cache of `datasets`."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from datasets import Dataset, config
from filelock import FileLock

from trl_ext import __version__
from trl_ext.data.limits import MAX_FIELDS, check_schema
from trl_ext.data.messages import with_text_content
from trl_ext.errors import UsageError

BATCH_ROWS = 1000
_BATCH_CHARACTERS = 2**22
_LARGEST_IN_MEMORY = 2**18
_UNFIT = (pa.ArrowException, OverflowError, UnicodeError, TypeError)


class Row(NamedTuple):
    line: int
    cells: dict[str, Any]
    characters: int


def cache_path(*key: object) -> Path:
    """Where the table that `key` describes is kept."""
    folder = Path(config.HF_DATASETS_CACHE) / "trl_ext"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"The cache {folder} cannot be made ({error}). Set HF_DATASETS_CACHE to another.") from error
    return folder / f"{hashlib.sha256(repr((__version__, key)).encode()).hexdigest()[:32]}.arrow"


def to_dataset(path: Path, batches: Callable[[], Iterable[pa.RecordBatch]], settings: object) -> Dataset:
    """The table that `batches` reads from `path` with `settings`. It is called again if its columns' types change."""
    if path.stat().st_size <= _LARGEST_IN_MEMORY:
        while not _write(batches(), sink := pa.BufferOutputStream(), path):
            pass
        return Dataset.from_buffer(sink.getvalue())
    with path.open("rb") as file:
        target = cache_path(hashlib.file_digest(file, "sha256").hexdigest(), settings)
    draft = target.with_suffix(".draft")
    with FileLock(target.with_suffix(".lock")):  # of several ranks, one converts the file
        try:
            while not target.exists():
                with draft.open("wb") as sink:
                    is_whole = _write(batches(), sink, path)
                if is_whole:
                    draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    return Dataset.from_file(str(target))


def _write(batches: Iterable[pa.RecordBatch], sink: Any, source: Path) -> bool:
    """Whether all batches had one schema. Those after a change are still read, to learn the final one."""
    batches = iter(batches)
    first = next(batches, None)
    if first is None:
        raise UsageError(f"{source} has no rows. Pass a file with data in it.")
    check_schema(first.schema, source)
    is_whole = True
    with pa.ipc.new_stream(sink, first.schema) as writer:
        writer.write_batch(first)
        for batch in batches:
            if is_whole := is_whole and batch.schema == first.schema:
                writer.write_batch(batch)
            else:
                check_schema(batch.schema, source)
    return is_whole


class Columns:
    """Learns each column's type from all of its rows, so that one that is empty until its last row still loads."""

    def __init__(self, source: Path) -> None:
        self._source = source
        self._columns: dict[str, _Column] = {}

    def batches(self, rows: Iterable[Row]) -> Iterator[pa.RecordBatch]:
        batch: list[Row] = []
        characters = 0
        for row in rows:
            batch.append(row)
            characters += row.characters
            if len(batch) == BATCH_ROWS or characters > _BATCH_CHARACTERS:
                yield self._convert(batch)
                batch, characters = [], 0
        if batch:
            yield self._convert(batch)

    def _convert(self, rows: list[Row]) -> pa.RecordBatch:
        for name in dict.fromkeys(name for row in rows for name in row.cells):
            self._columns.setdefault(name, _Column())
        if len(self._columns) > MAX_FIELDS:
            check_schema(pa.schema(dict.fromkeys(self._columns, pa.null())), self._source)
        arrays = {}
        for name, column in self._columns.items():
            try:
                name.encode()  # a key, too, may hold half of a character
                arrays[name] = column.convert([_cell(row, name) for row in rows])
            except _UNFIT as error:
                raise self._misfit(name, rows, error) from error
        return pa.record_batch(arrays)

    def _misfit(self, name: str, rows: list[Row], error: Exception) -> UsageError:
        for row in rows:
            try:
                if name in row.cells:
                    name.encode()
                self._columns[name].convert([_cell(row, name)])
            except _UNFIT as its_error:
                error = its_error
                break
        place = f"{self._source}, line {row.line}"
        if isinstance(error, UnicodeError):
            name = name.encode(errors="replace").decode()
            return UsageError(f'{place}: "{name}" holds half of a character, as in a cut emoji. Remove it.')
        return UsageError(
            f'{place}: the values of column "{name}" do not share one type ({error}). Give every row the same kind.'
        )


class _Column:
    def __init__(self) -> None:
        self._kinds: set[type] = set()
        self._type = pa.null()
        self._mend: Callable[[Any], Any] | None = None

    def convert(self, cells: list[Any]) -> pa.Array:
        self._kinds |= set(map(type, cells)) - {type(None)}
        if int in self._kinds and any(isinstance(cell, int) and abs(cell) >= 2**63 for cell in cells):
            self._kinds.add(str)  # so long a number is an id, and only text keeps its digits
        mend = None
        if len(self._kinds) > 1 and dict not in self._kinds:
            mend = _as_list if list in self._kinds else _as_text if str in self._kinds else None
        if mend is not self._mend:
            self._mend, self._type = mend, pa.null()
        if list in self._kinds:
            cells = [_with_tuples_as_text(with_text_content(cell)) for cell in cells]
        if mend:
            cells = [None if _is_gap(cell) else mend(cell) for cell in cells]
        array = pa.array(cells)
        if array.type != self._type:
            schemas = [pa.schema({"cell": kind}) for kind in (self._type, array.type)]
            self._type = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        return array if array.type == self._type else pa.array(cells, self._type)


def _cell(row: Row, name: str) -> Any:
    """A document that is a record stays JSON. Arrow would give it the keys of all other rows, as if it had them."""
    cell = row.cells.get(name)
    return json.dumps(cell, ensure_ascii=False) if isinstance(cell, dict) and name.casefold() == "document" else cell


def _is_gap(cell: Any) -> bool:
    return cell is None or (isinstance(cell, float) and math.isnan(cell))  # as pandas writes a missing text


def _as_list(cell: Any) -> list[Any]:
    """One reference in some rows, and several in others."""
    return cell if isinstance(cell, list) else [cell]


def _with_tuples_as_text(cell: Any) -> Any:
    """A list has one type, and `[[13, 25, "wrong"]]` is how labelling tools write spans."""
    if isinstance(cell, list) and any(isinstance(item, list) and str in map(type, item) for item in cell):
        return [
            [str(each) if type(each) is int else each for each in item] if isinstance(item, list) else item
            for item in cell
        ]
    return cell


def _as_text(cell: Any) -> str:
    return cell if isinstance(cell, str) else json.dumps(cell)
