"""Writing rows for a user: to a new file that is whole or absent, and never as spreadsheet formulas."""

import csv
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from trl_ext.errors import UsageError

_FORMULA_STARTS = tuple("=+-@＝＋－＠")


@contextmanager
def new_file(name: str | Path, encoding: str = "utf-8") -> Iterator[TextIO]:
    """Opened before the work starts, so that a bad path costs nothing. It takes its name once it is whole."""
    path = Path(name).expanduser()
    if path.exists():
        raise UsageError(f"{path} exists. Pass another --output_file, or delete it.")
    draft = path.with_name(f".{path.name}.draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = draft.open("w", encoding=encoding, newline="")
    except OSError as error:
        raise UsageError(f"{path} cannot be written ({error}). Pass another --output_file.") from error
    try:
        with file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_jsonl(rows: Iterable[Mapping[str, Any]], file: TextIO) -> None:
    for row in rows:
        file.write(json.dumps(row, ensure_ascii=False, default=str) + "\n")


def write_csv(rows: Iterable[Mapping[str, Any]], file: TextIO, delimiter: str = ",") -> None:
    """The first row's keys are the header. Lists and objects become JSON."""
    # Every text is quoted: a spreadsheet that splits at semicolons would else find a new cell in `a;=1+1`.
    writer, names = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC), None
    for row in rows:
        if names is None:
            writer.writerow(map(_cell, names := list(row)))
        writer.writerow(_cell(row[name]) for name in names)


def _cell(value: Any) -> Any:
    """An apostrophe makes a spreadsheet show as text what it would else compute."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, str) and (value.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r"))):
        return f"'{value}"
    return value
