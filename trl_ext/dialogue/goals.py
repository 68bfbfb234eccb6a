"""What a simulated user wants: read from MultiWOZ's goals, and varied for training."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from random import Random
from typing import Any

from trl_ext.dialogue.database import Database, Entry
from trl_ext.dialogue.ontology import REFERENCE, Domain
from trl_ext.dialogue.values import NONE, UNKNOWN, clock, fold_value, normalize
from trl_ext.errors import UsageError

_NOT_DETAILS = ("invalid", "pre_invalid")
_QUARTER_HOUR = 15
_FURTHER_REQUEST_CHANCE = _FEWER_CONSTRAINTS_CHANCE = 0.15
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


def goal_parts(content: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """A dialogue's "goal" object, by domain."""
    parts = {name: part for name, part in content.items() if part and name not in ("message", "topic")}
    if not parts:
        raise UsageError("its goal names no domain")
    return parts


def slots_of(part: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {slot: value for slot, value in (part.get(name) or {}).items() if slot not in _NOT_DETAILS}


def read_goal(content: Mapping[str, Any], database: Database, order: Sequence[str], unusable: Counter[str]) -> Goal:
    """The errands follow `order`, and a taxi comes last. What the ontology lacks is counted in `unusable`."""
    domains = database.ontology.domains
    parts = {database.ontology.read_domain(name): part for name, part in goal_parts(content).items()}
    unusable.update(f"the goal {name}" for name in parts if name not in domains)
    errands = [_read_errand(name, part, database, unusable) for name, part in parts.items() if name in domains]
    return sorted(errands, key=lambda each: (not domains[each.domain].key, [*order, each.domain].index(each.domain)))


def _read_errand(domain: str, part: Mapping[str, Any], database: Database, unusable: Counter[str]) -> Errand:
    spec = database.ontology.domains[domain]

    def usable(given: Mapping[str, Any], allowed: Sequence[str]) -> dict[str, str]:
        if empty := [name for name, value in given.items() if normalize(value) == NONE and value != UNKNOWN]:
            raise UsageError(f'its goal for {domain.lower()} has no value for "{empty[0]}" ("none" is no value)')
        read = {database.ontology.read_slot(domain, name): str(value) for name, value in given.items()}
        unusable.update(f"the goal {domain}({slot})" for slot in read if slot not in allowed)
        return {slot: value for slot, value in read.items() if slot in allowed}

    requests = usable(dict.fromkeys(part.get("reqt") or (), UNKNOWN), [*spec.facts, REFERENCE])
    first, booking = usable(slots_of(part, "fail_info"), spec.searchable), usable(slots_of(part, "book"), spec.details)
    first_booking = booking | usable(slots_of(part, "fail_book"), spec.details)
    return Errand(
        domain,
        usable(slots_of(part, "info"), spec.searchable),
        [request for request in requests if request != REFERENCE],  # every booking comes with one
        booking,
        # MultiWOZ calls some first choices failures although the database has them; no system could know that.
        {} if database.query(domain, first) else first,
        first_booking if booking and first_booking != booking else {},
    )


def is_satisfiable(goal: Goal, database: Database) -> bool:
    return all(database.query(errand.domain, errand.constraints) for errand in goal)


def vary(goal: Goal, database: Database, random: Random) -> Goal:
    """A goal of the same shape about other entries, now and then with a request more or a constraint less."""
    domains = database.ontology.domains
    return [_vary_errand(errand, database, random) if domains[errand.domain].key else errand for errand in goal]


def other_wish(errand: Errand, database: Database, random: Random) -> dict[str, str]:
    """The errand's constraints with one value changed so that other entries meet them, or nothing if none is found."""
    spec, suitable = database.ontology.domains[errand.domain], database.query(errand.domain, errand.constraints)
    for _ in range(_TRIES_AT_A_FIRST_CHOICE if spec.key and errand.constraints else 0):
        slot = random.choice(list(errand.constraints))
        wish = errand.constraints | {slot: _wish(random.choice(database.entries[errand.domain]), slot, spec)}
        if wish[slot] != UNKNOWN and database.query(errand.domain, wish) not in ((), suitable):
            return wish
    return {}


def _vary_errand(errand: Errand, database: Database, random: Random) -> Errand:
    entries, spec = database.entries[errand.domain], database.ontology.domains[errand.domain]
    entry = random.choice(entries)
    constraints = {slot: _wish(entry, slot, spec) for slot in errand.constraints if entry.facts[slot] != UNKNOWN}
    if len(constraints) > 1 and random.random() < _FEWER_CONSTRAINTS_CHANCE:  # every MultiWOZ train has a day
        del constraints[random.choice(list(constraints))]
    first: dict[str, str] = {}
    changed = [slot for slot in constraints if errand.first_constraints.get(slot) != errand.constraints[slot]]
    for _ in range(_TRIES_AT_A_FIRST_CHOICE if errand.first_constraints and changed else 0):
        slot = random.choice(changed)
        other = _wish(random.choice(entries), slot, spec)
        value = random.choice([other, errand.first_constraints.get(slot, other)])
        if fold_value(value) and not database.query(errand.domain, constraints | {slot: value}):
            first = constraints | {slot: value}
            break
    unasked = [slot for slot in entry.facts if slot not in (*constraints, *errand.requests)]
    further = [random.choice(unasked)] if unasked and random.random() < _FURTHER_REQUEST_CHANCE else []
    booking, first_booking = (
        {slot: constraints.get(slot, value) for slot, value in details.items()}  # a day may be a constraint too
        for details in (errand.booking, errand.first_booking)
    )
    first_booking = {} if first_booking == booking else first_booking
    return Errand(errand.domain, constraints, errand.requests + further, booking, first, first_booking)


def _wish(entry: Entry, slot: str, spec: Domain) -> str:
    """A value that `entry` meets. Times are rounded outwards, as people give them."""
    if slot not in spec.times:
        return entry.facts[slot]
    time = entry.time(slot)
    return clock(time - time % _QUARTER_HOUR if slot == "Leave" else time + -time % _QUARTER_HOUR)
