"""Writing rows for a user: to a new file that is whole or absent, and never as spreadsheet formulas."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from trl_ext.errors import UsageError

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
# With either decimal mark, or a lone dash for "none".
_NUMBER = re.compile(r"-| *[+-]?[$€£]?[.,]?\d([\d.,]|[ '\xa0\u202f]\d{3})*([eE][+-]?\d+)?( ?[%$€£])? *")
# Any separator counts: a spreadsheet that splits at semicolons would else find a new cell in `a;=1+1`.
_NEEDS_QUOTES = re.compile(r'[,;|\t\r\n"]')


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


def write_csv(rows: Iterable[Mapping[str, Any]], names: Sequence[str], file: TextIO, delimiter: str = ",") -> None:
    """Lists and objects become JSON. A name of spaces stands for an unnamed column."""

    def write(cells: Iterable[Any]) -> None:
        file.write(delimiter.join(_cell(cell, delimiter) for cell in cells) + "\r\n")

    write(name if name.strip() else "" for name in names)
    for row in rows:
        write(map(row.get, names))


def _cell(value: Any, delimiter: str) -> str:
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False, default=str)
    text = "" if value is None else str(value)
    if isinstance(value, float) or _NUMBER.fullmatch(text):
        return f'"{text}"' if delimiter in text else text
    if _FORMULA.match(text):
        text = f"'{text}"  # a spreadsheet then shows what it would else compute
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
