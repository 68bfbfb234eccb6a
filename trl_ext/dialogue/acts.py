"""Dialogue acts, and reading them from the spellings that simulators and corpora use."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from trl_ext.dialogue.ontology import BOOKING, DOMAINS, GENERAL
from trl_ext.dialogue.values import NONE, UNKNOWN, fold, normalize
from trl_ext.errors import UsageError


class Act(NamedTuple):
    intent: str
    domain: str
    slot: str = NONE
    value: str = NONE

    def __str__(self) -> str:
        argument = "" if self.slot == NONE else self.slot if self.intent == "Request" else f"{self.slot}={self.value}"
        return f"{self.domain}-{self.intent}({argument})"


CONFIRMING = ("Book", "OfferBooked")
INFORMING = ("Inform", "Recommend", "OfferBook", *CONFIRMING)

_INTENTS = {fold(name): name for name in (*INFORMING, "Request", "Select", "NoOffer", "NoBook")} | {
    **dict.fromkeys(("thanks", "thankyou"), "thank"),
    **dict.fromkeys(("hello", "greeting"), "greet"),
    "goodbye": "bye",
}
_DOMAINS = {fold(name): name for name in (*DOMAINS, BOOKING, GENERAL)}
_SLOTS = {
    **{fold(column): slot for spec in DOMAINS.values() for slot, column in spec.facts.items()},
    **{fold(slot): slot for spec in DOMAINS.values() for slot in (*spec.facts, *spec.details)},
    **{f"book{fold(slot)}": slot for spec in DOMAINS.values() for slot in spec.details},
    **dict.fromkeys(("ref", "reference"), "Ref"),
    **dict.fromkeys(("cartype", "taxitypes"), "Car"),
    **{"taxiphone": "Phone", "nights": "Stay", "wifi": "Internet", "choice": "Choice"},
}
_SAME_WORD = {("Train", "Price"): "Ticket", ("Taxi", "Type"): "Car"}


def read_slot(domain: str, name: object) -> str:
    """`Addr` for `address`, `addr` or `hotel-address`. `NONE` for a slot that MultiWOZ lacks."""
    slot = _SLOTS.get(fold(str(name)).removeprefix(fold(domain)), NONE)
    return _SAME_WORD.get((domain, slot), slot)


def read_acts(acts: Iterable[Sequence[Any]], domain: str | None = None) -> list[Act]:
    """Acts in one spelling. An act of `Booking` goes to the domain named before it, at first `domain`."""
    result = []
    for act in acts:
        if not isinstance(act, list | tuple) or len(act) != 4:
            raise UsageError(f"{act!r:.80} is not an act. Give a list of [intent, domain, slot, value].")
        result.append(_read_act(*map(str, act), domain))
        domain = result[-1].domain if result[-1].domain in DOMAINS else domain
    return result


@functools.lru_cache(maxsize=2**16)
def _read_act(intent: str, domain: str, slot: str, value: str, under_way: str | None) -> Act:
    intent, domain = _INTENTS.get(fold(intent), fold(intent)), _DOMAINS.get(fold(domain), domain)
    if domain == BOOKING:
        domain = under_way or BOOKING
        intent = "OfferBook" if intent == "Inform" and normalize(slot) == NONE else intent
    # A question mark stays: it is the database's word for a fact that it lacks.
    value = UNKNOWN if intent == "Request" or value == UNKNOWN else normalize(value)
    return Act(intent, domain, read_slot(domain, slot), value)


def last_domain(acts: Sequence[Act], otherwise: str | None) -> str | None:
    return next((act.domain for act in reversed(acts) if act.domain in DOMAINS), otherwise)
