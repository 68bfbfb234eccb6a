"""Column names as people write them, and a grid of cells as the rows under its header."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, count, repeat
from typing import NamedTuple

from trl_ext.data.arrow import Row
from trl_ext.errors import UsageError, warn_once

SEARCHED_LINES = 30
_BETWEEN_WORDS = re.compile(r"[\s_\-\u200b\ufeff]+")


class Line(NamedTuple):
    number: int
    cells: list[str]


class HeaderFit(NamedTuple):
    """Of two lines, the one with the greater fit is the header."""

    expected_names: int
    is_no_title: bool
    earliness: int
    width: int


def fold(name: str) -> str:
    """The same for `item_id`, `Item ID` and `itemId`."""
    return _BETWEEN_WORDS.sub("", name.casefold())


def respellings(found: Collection[str], expected: Collection[str], source: object) -> dict[str, str]:
    """From a column's own name to the expected one that differs from it only in case and spacing."""
    renames: dict[str, str] = {}
    for name in expected:
        matches = [own for own in found if name not in found and own not in expected and fold(own) == fold(name)]
        if len(matches) > 1:
            raise UsageError(f'{source}: both "{matches[0]}" and "{matches[1]}" could be "{name}". Rename one of them.')
        renames |= dict.fromkeys(matches, name)
    return renames


def header_fit(lines: Sequence[Line], expected: Collection[str]) -> HeaderFit:
    """That of the best line: where most expected names stand, else the first one that is no title."""
    wanted = set(map(fold, expected))
    fits = []
    for line in lines:
        if names := [cell for cell in line.cells if cell.strip()]:
            is_title = len(names) == 1 and (len(line.cells) > 1 or bool(re.search(r"\S\s+\S|^sep=", names[0])))
            matches = len(wanted.intersection(fold(name) for name in names if len(name) < 200))
            fits.append(HeaderFit(matches, not is_title, -line.number, len(line.cells)))
    return max(fits, default=HeaderFit(-1, False, 0, 0))


def rows_under_header(
    lines: Iterable[Line], header_number: int, place: str, too_wide: str, as_written: bool
) -> Iterator[Row]:
    """`place` and a number name a line. `too_wide` is the way out of a row with more cells than the header.

    With `as_written`, names keep their spaces, and unnamed columns stay, under "", " ", "  " and so on.
    """
    header: list[str] = []
    for number, cells in lines:
        if not any(map(str.strip, cells)):
            continue
        if number < header_number:
            warn_once(f"{place} {number}, stands above the header, and is passed over.")
        elif not header:
            header, blanks = _names(cells, f"{place} {number}"), (" " * length for length in count())
            written = [cell if cell.strip() else next(blanks) for cell in cells]
        elif len(cells) > len(written) and any(map(str.strip, cells[len(header) :])):
            raise UsageError(f"{place} {number}, has {len(cells)} cells under a header of {len(written)}. {too_wide}")
        elif len(header) > 1 and all(map(_is_named, cells, header)) and len(cells) >= len(header):
            warn_once(f"{place} {number}, repeats the header, and is passed over.")
        else:
            named = dict(zip(written if as_written else header, chain(cells, repeat("")), strict=False))
            if not as_written:
                named.pop("", None)  # such as the index that pandas writes
            yield Row(number, named, sum(map(len, cells)))


def _is_named(cell: str, name: str) -> bool:
    return cell.strip().lstrip("\ufeff") == name


def _names(cells: list[str], place: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    while not names[-1]:
        names.pop()
    if twice := [name for name, uses in Counter(names).items() if name and uses > 1]:
        raise UsageError(f'{place}, has two columns named "{twice[0]}". Rename one of them.')
    return names
