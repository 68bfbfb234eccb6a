"""The policy's language: one word for each thing that it can read or write.

The words name no domain and carry no value. The policy answers one domain at a time, so what it learns of hotels also
serves the police station, which MultiWOZ's validation dialogues never mention.
"""

import functools
import re
from collections.abc import Iterable, Sequence

from trl_ext.dialogue.acts import CONFIRMING, Act
from trl_ext.dialogue.ontology import DOMAINS, GENERAL, searchable

BOOK, OFFER_BOOK, NO_OFFER, INFORM_CHOICE = "book", "offer_book", "no_offer", "inform_choice"
COURTESIES = {"welcome": "welcome", "more": "reqmore", "bye": "bye"}
"""Words, and the intents that they stand for."""
PROMPT_END = "system:"
MATCHES = ("matches_none", "matches_one", "matches_few", "matches_many")
STATUSES = ("offered", "booking_begun", "booking_ready", "booking_full", "booked")
USER_COURTESIES = {"greet": "greets", "thank": "thanks", "bye": "leaves"}


@functools.cache
def word(kind: str, slot: str) -> str:
    """`inform_phone`. A hospital's department is its name."""
    return f"{kind}_{'name' if slot == 'Department' else slot.lower()}"


def _words(kind: str, slots: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(word(kind, slot) for slot in slots))


_FACTS = [slot for spec in DOMAINS.values() for slot in spec.facts]
_WISHES = [slot for domain, spec in DOMAINS.items() for slot in searchable(domain) + spec.details]

# In the order of a reply: facts come before questions, as a simulator that has a question to answer may not hear them.
ACT_WORDS = (
    NO_OFFER,
    *_words("inform", _FACTS),
    *(INFORM_CHOICE, BOOK, OFFER_BOOK),
    *_words("request", _WISHES),
    *COURTESIES,
)
STATE_WORDS = (
    *USER_COURTESIES.values(),
    *_words("told", _WISHES),
    *_words("asks", [*_FACTS, "Ref"]),
    *_words("lacks", _WISHES),
    *MATCHES,
    *STATUSES,
    *(f"did_{each}" for each in ACT_WORDS),
    PROMPT_END,
)
_PLACES = {each: place for place, each in enumerate(ACT_WORDS)}


def parse(text: str) -> tuple[list[str], int]:
    """The distinct act words of what a model wrote, in the order of a reply, and how many words were no acts."""
    written = re.findall(r"[^\s,;.]+", text.lower())
    known = [each for each in written if each in _PLACES]
    return sorted(set(known), key=_PLACES.__getitem__), len(written) - len(known)


def words_of(system_acts: Sequence[Act], domain: str | None) -> list[str]:
    """The words for what a person did in `domain`."""
    return parse(" ".join(_word_of(act) for act in system_acts if act.domain in (domain, GENERAL)))[0]


def _word_of(act: Act) -> str:
    if act.domain == GENERAL:
        return {"reqmore": "more", "greet": "welcome"}.get(act.intent, act.intent)
    spec = DOMAINS[act.domain]
    if act.intent in (*CONFIRMING, "NoBook") or act.slot == "Ref":  # a refused booking was tried all the same
        return BOOK
    if act.intent in ("Request", "Select"):
        return word("request", act.slot) if act.slot in searchable(act.domain) + spec.details else ""
    if act.intent == "NoOffer":
        return NO_OFFER
    if act.slot in spec.facts or act.slot == "Choice":
        return word("inform", act.slot)
    return OFFER_BOOK if act.intent == "OfferBook" else ""
