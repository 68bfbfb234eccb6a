"""The policy's language: one word for each thing that it can read or write.

The words name no domain and carry no value. The policy answers one domain at a time, so what it learns of hotels also
serves the police station, which MultiWOZ's validation dialogues never mention.
"""

import functools
import re
from collections.abc import Callable, Collection, Iterable, Sequence

from trl_ext.dialogue.acts import CONFIRMING, Act
from trl_ext.dialogue.ontology import CHOICE, GENERAL, MULTIWOZ, REFERENCE, Domain, Ontology

BOOK, OFFER_BOOK, NO_OFFER, INFORM_CHOICE = "book", "offer_book", "no_offer", "inform_choice"
CONFIRM = "confirm"
"""Read back the constraints that were heard and a booking that is ready, so that the user can correct them."""
COURTESIES = {"welcome": "welcome", "more": "reqmore", "bye": "bye"}
"""Words, and the intents that they stand for."""
PROMPT_END = "system:"
MATCHES = ("matches_none", "matches_one", "matches_few", "matches_many")
STATUSES = ("offered", "booking_begun", "booking_ready", "booking_full", "booked")
USER_COURTESIES = {"greet": "greets", "thank": "thanks", "bye": "leaves"}


class Vocabulary:
    """MultiWOZ's words, and those of a user's `own` domains."""

    def __init__(self, own: Iterable[Domain] = ()) -> None:
        specs = [*MULTIWOZ.values(), *own]

        def words(kind: str, slots: Callable[[Domain], Iterable[str]]) -> list[str]:
            return list(dict.fromkeys(spec.word(kind, slot) for spec in specs for slot in slots(spec)))

        # In the order of a reply: facts come before questions, as a user with a question to answer may not hear them.
        self.acts = (
            NO_OFFER,
            *words("inform", lambda spec: spec.facts),
            *(CONFIRM, INFORM_CHOICE, BOOK, OFFER_BOOK),
            *words("request", lambda spec: spec.wishes),
            *COURTESIES,
        )
        self.states = (
            *USER_COURTESIES.values(),
            *words("told", lambda spec: spec.wishes),
            *words("asks", lambda spec: spec.facts),
            "asks_ref",
            *words("lacks", lambda spec: spec.wishes),
            *MATCHES,
            *STATUSES,
            *(f"did_{each}" for each in self.acts),
            PROMPT_END,
        )
        self._places = {each: place for place, each in enumerate(self.acts)}

    def parse(self, text: str) -> tuple[list[str], int, int]:
        """The distinct act words of a text, in the order of a reply; how many words were no acts; and the repeats."""
        written = re.findall(r"[^\s,;.]+", text.lower())
        known = [each for each in written if each in self._places]
        distinct = sorted(set(known), key=self._places.__getitem__)
        return distinct, len(written) - len(known), len(known) - len(distinct)


@functools.lru_cache(maxsize=8)
def vocabulary_of(ontology: Ontology) -> Vocabulary:
    return Vocabulary(ontology.own.values())


def words_of(system_acts: Sequence[Act], ontology: Ontology, domain: str | None, given: Collection[str]) -> list[str]:
    """The words for what a person did in `domain`, where the user had `given` these constraints."""
    written = (_word_of(act, ontology, given) for act in system_acts if act.domain in (domain, GENERAL))
    return vocabulary_of(ontology).parse(" ".join(written))[0]


def _word_of(act: Act, ontology: Ontology, given: Collection[str]) -> str:
    if act.domain == GENERAL:
        return {"reqmore": "more", "greet": "welcome"}.get(act.intent, act.intent)
    spec = ontology.domains[act.domain]
    if act.intent in (*CONFIRMING, "NoBook") or act.slot == REFERENCE:  # a refused booking was tried all the same
        return BOOK
    if act.intent in ("Request", "Select"):
        return spec.word("request", act.slot) if act.slot in spec.wishes else ""
    if act.intent == "NoOffer":
        return NO_OFFER
    if act.slot in given:
        return CONFIRM
    if act.slot in spec.facts or act.slot == CHOICE:
        return spec.word("inform", act.slot)
    return OFFER_BOOK if act.intent == "OfferBook" else ""
