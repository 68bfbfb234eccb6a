"""Judging a dialogue by the system's acts, the goal and the database. The user's opinion plays no part."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from trl_ext.dialogue.acts import CONFIRMING, INFORMING, last_domain, read_acts
from trl_ext.dialogue.database import Database, Entry
from trl_ext.dialogue.goals import Errand, Goal
from trl_ext.dialogue.values import DONTCARE, NONE, fold_value


@dataclass(frozen=True)
class Verdict:
    failures: list[str]
    """Why the dialogue is no success; empty if it is one."""
    metrics: dict[str, float | None]
    """A metric is None where the goal has nothing of its kind."""


class Evaluator:
    def __init__(self, goal: Goal, database: Database) -> None:
        self._errands, self._database = {errand.domain: errand for errand in goal}, database
        self._ontology, self._domains = database.ontology, database.ontology.domains
        self._facts: dict[str, dict[str, str]] = defaultdict(dict)
        """The last value that the system gave for each slot."""
        self._bookings: dict[str, list[dict[str, str]]] = defaultdict(list)
        self._domain: str | None = None

    def observe(self, user_acts: Iterable[Sequence[Any]], system_acts: Iterable[Sequence[Any]]) -> None:
        for spoken in (user_acts, system_acts):
            acts = read_acts(spoken, self._ontology, self._domain)
            self._domain = last_domain(acts, self._ontology, self._domain)
        confirmed: dict[str, dict[str, str]] = defaultdict(dict)
        for intent, domain, slot, value in acts:
            if domain not in self._domains or intent not in INFORMING or value in (NONE, DONTCARE):
                continue
            if slot in self._domains[domain].facts:
                self._facts[domain][slot] = value
            if intent in CONFIRMING:
                confirmed[domain][slot] = value
        for domain, booking in confirmed.items():
            if "Ref" in booking:
                self._bookings[domain].append(booking)

    def count_unrequested(self) -> int:
        """The slots told so far that the goal neither requests nor constrains.

        An entry's name is never one, nor is the number of a train that was booked.
        """
        count = 0
        for domain, facts in self._facts.items():
            errand = self._errands.get(domain, Errand(domain, {}))
            spec = self._domains[domain]
            key = spec.key if not spec.is_train or domain in self._bookings else None
            count += len(facts.keys() - {*errand.requests, *errand.constraints, *errand.booking, key})
        return count

    def verdict(self) -> Verdict:
        unwanted = [domain for domain in self._bookings if not self._errands.get(domain, Errand(domain, {})).booking]
        failures = [f"{domain}: booked, though the user wanted no booking" for domain in unwanted]
        right = wrong = requested = 0
        bookings = []
        for domain, errand in self._errands.items():
            suitable = self._database.query(domain, errand.constraints)
            if not suitable:
                failures.append(f"{domain}: nothing in the database meets the goal")
            answered, facts = self._answered(errand, suitable), self._facts[domain]
            for slot in (slot for slot in errand.requests if slot not in answered):
                fault = f'"{facts[slot]}" is not true of a suitable entry' if slot in facts else "was never given"
                failures.append(f"{domain}: {slot} {fault}")
                wrong += slot in facts
            right, requested = right + len(answered), requested + len(errand.requests)
            if errand.booking:
                faults = self._booking_faults(errand, suitable)
                failures += [f"{domain}: {fault}" for fault in dict.fromkeys(faults)]
                bookings.append(not faults)
        told = right + wrong + self.count_unrequested()
        metrics = {
            "success_rate": float(not failures),
            "booking_rate": sum(bookings) / len(bookings) if bookings else None,
            "inform_precision": right / max(told, 1) if requested else None,
            "inform_recall": right / requested if requested else None,
            "inform_f1": 2 * right / (told + requested) if requested else None,
        }
        return Verdict(failures, metrics)

    def _answered(self, errand: Errand, suitable: Sequence[Entry]) -> set[str]:
        """The requests answered truly of one suitable entry: the one booked or named, if any."""
        facts, key = self._facts[errand.domain], self._domains[errand.domain].key
        if bookings := self._bookings.get(errand.domain):
            booked = self._database.booked(errand.domain, bookings[-1]["Ref"])
            suitable = [entry for entry in suitable if entry is booked]

        def true_of(entry: Entry) -> set[str]:
            return {slot for slot, value in facts.items() if fold_value(value) == fold_value(entry.facts[slot])}

        meant = [slots for slots in map(true_of, suitable) if key not in facts or key in slots]
        return max((slots.intersection(errand.requests) for slots in meant), key=len, default=set())

    def _booking_faults(self, errand: Errand, suitable: Sequence[Entry]) -> list[str]:
        faults = [] if errand.domain in self._bookings else ["nothing was booked"]
        for booking in self._bookings.get(errand.domain, []):
            if self._database.booked(errand.domain, booking["Ref"]) not in suitable:
                faults.append(f"booking {booking['Ref']} is not for a suitable entry")
            faults += [
                f"booked with {slot} {booking.get(slot, 'missing')}, not {wanted}"
                for slot, wanted in errand.booking.items()
                if fold_value(booking.get(slot, "")) != fold_value(wanted)
            ]
        return faults
