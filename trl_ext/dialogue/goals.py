"""What a simulated user wants: read from MultiWOZ's goals, and varied for training."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from random import Random
from typing import Any

from trl_ext.dialogue.acts import read_slot
from trl_ext.dialogue.database import TIMES, Database, Entry
from trl_ext.dialogue.ontology import DOMAINS, searchable
from trl_ext.dialogue.values import NONE, UNKNOWN, clock, fold, normalize
from trl_ext.errors import UsageError

_NOT_DETAILS = ("invalid", "pre_invalid")
_QUARTER_HOUR = 15
_FURTHER_REQUEST_CHANCE = 0.15
_TRIES_AT_A_FIRST_CHOICE = 8


@dataclass(frozen=True)
class Errand:
    """The part of a goal that lies in one domain."""

    domain: str
    constraints: dict[str, str]
    requests: list[str] = field(default_factory=list)
    booking: dict[str, str] = field(default_factory=dict)
    first_constraints: dict[str, str] = field(default_factory=dict)
    """What the user asks for first, and nothing in the database meets."""
    first_booking: dict[str, str] = field(default_factory=dict)
    """What the user tries to book first, and is full."""


Goal = Sequence[Errand]


def goal_to_json(goal: Goal) -> str:
    return json.dumps([asdict(errand) for errand in goal])


def goal_from_json(text: str) -> Goal:
    return [Errand(**errand) for errand in json.loads(text)]


def read_goal(content: Mapping[str, Any], database: Database, order: Sequence[str] = ()) -> Goal:
    """A dialogue's "goal" object. Its errands follow `order`, and a taxi comes last."""
    parts = {name.capitalize(): part for name, part in content.items() if part and name not in ("message", "topic")}
    if not parts:
        raise UsageError("its goal names no domain")
    ordered = sorted(parts, key=lambda domain: (domain == "Taxi", [*order, domain].index(domain)))
    return [_read_errand(domain, parts[domain], database) for domain in ordered]


def _read_errand(domain: str, part: Mapping[str, Any], database: Database) -> Errand:
    if domain not in database.entries:
        raise UsageError(f'its goal is about "{domain.lower()}", for which there is no database')
    spec = DOMAINS[domain]

    def slot(name: str, allowed: Sequence[str]) -> str:
        if (found := read_slot(domain, name)) not in allowed:
            raise UsageError(f'its goal for {domain.lower()} has the slot "{name}" where that means nothing')
        return found

    def values(name: str, allowed: Sequence[str]) -> dict[str, str]:
        given = {key: value for key, value in (part.get(name) or {}).items() if key not in _NOT_DETAILS}
        if empty := [key for key, value in given.items() if normalize(value) == NONE]:
            raise UsageError(f'its goal for {domain.lower()} has no value for "{empty[0]}"')
        return {slot(key, allowed): str(value) for key, value in given.items()}

    requests = [slot(name, [*spec.facts, "Ref"]) for name in part.get("reqt") or ()]
    first, booking = values("fail_info", searchable(domain)), values("book", spec.details)
    first_booking = booking | values("fail_book", spec.details)
    return Errand(
        domain,
        values("info", searchable(domain)),
        [request for request in requests if request != "Ref"],  # every booking comes with one
        booking,
        # MultiWOZ calls some first choices failures although the database has them; no system could know that.
        {} if database.query(domain, first) else first,
        first_booking if booking and first_booking != booking else {},
    )


def is_satisfiable(goal: Goal, database: Database) -> bool:
    return all(database.query(errand.domain, errand.constraints) for errand in goal)


def vary(goal: Goal, database: Database, random: Random) -> Goal:
    """A goal of the same shape about other entries, now and then with one request more."""
    return [errand if errand.domain == "Taxi" else _vary_errand(errand, database, random) for errand in goal]


def _vary_errand(errand: Errand, database: Database, random: Random) -> Errand:
    entries = database.entries[errand.domain]
    entry = random.choice(entries)
    constraints = {slot: _wish(entry, slot) for slot in errand.constraints if entry.facts[slot] != UNKNOWN}
    first: dict[str, str] = {}
    changed = [slot for slot in constraints if errand.first_constraints.get(slot) != errand.constraints[slot]]
    for _ in range(_TRIES_AT_A_FIRST_CHOICE if errand.first_constraints and changed else 0):
        slot = random.choice(changed)
        other = _wish(random.choice(entries), slot)
        value = random.choice([other, errand.first_constraints.get(slot, other)])
        if fold(value) and not database.query(errand.domain, constraints | {slot: value}):
            first = constraints | {slot: value}
            break
    unasked = [slot for slot in entry.facts if slot not in (*constraints, *errand.requests)]
    further = [random.choice(unasked)] if unasked and random.random() < _FURTHER_REQUEST_CHANCE else []
    return replace(errand, constraints=constraints, first_constraints=first, requests=errand.requests + further)


def _wish(entry: Entry, slot: str) -> str:
    """A value that `entry` meets. Times are rounded outwards, as people give them."""
    if slot not in TIMES:
        return entry.facts[slot]
    time = entry.time(slot)
    return clock(time - time % _QUARTER_HOUR if slot == "Leave" else time + -time % _QUARTER_HOUR)
