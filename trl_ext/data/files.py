"""One reader for every data file. Text stays text, and no row is dropped in silence."""

import hashlib
import json
import zlib
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from datasets import Dataset, Features, load_from_disk

from trl_ext.data.arrow import BATCH_ROWS, Columns, Row, to_dataset
from trl_ext.data.csv_rows import csv_rows
from trl_ext.data.headers import respellings
from trl_ext.data.json_rows import json_rows
from trl_ext.data.limits import check_row_sizes, check_schema
from trl_ext.errors import UsageError

ROW_COLUMN = "__row__"
FILE_FORMS = "CSV, TSV, JSON or JSONL (each also gzipped), Parquet, xlsx, or a folder saved by datasets"
_KINDS = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), "csv"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".xlsx", ".xlsm"), "xlsx"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}


def read_table(
    path: str | Path,
    expected_columns: Collection[str] = (),
    *,
    number_columns: Collection[str] = (),
    ending: str | None = None,
) -> Dataset:
    """Read any of `FILE_FORMS`. The cells of a CSV or a workbook are strings, and a large file is memory-mapped.

    A column that matches one of `expected_columns` but for case and spacing takes that name, and those names also find
    a header that stands below a title. In `number_columns`, `1.234,5` becomes `1234.5`. `ending`, such as
    ".csv", stands in for the file's own.
    """
    path = existing(path)
    try:
        if path.is_dir():
            dataset = _read_folder(path)
        else:
            dataset = _read_file(path, ending or ending_of(path), expected_columns, number_columns)
    except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
        raise UsageError(f"{path} cannot be read: {error}. Check that the file is whole, or save it again.") from error
    return checked_table(dataset, expected_columns, path)


def rows_as_written(path: Path, expected_columns: Collection[str], ending: str) -> Iterator[dict[str, Any]]:
    """The rows that `read_table` has read, with the file's own names, keys and types, and its unnamed columns."""
    if path.is_dir() or _KINDS[ending] == "parquet":
        return iter(read_table(path))
    return (row.cells for row in _rows(path, _KINDS[ending], expected_columns, (), as_written=True))


def existing(path: str | Path) -> Path:
    path = Path(path).expanduser()
    if not path.exists():
        raise UsageError(f"{path} does not exist (looked from {Path.cwd()}). Check the path.")
    if not (path.is_file() or path.is_dir()):
        raise UsageError(f"{path} is a pipe or a device, and is read more than once. Save it as a file first.")
    return path


def ending_of(path: str | Path) -> str:
    """`.csv` for `Rows.CSV.gz`."""
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


def checked_table(dataset: Dataset, expected_columns: Collection[str], source: object) -> Dataset:
    """A table from any source, held to the limits and with the expected spelling of its columns."""
    if len(dataset) == 0:
        raise UsageError(f"{source} has no rows. Pass a file with data in it.")
    check_schema(dataset.data.schema, source)
    check_row_sizes(dataset.data.table, source)
    renames = respellings(dataset.column_names, expected_columns, source)
    return (dataset.rename_columns(renames) if renames else dataset).with_format(None)


def require_column(dataset: Dataset, column: str, source: object, way_out: str = "", option: str | None = None) -> None:
    """Refuse a table that lacks `column`. `way_out` is a sentence; by default, to pass the `option` that names it."""
    if column not in dataset.column_names:
        names = ", ".join(f"{name:.60}" for name in dataset.column_names if name != ROW_COLUMN)
        way_out = way_out or f"Pass --{option}."
        raise UsageError(f'{source} has no column "{column}" (it has: {names}). {way_out}', option=option)


