"""A text file as a stream of lines, whatever its compression, encoding and line ends."""

import gzip
import io
import math
import re
from collections.abc import Iterator
from pathlib import Path

from charset_normalizer import from_bytes

from trl_ext.data.limits import MAX_ROW_BYTES, row_too_large
from trl_ext.errors import UsageError, warn_once

_PIECE = 2**20
_SEARCHED = 2**24
_SAMPLE, _SAMPLE_STEP = 2**14, 2**12
_ENCODINGS = {
    "utf_8": "UTF-8",
    "cp1252": "Windows-1252",
    "utf_32": "UTF-32",
    **dict.fromkeys(("utf_16", "utf_16_le", "utf_16_be"), "UTF-16"),
}
_MOST_CHAOS = 0.4  # as Windows-1252, a lone "€1,000" scores 0.3, and a lone Russian word 0.5
_STRAY_BYTE = re.compile("[\udc80-\udcff]")  # how "surrogateescape" keeps a byte that it cannot decode
_TELLING_BYTE = re.compile(rb"[^\x01-\x7f]")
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
    with path.open("rb") as file:
        unpacked = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        stream = io.BufferedReader(unpacked, _SEARCHED)
        text, number = io.TextIOWrapper(stream, _encoding(stream.peek(), path), "surrogateescape"), 1
        try:
            while piece := text.readline(_PIECE):
                if "\0" in piece:
                    raise UsageError(f"{path}, line {number}, holds binary data. Save the file as UTF-8 text.")
                if not piece.isascii() and _STRAY_BYTE.search(piece):
                    raise _not_text(path, number)
                yield piece
                number += piece.endswith("\n")
        except UnicodeError as error:
            raise _not_text(path, number) from error


def _encoding(head: bytes, path: Path) -> str:
    """Plain ASCII says nothing of the encoding, so the sample is taken where it ends."""
    if not (telling := _TELLING_BYTE.search(head)):
        return "utf-8"
    start = telling.start() // _SAMPLE_STEP * _SAMPLE_STEP
    sample = head[start : start + _SAMPLE]
    if len(sample) == _SAMPLE:  # the file goes on: end where no encoding is inside a character
        sample = sample[: next((end for end in range(_SAMPLE, 0, -4) if sample[end - 2 : end].isascii()), 0)]
    # Under a threshold, or by `best()`, short valid UTF-8 such as "ε=0.1:" would lose to Windows-1252.
    matches = from_bytes(sample, cp_isolation=list(_ENCODINGS), threshold=math.inf, preemptive_behaviour=False)
    for match in sorted(matches, key=lambda m: ("\0" in str(m), m.encoding != "utf_8", m.encoding != "cp1252")):
        if match.encoding == "utf_8":
            return "utf-8-sig"
        if match.bom or match.chaos < _MOST_CHAOS:
            warn_once(f"{path} is not UTF-8; reading it as {_ENCODINGS[match.encoding]}.")
            return match.encoding
    raise UsageError(f"{path} is not text in UTF-8, UTF-16, UTF-32 or Windows-1252. Save it as UTF-8 text.")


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
