"""One domain of a dialogue, from the system's side: its state as text, and the policy's words as acts.

A topic is built from the user's acts and the database alone, so nothing here can reveal a goal.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from trl_ext.dialogue import words
from trl_ext.dialogue.acts import Act
from trl_ext.dialogue.database import Database, Entry
from trl_ext.dialogue.ontology import BOOKING, CHOICE, REFERENCE
from trl_ext.dialogue.values import DONTCARE, UNKNOWN

IsFull = Callable[[str, Mapping[str, str]], bool]
"""Whether a booking in a domain, with these details, must be refused."""

_FEW = 3
_MOST_QUESTIONS = 2


class Topic:
    def __init__(self, domain: str, database: Database, is_full: IsFull) -> None:
        self.domain, self._database, self._is_full = domain, database, is_full
        self._spec = database.ontology.domains[domain]
        self._belief: Mapping[str, str] = {}
        self._matches: tuple[Entry, ...] = ()
        self._told: set[str] = set()
        self._asked: set[str] = set()
        """Requests stay here until they are answered."""
        self._answered: set[str] = set()
        self._requested: set[str] = set()
        """The requests of the latest turn that the reply has not answered."""
        self.is_stuck = False
        """Whether the user has just repeated such a request."""
        self._last_words: list[str] = []
        self._offered: Entry | None = None
        self._named: Entry | None = None
        self._said_once: set[tuple[str, object]] = set()
        self._questions: Counter[str] = Counter()
        """A constraint that was asked for twice in vain is no longer lacking: the user does not care to say."""
        self.unclear: list[str] = []
        """The constraints that could not be read. They are asked for again, whatever the policy writes."""
        self._asked_again: Counter[tuple[str, str]] = Counter()
        self._attempts: dict[tuple[str, ...], bool] = {}
        """Each booking that was tried, and whether it went through."""

    def hear(self, user_acts: Sequence[Act], belief: Mapping[str, str]) -> None:
        self._belief = dict(belief)
        self._matches = self._database.query(self.domain, belief)
        unreadable = self._database.unreadable(self.domain, belief)
        self.unclear = [slot for slot in unreadable if self._asked_again[slot, belief[slot]] < _MOST_QUESTIONS]
        self._told = {act.slot for act in user_acts if act.intent == "Inform"}
        requested = {act.slot for act in user_acts if act.intent == "Request"} & {*self._spec.facts, REFERENCE}
        self.is_stuck, self._requested = bool(requested & self._requested), requested
        self._asked |= requested
        if self._offered not in self._matches:  # what was told of it is of no use now, and not every user asks again
            self._asked |= self._answered
            self._answered = set()

    @property
    def answerable(self) -> frozenset[str]:
        return frozenset(self._requested - {REFERENCE} if self._matches else ())

    @property
    def given(self) -> tuple[str, ...]:
        """The constraints that have a value, and that the user has not asked about."""
        slots = (slot for slot in self._spec.facts if slot in self._spec.searchable and slot != self._spec.key)
        return tuple(slot for slot in slots if self._belief.get(slot, DONTCARE) != DONTCARE and slot not in self._asked)

    @property
    def _entry(self) -> Entry | None:
        """The entry under discussion: the one offered, for as long as it matches."""
        return self._offered if self._offered in self._matches else next(iter(self._matches), None)

    @property
    def _details(self) -> dict[str, str]:
        return {slot: self._belief[slot] for slot in self._spec.details if self._belief.get(slot, DONTCARE) != DONTCARE}

    @property
    def _booking(self) -> tuple[str, ...] | None:
        """What would be booked now, if anything can be."""
        is_ready = self._details and all(slot in self._belief for slot in self._spec.details)
        return (self._entry.reference, *self._details.values()) if is_ready and self._entry else None

    @property
    def _outcome(self) -> bool | None:
        """Whether that booking went through. None if it was not tried."""
        return self._attempts.get(self._booking or ())

    def describe(self) -> list[str]:
        spec, count, booking, outcome = self._spec, len(self._matches), self._booking, self._outcome
        is_named = self._belief.get(spec.key or "", DONTCARE) != DONTCARE
        wanted = [slot for slot in spec.constraints if not is_named and self._questions[slot] < _MOST_QUESTIONS]
        needed = [*wanted, *spec.details]
        statuses = {
            "offered": self._offered in self._matches,
            "booking_begun": bool(self._details) and not booking,
            "booking_ready": bool(booking) and outcome is None,
            "booking_full": outcome is False,
            "booked": outcome is True,
        }
        return [
            *(f"did_{each}" for each in self._last_words),
            *(spec.word("lacks", slot) for slot in dict.fromkeys(needed) if slot not in self._belief),
            words.MATCHES[min(count, 2) + (count > _FEW)],
            *(status for status in words.STATUSES if statuses[status]),
            *(spec.word("told", slot) for slot in spec.wishes if slot in self._told),
            *(spec.word("asks", slot) for slot in (*spec.facts, REFERENCE) if slot in self._asked),
        ]

    def say(self, act_words: Sequence[str]) -> tuple[list[Act], list[str]]:
        """The acts that the words stand for, with their values, and the words that could not be filled."""
        filled = {each: self._fill(each) for each in act_words}
        self._last_words = [each for each, acts in filled.items() if acts]
        acts = list(dict.fromkeys(act for each in filled.values() for act in each))
        is_about_entry = any(act.intent not in ("NoOffer", "Request") or act.domain == BOOKING for act in acts)
        if is_about_entry and (entry := self._entry):
            acts = self._with_name(acts, entry)
            self._offered = entry
        given = self._asked & {act.slot for act in acts if act.intent != "Request"}
        self._questions.update(act.slot for act in acts if act.intent == "Request")
        self._asked -= given
        self._requested -= given
        self._answered |= given - {REFERENCE}
        return acts, [each for each in act_words if not filled[each]]

    def ask_again(self) -> list[Act]:
        self._asked_again.update((slot, self._belief[slot]) for slot in self.unclear)
        self._last_words, self._requested = [self._spec.word("request", slot) for slot in self.unclear], set()
        return [Act("Request", self.domain, slot, UNKNOWN) for slot in self.unclear]

    def _with_name(self, acts: list[Act], entry: Entry) -> list[Act]:
        """Say which entry is meant. Users ask for a train's number, so that is added only to correct an old one."""
        key = self._spec.key
        is_said = any(act.slot == key and act.intent != "Request" for act in acts)
        if key and not is_said and (not self._spec.is_train or self._named not in (None, entry)):
            acts, is_said = [Act("Inform", self.domain, key, entry.facts[key]), *acts], True
        if is_said:
            self._named = entry
        return acts

    def _fill(self, act_word: str) -> list[Act]:
        entry, is_train, word = self._entry, self._spec.is_train, self._spec.word
        desk = self.domain if is_train else BOOKING
        if act_word == words.NO_OFFER:
            return [Act("NoOffer", self.domain)]
        for slot in self._spec.wishes:
            # Another value is worth asking for only if the present one leads nowhere.
            if act_word == word("request", slot) and (slot not in self._belief or not entry or self._outcome is False):
                return [Act("Request", desk if slot in self._spec.details else self.domain, slot, UNKNOWN)]
        if entry is None:
            return []
        if act_word == words.CONFIRM:
            acts = [Act("Inform", self.domain, slot, entry.facts[slot]) for slot in self.given]
            if self._booking and self._outcome is None:
                acts += [Act("OfferBook" if is_train else "Inform", desk, *pair) for pair in self._details.items()]
            return acts
        if act_word == words.INFORM_CHOICE and self._spec.key and self._is_new(act_word, len(self._matches)):
            return [Act("Inform", self.domain, CHOICE, str(len(self._matches)))]
        if act_word == words.OFFER_BOOK and self._spec.details and self._is_new(act_word, entry.reference):
            return [Act("OfferBook" if is_train else "Inform", desk)]
        if act_word == words.BOOK and (booking := self._booking):
            self._attempts[booking] = not self._is_full(self.domain, self._details)
            if not self._attempts[booking]:
                return [Act("NoBook", BOOKING)]
            confirmed = {REFERENCE: entry.reference, **({"Id": entry.facts["Id"]} if is_train else {}), **self._details}
            return [Act("OfferBooked" if is_train else "Book", desk, *pair) for pair in confirmed.items()]
        facts = entry.facts.items()
        return [Act("Inform", self.domain, slot, value) for slot, value in facts if act_word == word("inform", slot)]

    def _is_new(self, act_word: str, subject: object) -> bool:
        """A count or an offer is said once. Users reply to each, so repeating one could hold a dialogue in a loop."""
        is_new = (act_word, subject) not in self._said_once
        self._said_once.add((act_word, subject))
        return is_new
