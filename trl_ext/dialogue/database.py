"""MultiWOZ's databases: reading `<domain>_db.json`, and finding the entries that meet constraints."""

import functools
import itertools
import re
import zlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Self

from trl_ext.dialogue.json_files import find_json, load_json
from trl_ext.dialogue.ontology import DOMAINS, searchable
from trl_ext.dialogue.values import DONTCARE, NONE, UNKNOWN, fold, minutes, normalize
from trl_ext.errors import UsageError

SAMPLE_DIR = Path(__file__).parent / "sample_town"
TIMES = ("Leave", "Arrive")

_DAY = 24 * 60
# Near enough for a slip of the keys, and too strict to take "north indian" for "indian".
_LIKENESS = 0.9
_KIND_OF_PLACE = re.compile(r"(hotel|restaurant|guesthouse)$")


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
    def __init__(self, tables: Mapping[str, list[dict[str, str]]]) -> None:
        self.entries = {
            domain: [Entry(f"{place:08d}", facts) for place, facts in enumerate(rows)]
            for domain, rows in tables.items()
        }
        self._places: dict[tuple[str, str], dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
        for domain, rows in tables.items():
            for (place, facts), slot in itertools.product(enumerate(rows), searchable(domain)):
                self._places[domain, slot][fold(facts.get(slot, UNKNOWN))].add(place)
        self._search = functools.lru_cache(maxsize=2**14)(self._find)

    @classmethod
    def load(cls, data_dir: str | Path | None = None) -> Self:
        """The files in `data_dir/db`, or in `data_dir` itself. With None, the built-in sample town."""
        root = SAMPLE_DIR if data_dir is None else Path(data_dir).expanduser()
        folder = root / "db" if (root / "db").is_dir() else root
        paths = {domain: path for domain in DOMAINS if (path := find_json(folder, f"{domain.lower()}_db"))}
        if not paths:
            raise UsageError(f"{root} holds no database, such as db/hotel_db.json. Pass MultiWOZ's folder as data_dir.")
        return cls({domain: _read_table(domain, path) for domain, path in paths.items()})

    def query(self, domain: str, constraints: Mapping[str, str]) -> tuple[Entry, ...]:
        """The matching entries, best first. Slots that do not narrow a search, and "dontcare", are passed over."""
        narrowing = () if domain == "Taxi" else searchable(domain)  # any taxi goes anywhere
        wanted = {slot: normalize(constraints[slot]) for slot in narrowing if slot in constraints}
        return self._search(domain, tuple(pair for pair in wanted.items() if pair[1] not in (NONE, DONTCARE)))

    def booked(self, domain: str, reference: str) -> Entry | None:
        entries = self.entries.get(domain, [])
        return entries[int(reference)] if reference.isdecimal() and int(reference) < len(entries) else None

    def _find(self, domain: str, constraints: tuple[tuple[str, str], ...]) -> tuple[Entry, ...]:
        entries = self.entries.get(domain, [])
        sets = [self._holding(domain, slot, value) for slot, value in constraints if slot not in TIMES]
        found = [entries[place] for place in sorted(set.intersection(*sets))] if sets else entries
        times = {slot: minutes(value) for slot, value in constraints if slot in TIMES}
        if (earliest := times.get("Leave")) is not None:
            found = sorted((e for e in found if e.time("Leave") >= earliest), key=lambda e: e.time("Leave"))
        if (latest := times.get("Arrive")) is not None:
            found = sorted((e for e in found if e.time("Arrive") <= latest), key=lambda e: -e.time("Arrive"))
        return tuple(found)

    def _holding(self, domain: str, slot: str, value: str) -> set[int]:
        places, spelling = self._places[domain, slot], fold(value)
        if slot in ("Parking", "Internet") and spelling == "free":
            spelling = "yes"
        elif slot == "Stars":
            spelling = fold(re.sub("stars?$", "", spelling))
        if spelling in places:
            return places[spelling]
        short = _KIND_OF_PLACE.sub("", spelling)
        alike = [known for known in places if slot == "Name" and _KIND_OF_PLACE.sub("", known) == short]
        if slot != "Id":  # a near miss of a number is another train
            alike = alike or get_close_matches(spelling, list(places), n=1, cutoff=_LIKENESS)
        return places[alike[0]] if alike else set()


def _read_table(domain: str, path: Path) -> list[dict[str, str]]:
    rows = _taxis(load_json(path), path) if domain == "Taxi" else load_json(path)
    if not isinstance(rows, list) or not rows or not all(isinstance(row, dict) for row in rows):
        raise UsageError(f"{path} must hold a list of entries, each a JSON object.")
    spec = DOMAINS[domain]
    rows = [{fold(column): value for column, value in row.items()} for row in rows]
    table = [{slot: _cell(row.get(fold(column))) for slot, column in spec.facts.items()} for row in rows]
    for place, facts in enumerate(table):
        unreadable = [slot for slot in TIMES if slot in facts and minutes(facts[slot]) is None]
        if flawed := unreadable or [slot for slot in facts if slot == spec.key and facts[slot] == UNKNOWN]:
            raise UsageError(f'{path}: entry {place} (counting from 0) has no valid "{spec.facts[flawed[0]]}". Add it.')
    return table


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return UNKNOWN if normalize(value) == NONE else str(value).strip()


def _taxis(content: Any, path: Path) -> list[dict[str, str]]:
    """The file lists colours and makes alone. Each pair becomes a car with a fixed number, which can be checked."""
    lists = [content.get(name) if isinstance(content, dict) else None for name in ("taxi_colors", "taxi_types")]
    colors, makes = (each if isinstance(each, list) else [] for each in lists)
    if not (cars := [f"{color} {make}" for color in colors for make in makes]):
        raise UsageError(f'{path} must hold an object with the lists "taxi_colors" and "taxi_types".')
    return [{"car": car, "phone": f"07{zlib.crc32(car.encode()) % 10**9:09d}"} for car in cars]