def fingerprint(dataset: object) -> str | None:
    """Tells one table from another by every cell, however it is stored. None for a stream."""
    if not isinstance(dataset, Dataset):
        return None
    sample = dataset[:: max(len(dataset) // 1000, 1)]["prompt"]
    of_prompts, of_cells = hashlib.sha256(json.dumps([len(dataset), sample], sort_keys=True).encode()), hashlib.sha256()
    for batch in dataset.with_format("arrow").iter(BATCH_ROWS):
        for name in sorted(set(batch.column_names) - {ROW_COLUMN}):
            for part in _as_bytes(name, batch[name].combine_chunks()):
                of_cells.update(part)
    return f"{of_prompts.hexdigest()[:16]}-{of_cells.hexdigest()[:16]}"


def are_same_rows(stored: str | None, present: str | None) -> bool:
    """Compare fingerprints. An older checkpoint has the first half alone, which covers a sample of the prompts."""
    return stored == present or (present is not None and stored == present.partition("-")[0])


def _as_bytes(name: str, cells: pa.Array) -> Iterator[bytes | pa.Buffer]:
    """Values count as text, and a missing one as empty, since that is all that a CSV can say."""
    yield json.dumps(name).encode()
    if isinstance(cells, pa.ExtensionArray):
        cells = cells.storage
    if isinstance(cells, pa.StructArray):
        for key in sorted(field.name for field in cells.type):
            yield from _as_bytes(key, pc.struct_field(cells, [key]))
    elif pa.types.is_nested(cells.type):
        yield from _as_bytes("lengths", pc.list_value_length(cells))
        yield from _as_bytes("items", cells.flatten())
    else:
        texts = cells if "binary" in str(cells.type) else cells.cast(pa.large_string())
        texts = texts.cast(pa.large_binary()).fill_null(b"")
        yield pc.binary_length(texts).to_numpy().tobytes()
        whole = pa.LargeListArray.from_arrays([0, len(texts)], texts)
        yield pc.binary_join(whole, pa.scalar(b"", pa.large_binary()))[0].as_buffer()


def with_row_numbers(dataset: Dataset) -> Dataset:
    """Rows that remember their place, so that a message can name one after shuffling and dropping."""
    return dataset if ROW_COLUMN in dataset.column_names else dataset.add_column(ROW_COLUMN, np.arange(len(dataset)))


def _read_folder(path: Path) -> Dataset:
    if (path / "dataset_dict.json").exists():
        raise UsageError(f"{path} holds several splits. Pass the folder of one (--dataset_name takes them all).")
    if not (path / "state.json").exists():
        raise UsageError(
            f"{path} is a folder that datasets did not save. Pass a file in it (--dataset_name takes a folder)."
        )
    try:
        return load_from_disk(str(path))
    except (KeyError, ValueError) as error:
        raise UsageError(f"{path} is damaged ({type(error).__name__}: {error}). Save it again.") from error


def _read_file(path: Path, ending: str, expected: Collection[str], numbers: Collection[str]) -> Dataset:
    if ending not in _KINDS:
        raise UsageError(f'{path} has the unknown ending "{ending}". Save it as {FILE_FORMS}.')
    kind, columns = _KINDS[ending], Columns(path)
    if kind == "parquet":
        return to_dataset(path, partial(_parquet_batches, path), kind)
    settings = (kind, sorted(expected), sorted(numbers))
    return to_dataset(path, lambda: columns.batches(_rows(path, kind, expected, numbers, as_written=False)), settings)


def _rows(
    path: Path, kind: str, expected: Collection[str], numbers: Collection[str], as_written: bool
) -> Iterator[Row]:
    if kind == "xlsx":
        from trl_ext.data.xlsx_rows import xlsx_rows  # openpyxl takes a while to import

        return xlsx_rows(path, expected, numbers, as_written)
    return csv_rows(path, expected, numbers, as_written) if kind == "csv" else json_rows(path)


def _parquet_batches(path: Path) -> Iterator[pa.RecordBatch]:
    with pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
        check_schema(file.schema_arrow, path)
        _check_columns(file.schema_arrow, path)
        yield from file.iter_batches(BATCH_ROWS, use_threads=False)


def _check_columns(schema: pa.Schema, path: Path) -> None:
    """Parquet allows more than datasets does."""
    for column in schema:
        if len(schema.get_all_field_indices(column.name)) > 1:
            raise UsageError(f'{path} has two columns named "{column.name}". Rename one of them.')
        try:
            Features.from_arrow_schema(pa.schema([column]))
        except (ValueError, NotImplementedError) as error:
            raise UsageError(
                f'{path}: column "{column.name}" has the type {column.type}, which datasets cannot hold. '
                "Save the file without it, or with it as JSON text."
            ) from error
