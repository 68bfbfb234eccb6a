"""The entries of each domain, and finding those that meet constraints."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from trl_ext.dialogue import values
from trl_ext.dialogue.files import read_tables
from trl_ext.dialogue.ontology import MULTIWOZ, TIMES, Domain, Ontology
from trl_ext.dialogue.own_domains import Rows, Usage, find_domains
from trl_ext.dialogue.values import DONTCARE, NONE, UNKNOWN, fold, fold_value, minutes, normalize
from trl_ext.errors import UsageError, warn_once

_DAY = 24 * 60
_FAILED_FORMULA = re.compile(r"#(N/A|NAME\?|DIV/0!|(REF|VALUE|NUM|NULL|SPILL|CALC)!)")


@dataclass(frozen=True, eq=False)
class Entry:
    reference: str
    """A booking's reference: the entry's place in its file, in eight digits, as other MultiWOZ evaluators expect."""
    facts: Mapping[str, str]

    def time(self, slot: str) -> int:
        """Minutes from the start of the day of departure, so that a night train does not arrive early."""
        leave, asked = minutes(self.facts["Leave"]) or 0, minutes(self.facts[slot]) or 0
        return asked + _DAY * (asked < leave)


class Database:
    def __init__(self, tables: Mapping[str, Rows], domains: Mapping[str, Domain]) -> None:
        """Only what is in both `tables` and `domains` can be talked about."""
        rows = {fold(name): table for name, table in tables.items()}
        self.ontology = Ontology({name: spec for name, spec in domains.items() if fold(name) in rows})
        self.entries = {name: _entries(name, spec, rows[fold(name)]) for name, spec in self.ontology.domains.items()}
        for name in self.ontology.own:
            _warn_of_reserved_cells(name, rows[fold(name)])
        self._places: dict[tuple[str, str], dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
        for name, spec in self.ontology.domains.items():
            for (place, entry), slot in itertools.product(enumerate(self.entries[name]), spec.searchable):
                self._places[name, slot][fold_value(entry.facts.get(slot, UNKNOWN))].add(place)
        self._search = functools.lru_cache(maxsize=2**14)(self._find)
        self._is_readable = functools.lru_cache(maxsize=2**14)(self._can_read)

    @classmethod
    def load(cls, data_dir: str | Path | None = None, usages: Mapping[str, Usage] | None = None) -> Self:
        """With the ontology of the files themselves, and of the dialogues that `usages` sum up."""
        usages = usages or {}
        tables = read_tables(data_dir, {name: [*each.constraints, *each.requests] for name, each in usages.items()})
        return cls(tables, find_domains(tables, usages))

    @classmethod
    def load_for_policy(cls, data_dir: str | Path | None, own: Mapping[str, Domain]) -> Self:
        """With the ontology that a policy was trained on: MultiWOZ's, and its `own` domains."""
        tables = read_tables(data_dir, {fold(name): list(spec.facts.values()) for name, spec in own.items()})
        database = cls(tables, {**MULTIWOZ, **own})
        if missing := [name for name in own if data_dir is None or name not in database.entries]:
            raise UsageError(
                f"The policy was trained on your own {missing[0].lower()}_db, which "
                f"{data_dir or 'the built-in town'} lacks. Pass its folder as data_dir.",
                option="data_dir",
            )
        columns = {fold(name): {fold(column) for row in rows for column in row} for name, rows in tables.items()}
        for name, spec in own.items():
            if gone := [column for column in spec.facts.values() if fold(column) not in columns[fold(name)]]:
                raise UsageError(f'The policy was trained on the column "{gone[0]}" of {name.lower()}_db. Put it back.')
        return database

    def query(self, domain: str, constraints: Mapping[str, str]) -> tuple[Entry, ...]:
        """The matching entries, best first. Slots that do not narrow a search, and "dontcare", are passed over."""
        return self._search(domain, self._wanted(domain, constraints))

    def unreadable(self, domain: str, constraints: Mapping[str, str]) -> list[str]:
        """The slots whose value is no time, a range, or no number where one is needed. They match nothing."""
        return [slot for slot, value in self._wanted(domain, constraints) if not self._is_readable(domain, slot, value)]

    def booked(self, domain: str, reference: str) -> Entry | None:
        entries = self.entries[domain]
        return entries[int(reference)] if reference.isdecimal() and int(reference) < len(entries) else None

    def _wanted(self, domain: str, constraints: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
        slots = self.ontology.domains[domain].searchable
        given = ((slot, normalize(constraints[slot])) for slot in slots if slot in constraints)
        return tuple(pair for pair in given if pair[1] not in (NONE, DONTCARE))

    def _can_read(self, domain: str, slot: str, value: str) -> bool:
        spec = self.ontology.domains[domain]
        if slot in (spec.times if spec.key else TIMES):
            return values.time_limit(slot, value) is not None
        if spec.key in (None, slot) or self._holding(domain, slot, value):
            return True
        forms = {values.number_form(spelling) for spelling in self._places[domain, slot] if spelling}
        if len(forms) == 1 and "0" in (form := forms.pop()):  # a column of numbers, in one unit
            is_rating = slot == "Stars" and domain not in self.ontology.own
            return values.number_form(values.star_count(value) if is_rating else fold_value(value)) == form
        return not values.is_range(value)

    def _find(self, domain: str, constraints: tuple[tuple[str, str], ...]) -> tuple[Entry, ...]:
        entries, limits = self.entries[domain], self.ontology.domains[domain].times
        if not all(self._is_readable(domain, *pair) for pair in constraints):
            return ()
        if not self.ontology.domains[domain].key:
            return tuple(entries)
        sets = [self._holding(domain, slot, value) for slot, value in constraints if slot not in limits]
        found = [entries[place] for place in sorted(set.intersection(*sets))] if sets else entries
        times = {slot: minutes(value) for slot, value in constraints if slot in limits}
        if (earliest := times.get("Leave")) is not None:
            found = sorted((e for e in found if e.time("Leave") >= earliest), key=lambda e: e.time("Leave"))
        if (latest := times.get("Arrive")) is not None:
            found = sorted((e for e in found if e.time("Arrive") <= latest), key=lambda e: -e.time("Arrive"))
        return tuple(found)

    def _holding(self, domain: str, slot: str, value: str) -> set[int]:
        places = self._places[domain, slot]
        # In a user's own table a near miss may be another thing, as Graphics III is beside Graphics II.
        spelling = fold_value(value) if domain in self.ontology.own else values.closest(slot, value, places)
        return places.get(spelling or "", set())


def _entries(domain: str, spec: Domain, rows: Rows) -> list[Entry]:
    entries = []
    for place, row in enumerate(rows):
        where = f"{domain.lower()}_db: entry {place} (counting from 0)"
        cells = {fold(column): value for column, value in row.items()}
        facts = {slot: _cell(cells.get(fold(column))) for slot, column in spec.facts.items()}
        for slot, text in facts.items():
            if _FAILED_FORMULA.fullmatch(text):
                raise UsageError(f'{where} has the error {text} in "{spec.facts[slot]}". Mend it, or empty the cell.')
        unreadable = [slot for slot in spec.times if minutes(facts[slot]) is None]
        if flawed := unreadable or [slot for slot in facts if slot == spec.key and facts[slot] == UNKNOWN]:
            raise UsageError(f'{where} has no valid "{spec.facts[flawed[0]]}". Add it.')
        entries.append(Entry(f"{place:08d}", facts))
    return entries


def _warn_of_reserved_cells(domain: str, rows: Rows) -> None:
    for column in dict.fromkeys(column for row in rows for column, value in row.items() if value in ("none", "None")):
        warn_once(f'In "{column}" of {domain.lower()}_db, "None" reads as unknown. If it is a value, write "no".')


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    text = str(value).strip()
    return UNKNOWN if normalize(text) == NONE or text in ("nan", "NaN") else text  # as pandas writes a missing value
