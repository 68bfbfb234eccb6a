"""The objects of a JSON list, or of a file of objects one after another, without holding the whole file."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trl_ext.data.arrow import Row
from trl_ext.data.limits import MAX_DEPTH, MAX_ROW_BYTES, row_too_large, too_deep
from trl_ext.data.text import read_pieces
from trl_ext.errors import UsageError

_READ_AHEAD = 2**16
_LONGEST_TOKEN = len(r"\ud83d\ude00")
_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # files that were joined keep their byte-order marks


def json_rows(path: Path) -> Iterator[Row]:
    text = _Cursor(path)
    while text.peek():
        if not text.take("["):
            yield text.row()
            text.take(",")
            continue
        while not text.take("]"):
            if not text.peek():
                raise UsageError(f"{text.place}, ends before its list does. Check that the file is whole.")
            yield text.row()
            text.take(",")


def distinct_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """As `object_pairs_hook`. By itself, `json` keeps the last of two equal keys, and says nothing."""
    cells = dict(pairs)
    if len(cells) < len(pairs):
        ((twice, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f'it has the key "{twice}" twice')
    return cells


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return False
    return True


class _Cursor:
    """A place in the file, with only the text around it in memory."""

    def __init__(self, path: Path) -> None:
        self._path, self._pieces = path, read_pieces(path)
        self._text, self._at, self._line = "", 0, 1
        # Not strict: a tab or a line break that was typed into a string is plainly part of it.
        self._decoder = json.JSONDecoder(object_pairs_hook=distinct_keys, strict=False)

    @property
    def place(self) -> str:
        return f"{self._path}, line {self._line}"

    def peek(self) -> str:
        """The next character that is no space, or nothing at the end of the file."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._read_more():
                return ""
        self._move(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        if is_next := self.peek() == character:
            self._at += 1
        return is_next

    def row(self) -> Row:
        value, end = self._decode()
        if not isinstance(value, dict):
            raise UsageError(f'{self.place}, holds {value!r:.40}. Each row must be an object: {{"name": …}}.')
        if end - self._at > MAX_ROW_BYTES:
            raise row_too_large(self.place)
        brackets = self._text.count("[", self._at, end) + self._text.count("{", self._at, end)
        if brackets > MAX_DEPTH and _is_too_deep(value):
            raise too_deep(self.place)
        row = Row(self._line, value, end - self._at)
        self._move(end)
        return row

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                return self._decoder.raw_decode(self._text, self._at)
            except RecursionError as error:
                raise too_deep(self.place) from error
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos >= len(self._text) - _LONGEST_TOKEN
                if may_go_on and len(self._text) - self._at > MAX_ROW_BYTES:
                    raise row_too_large(self.place) from error
                if not (may_go_on and self._read_more()):
                    line = self._line + self._text.count("\n", self._at, error.pos)
                    raise self._invalid(f"{error.msg.removesuffix(' at')}, in line {line}") from error
            except ValueError as error:
                raise self._invalid(error) from error

    def _invalid(self, cause: object) -> UsageError:
        return UsageError(f"{self.place}, is not valid JSON ({cause}). Mend or remove that row.")

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """At least doubles what is unread, so that a long row is parsed only a few times."""
        wanted, more = max(len(self._text) - self._at, _READ_AHEAD), []
        while wanted > 0 and (piece := next(self._pieces, "")):
            more.append(piece)
            wanted -= len(piece)
        if more:
            self._text, self._at = self._text[self._at :] + "".join(more), 0
        return bool(more)
