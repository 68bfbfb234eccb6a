"""A user's own domains: their slots are the database's columns, and the dialogues' goals say what each is for."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from trl_ext.dialogue.ontology import BOOKING, CHOICE, GENERAL, MULTIWOZ, REFERENCE, TIMES, Domain, short_form
from trl_ext.dialogue.values import NONE, fold
from trl_ext.errors import UsageError

Rows = Sequence[Mapping[str, Any]]

# Columns of MultiWOZ's own files that none of its goals asks about.
_UNSPOKEN = ("id", "introduction", "signature", "takesbookings", "openhours", "type", "n")
_DISTINCT_SHARE = 0.75  # a timetable gives some numbers to several trains
_RESERVED = [fold(name) for name in (REFERENCE, CHOICE, NONE)]


@dataclass
class Usage:
    """How the dialogues speak of one domain, in their own spelling."""

    name: str | None = None
    slots: dict[str, None] = field(default_factory=dict)
    constraints: dict[str, None] = field(default_factory=dict)
    details: dict[str, None] = field(default_factory=dict)
    requests: dict[str, None] = field(default_factory=dict)


def find_domains(tables: Mapping[str, Rows], usages: Mapping[str, Usage]) -> dict[str, Domain]:
    """A domain for each table. `usages` are by folded name."""
    domains, usages = {}, defaultdict(Usage, usages)
    for table, rows in tables.items():
        usage, name = usages[fold(table)], table.capitalize()
        if fold(name) in (fold(BOOKING), GENERAL):
            raise UsageError(f'"{table}" cannot be a domain, since dialogue acts use that name. Rename {table}_db.')
        columns = _columns(rows)
        stock = MULTIWOZ.get(name)
        if stock and (_has(columns, stock.facts[stock.key]) if stock.key else columns == list(stock.facts.values())):
            extended = _extended(stock, table, columns, usage)
            domains[name] = stock if extended == stock else _held_by(extended, columns)
        else:
            key = _key_column(table, rows, columns)
            start = Domain((), {(slot := _slot(key, columns, usage)): key}, key=slot)
            domains[usage.name or name] = _extended(start, table, columns, usage)
    return domains


def _held_by(spec: Domain, columns: Sequence[str]) -> Domain:
    """A table that only resembles MultiWOZ's does without the slots for which it has no column."""
    lacking = {slot for slot, column in spec.facts.items() if not _has(columns, column)}
    facts = {slot: column for slot, column in spec.facts.items() if slot not in lacking}
    return replace(spec, facts=facts, constraints=tuple(slot for slot in spec.constraints if slot not in lacking))


def _columns(rows: Rows) -> list[str]:
    """Those that hold plain values, once each."""
    nested = {fold(column) for row in rows for column, value in row.items() if isinstance(value, list | dict)}
    return list({fold(column): column for row in rows for column in row if fold(column) not in nested}.values())


def _has(names: Iterable[str], name: str) -> bool:
    return fold(name) in map(fold, names)


def _key_column(table: str, rows: Rows, columns: Sequence[str]) -> str:
    names = ("name", "title", f"{fold(table)}name", f"{fold(table)}title")
    named = [column for wanted in names for column in columns if fold(column) == wanted]
    counts = {column: len({str(row.get(column)) for row in rows}) for column in columns}
    distinct = [column for column in columns if counts[column] >= _DISTINCT_SHARE * len(rows)]
    if not (found := named or sorted(distinct, key=lambda column: (fold(column) == "id", -counts[column]))):
        raise UsageError(f'No column of {table}_db tells its entries apart. Add one called "name".')
    return found[0]


def _slot(column: str, columns: Sequence[str], usage: Usage) -> str:
    """A column's slot is spelled as the dialogue acts spell it."""
    is_timetable = {short_form(each) for each in columns} >= {fold(time) for time in TIMES}
    times = [time for time in TIMES if is_timetable and fold(time) == short_form(column)]
    same = [slot for slot in usage.slots if fold(slot) == fold(column)]
    short = [slot for slot in usage.slots if short_form(slot) == short_form(column) and not _has(columns, slot)]
    return [*times, *same, *short, column[:1].upper() + column[1:]][0]


def _extended(start: Domain, table: str, columns: Sequence[str], usage: Usage) -> Domain:
    """`start` with the table's further columns, and with the constraints and booking details of the goals."""
    is_stock = start in MULTIWOZ.values()
    wanted = [*usage.constraints, *usage.requests]
    vacant = {short_form(slot): slot for slot, column in start.facts.items() if not _has(columns, column)}
    further = {
        vacant.get(short_form(column)) or _slot(column, columns, usage): column
        for column in columns
        if not _has(start.facts.values(), column)
        and (not is_stock or fold(column) not in _UNSPOKEN or _has(wanted, column))
    }
    further = {slot: column for slot, column in further.items() if slot not in start.facts or slot in vacant.values()}
    if taken := [slot for slot in further if fold(slot) in _RESERVED]:
        raise UsageError(f'The column "{further[taken[0]]}" of {table}_db has a name that acts use. Rename it.')
    facts = start.facts | further
    constrained = {short_form(name) for name in usage.constraints}
    constraints = [slot for slot, column in further.items() if short_form(column) in constrained]
    named = {short_form(slot): slot for slot in (*usage.slots, *facts, *start.details)}
    booked = [named.get(short_form(name), name[:1].upper() + name[1:]) for name in usage.details]
    details = dict.fromkeys([*(slot for slot in start.details if slot in booked or not booked), *sorted(booked)])
    return replace(
        start,
        constraints=tuple(dict.fromkeys([*start.constraints, *constraints])),
        facts=facts,
        details=tuple(details),
        filters=tuple(slot for slot in further if slot not in (*constraints, *details, *start.facts)),
    )
