"""Dialogue acts, and reading them from the spellings that simulators and corpora use."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from trl_ext.dialogue.ontology import BOOKING, CHOICE, GENERAL, REFERENCE, Ontology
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

_OF_THE_SYSTEM = (*INFORMING, "Request", "Select", "NoOffer", "NoBook")
_COURTESIES = ("greet", "thank", "bye", "welcome", "reqmore")
_INTENTS = {fold(name): name for name in (*_OF_THE_SYSTEM, *_COURTESIES)} | {
    **dict.fromkeys(("thanks", "thankyou"), "thank"),
    **dict.fromkeys(("hello", "greeting"), "greet"),
    "goodbye": "bye",
}


def read_acts(acts: Iterable[Sequence[Any]], ontology: Ontology, domain: str | None = None) -> list[Act]:
    """Acts in one spelling. An act of `Booking` goes to the domain named before it, at first `domain`."""
    result = []
    for act in acts:
        if not isinstance(act, list | tuple) or len(act) != 4:
            raise UsageError(f"{act!r:.80} is not an act. Give a list of [intent, domain, slot, value].")
        result.append(_read_act(*map(str, act), ontology, domain))
        domain = last_domain(result[-1:], ontology, domain)
    return result


@functools.lru_cache(maxsize=2**16)
def _read_act(intent: str, domain: str, slot: str, value: str, ontology: Ontology, under_way: str | None) -> Act:
    intent, domain = _INTENTS.get(fold(intent), intent), ontology.read_domain(domain)
    if domain == BOOKING:
        domain = under_way or BOOKING
        intent = "OfferBook" if intent == "Inform" and normalize(slot) == NONE else intent
    # A question mark stays: it is the database's word for a fact that it lacks.
    value = UNKNOWN if intent == "Request" or value == UNKNOWN else normalize(value)
    return Act(intent, domain, ontology.read_slot(domain, slot), value)


def last_domain(acts: Sequence[Act], ontology: Ontology, otherwise: str | None) -> str | None:
    return next((act.domain for act in reversed(acts) if act.domain in ontology.domains), otherwise)


def count_unusable(acts: Iterable[Act], ontology: Ontology, *, are_users: bool = True) -> Counter[str]:
    """The domains, intents and slots of `acts` that a policy can neither read nor write, by name."""
    counts: Counter[str] = Counter()
    for intent, domain, slot, _ in acts:
        if intent in _COURTESIES:
            continue
        if domain != GENERAL and domain not in ontology.domains:
            counts[f"the domain {domain}"] += 1
        elif domain == GENERAL or intent not in (("Inform", "Request") if are_users else _OF_THE_SYSTEM):
            counts[f"the act {domain}-{intent}"] += 1
        else:
            spec = ontology.domains[domain]
            of_users = spec.wishes if intent == "Inform" else (*spec.facts, REFERENCE)
            if slot not in (NONE, *(of_users if are_users else (*spec.wishes, *spec.facts, REFERENCE, CHOICE))):
                counts[f"the slot {domain}-{intent}({slot})"] += 1
    return counts


def name_unusable(counts: Counter[str]) -> str:
    listed = ", ".join(f"{name} ({count})" for name, count in counts.most_common())
    return (
        f"{listed}. A domain needs a database file, and a slot needs a column in it, both from when the policy was "
        "trained. A user's acts are Inform and Request."
    )
