"""A text file as a stream of lines, whatever its compression, encoding and line ends."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path

from trl_ext.data.limits import MAX_ROW_BYTES, row_too_large
from trl_ext.errors import UsageError, warn_once

_PIECE = 2**20
_MARKS = {
    **dict.fromkeys((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    **dict.fromkeys((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
}
# Python's "surrogateescape" keeps each byte that is not UTF-8 as one of these code points.
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_UTF8_CHARACTER = re.compile("[^\0-\x7f\udc80-\udcff]")
# In Windows-1252, a letter before closing punctuation is valid UTF-8 by chance: „groß“, «été\xa0».
_CLOSING = "…‘’“”–—™®\xa0«»".encode("cp1252")
_BY_CHANCE = re.compile(b"[\xc7-\xcd\xd2-\xd6\xda-\xdf][%b]|[\xe0-\xef][%b]{2}" % (_CLOSING, _CLOSING))
_NO_WESTERN_WORD = re.compile("[\udca1-\udcff]{5}")  # Cyrillic, Greek or CJK in an encoding of its own
_FENCE = re.compile(r"```\w*\s*")


def read_pieces(path: Path) -> Iterator[str]:
    """The text in order, a line at a time; a very long line comes in several pieces. Lines end in a line feed."""
    return _without_fence(_decoded(path))


def read_lines(path: Path) -> Iterator[str]:
    line, number = "", 1
    for piece in read_pieces(path):
        line += piece
        if len(line) > MAX_ROW_BYTES:
            raise row_too_large(f"{path}, line {number}")
        if line.endswith("\n"):
            yield line
            line, number = "", number + 1
    if line:
        yield line


def _decoded(path: Path) -> Iterator[str]:
    number, seen_utf8, first_stray = 1, False, 0
    try:
        for piece, is_wide in _pieces(path):
            if "\0" in piece:
                raise UsageError(f"{path}, line {number}, holds binary data. Save the file as UTF-8 text.")
            if not (is_wide or piece.isascii()):
                has_strays = bool(_STRAY_BYTE.search(piece))
                seen_utf8 = seen_utf8 or _shows_utf8(piece) or not (has_strays or first_stray or _strays_follow(path))
                # A file that is partly UTF-8 is damaged, not Windows text: guessing would garble the valid part.
                if seen_utf8 and (has_strays or first_stray):
                    raise _not_text(path, first_stray or number)
                if not seen_utf8:
                    piece = _as_windows_text(piece, path, number, is_first=not first_stray)
                    first_stray = first_stray or number
            yield piece
            number += piece.endswith("\n")
    except UnicodeError as error:
        raise _not_text(path, number) from error


def _pieces(path: Path) -> Iterator[tuple[str, bool]]:
    """Each with whether it is UTF-16 or UTF-32. Else it is UTF-8, with any stray bytes kept."""
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        encoding = _wide_encoding(stream.peek(4)[:4])
        text = io.TextIOWrapper(stream, encoding or "utf-8-sig", errors="strict" if encoding else "surrogateescape")
        while piece := text.readline(_PIECE):
            yield piece, bool(encoding)


def _shows_utf8(piece: str) -> bool:
    characters = _UTF8_CHARACTER.finditer(piece)
    return any(not _BY_CHANCE.fullmatch(character[0].encode()) for character in characters)


def _strays_follow(path: Path) -> bool:
    """Where the text so far fits both encodings, the first piece that fits only one decides."""
    for piece, _ in _pieces(path):
        if _shows_utf8(piece):
            return False
        if _STRAY_BYTE.search(piece):
            return True
    return False


def _wide_encoding(start: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    zeros = "".join("x" if byte else "0" for byte in start)  # without a mark, the first letters give UTF-16 away
    return {"x0x0": "utf-16-le", "0x0x": "utf-16-be"}.get(zeros)


def _as_windows_text(piece: str, path: Path, number: int, is_first: bool) -> str:
    if _NO_WESTERN_WORD.search(piece):
        raise _not_text(path, number)
    text = piece.encode("utf-8", "surrogateescape").decode("cp1252")
    if is_first:
        warn_once(f"{path} is not UTF-8 (see line {number}); reading it as Windows-1252.")
    return text


def _not_text(path: Path, number: int) -> UsageError:
    return UsageError(f"{path}, line {number}, is not valid text in the file's encoding. Save the file as UTF-8.")


def _without_fence(pieces: Iterator[str]) -> Iterator[str]:
    """Text pasted from a chat stands between two lines of backticks. Line numbers are kept."""
    first = next(pieces, "")
    if not _FENCE.fullmatch(first):
        yield first
        yield from pieces
        return
    yield "\n"
    maybe_the_end: list[str] = []
    for piece in pieces:
        if piece.strip():
            yield from maybe_the_end
            maybe_the_end.clear()
        if maybe_the_end or piece.strip() == "```":
            maybe_the_end.append(piece)
        else:
            yield piece
