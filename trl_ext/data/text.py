"""A text file as a stream of lines, whatever its compression, encoding and line ends."""

import codecs
import gzip
import io
import math
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from charset_normalizer import from_bytes

from trl_ext.data.limits import MAX_ROW_BYTES, row_too_large
from trl_ext.errors import UsageError, warn_once

_PIECE = 2**20
_BLOCK = 2**12
_SAMPLE = 2**14
_ENCODINGS = {
    "utf_8": "UTF-8",
    "cp1252": "Windows-1252",
    "utf_32": "UTF-32",
    **dict.fromkeys(("utf_16", "utf_16_le", "utf_16_be"), "UTF-16"),
}
_MOST_CHAOS = 0.4  # as Windows-1252, a lone "€1,000" scores 0.3, and a lone Russian word 0.5
_STRAY_BYTE = re.compile("[\udc80-\udcff]")  # how "surrogateescape" keeps a byte that it cannot decode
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
    number = 1
    try:
        for piece in _pieces(path):
            if "\0" in piece:
                raise UsageError(f"{path}, line {number}, holds binary data. Save the file as UTF-8 text.")
            if not piece.isascii() and _STRAY_BYTE.search(piece):
                raise _not_text(path, number)
            yield piece
            number += piece.endswith("\n")
    except UnicodeError as error:
        raise _not_text(path, number) from error


def _pieces(path: Path) -> Iterator[str]:
    line_ends, piece = io.IncrementalNewlineDecoder(None, translate=True), ""
    for block in chain(_blocks(path), [""]):
        for part in io.StringIO(line_ends.decode(block, final=not block)):
            piece += part
            if piece.endswith("\n") or len(piece) >= _PIECE:
                yield piece
                piece = ""
    if piece:
        yield piece


def _blocks(path: Path) -> Iterator[str]:
    """Plain ASCII says nothing of the encoding, so the sample is taken where it ends, however late that is."""
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        blocks = iter(lambda: stream.read(_BLOCK), b"")
        for block in blocks:
            if block.isascii() and b"\0" not in block:
                yield block.decode("ascii")
                continue
            sample = block + stream.read(_SAMPLE - len(block))
            yield from codecs.iterdecode(chain([sample], blocks), _encoding(sample, path), "surrogateescape")


def _encoding(sample: bytes, path: Path) -> str:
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
