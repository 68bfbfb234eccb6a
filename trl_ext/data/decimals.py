"""Numbers as spreadsheets write them in different countries: `1,5`, `1.234,5`, `1 234.5`."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache

from trl_ext.data.arrow import Row
from trl_ext.data.headers import fold
from trl_ext.errors import UsageError

# For each decimal mark, the numbers that can be read with it. The other mark, or a space, may group thousands.
_NUMBERS = {
    mark: re.compile(rf"[+\-−]?([1-9]\d{{0,2}}([{other}\s'’]\d{{3}})+|\d*)([{mark}]\d+)?([eE][+-]?\d+)?")
    for mark, other in (".,", ",.")
}


class StoredNumber(str):
    """A number that the file holds as one, and that needs no reading."""


def with_plain_numbers(
    rows: Callable[[], Iterable[Row]], columns: Collection[str], trusts_point: bool, place: str
) -> Iterator[Row]:
    """`rows()`, with each number in `columns` written like `1234.5`. Other cells stay as they are.

    `1,234` can be read in two ways. The file's other numbers decide; where none does, it is refused. So is `1.234`,
    unless `trusts_point`. `place` and a number name a row.
    """
    wanted = set(map(fold, columns))
    is_wanted = cache(lambda name: fold(name) in wanted)

    def numbers(row: Row) -> Iterator[tuple[str, dict[str, str]]]:
        for name, cell in row.cells.items():
            is_typed = is_wanted(name) and not (cell.isdecimal() or isinstance(cell, StoredNumber))
            if is_typed and (readings := _readings(cell.strip())):
                yield name, readings

    @cache
    def marks_in_use() -> set[str]:
        return {mark for row in rows() for _, readings in numbers(row) if len(readings) == 1 for mark in readings}

    for row in rows():
        for name, readings in numbers(row):
            if len(set(readings.values())) > 1:
                marks = marks_in_use() or ({"."} & set(row.cells[name]) if trusts_point else set())
                if len(marks) != 1:
                    raise UsageError(
                        f'{place} {row.line}: "{name}" holds {row.cells[name].strip()}, which could be '
                        f"{' or '.join(readings.values())}. Save the numbers with one decimal mark, and no mark "
                        "between thousands."
                    )
                readings = {mark: readings[mark] for mark in marks}
            row.cells[name] = next(iter(readings.values()))
        yield row


def _readings(cell: str) -> dict[str, str]:
    """The number that `cell` is under each decimal mark that fits it."""
    return {
        mark: re.sub(rf"[^\deE+\-{mark}]", "", cell.replace("−", "-")).replace(mark, ".")
        for mark, form in _NUMBERS.items()
        if cell and form.fullmatch(cell)
    }
