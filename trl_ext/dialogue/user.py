"""The simulated user."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, Protocol

from trl_ext.dialogue.acts import CONFIRMING, INFORMING, Act, read_acts
from trl_ext.dialogue.goals import Errand, Goal
from trl_ext.dialogue.ontology import DOMAINS, GENERAL
from trl_ext.dialogue.values import DONTCARE, NONE, UNKNOWN, fold, minutes

MOST_ACTS = 4
_ACTS_A_TURN = (1, 2, 2, 3, 3, 4, 4)
_CHANCE_OF_A_VAGUE_OPENING = 0.15
_CHANCE_OF_ASKING_FOR_THE_REFERENCE = 0.3
_CHANCE_OF_THANKS = 0.2
_CHANCE_OF_WAITING_TO_BE_ASKED = 0.3
_PLACES = ("Attraction", "Hotel", "Restaurant")


@dataclass(frozen=True)
class UserTurn:
    """One turn of a simulated user.

    Args:
        acts: Each `[intent, domain, slot, value]`.
        done: Whether the user ends the dialogue.
        gave_up: With `done`, the reason why the user leaves unsatisfied. None if the user is satisfied.
    """

    acts: Sequence[Sequence[Any]]
    done: bool = False
    gave_up: str | None = None


class User(Protocol):
    """A user simulator, for `--user`."""

    def start(self, goal: Goal, seed: int) -> UserTurn:
        """Open a dialogue.

        Args:
            goal: One item for each domain, with `domain`, `constraints`, `requests`, `booking`, `first_constraints` and
                `first_booking`. The last two are first choices that will fail.
            seed: Draw all randomness from it, so that a run can be repeated.

        Returns:
            The user's first turn.
        """

    def respond(self, system_acts: Sequence[Act]) -> UserTurn:
        """Answer one turn of the system.

        Args:
            system_acts: Each a named tuple `(intent, domain, slot, value)`.

        Returns:
            The user's next turn.
        """


class AgendaUser:
    """A rule-based `User` that works through its goal one domain at a time.

    It follows the idea of Schatzmann et al. (2007), "Agenda-Based User Simulation for Bootstrapping a POMDP Dialogue
    System".

    Args:
        patience: The user leaves rather than repeat itself more than this many times in a row.
    """

    def __init__(self, patience: int = 3) -> None:
        self._patience = patience

    def start(self, goal: Goal, seed: int) -> UserTurn:
        """Open a dialogue about the goal's first domain.

        Args:
            goal: One item for each domain, as in `User.start`.
            seed: Fixes every random choice of this dialogue.

        Returns:
            The user's first turn.
        """
        self._random = Random(seed)
        places = [
            errand.constraints.get("Name", f"the {errand.domain.lower()}")
            for errand in goal
            if errand.domain in _PLACES
        ]
        route = dict(zip(("Dest", "Depart"), reversed(places), strict=False))
        self._agendas = [_Agenda(errand, route if errand.domain == "Taxi" else {}, self._random) for errand in goal]
        self._said: set[Act] = set()
        self._repeats = 0
        return self._speak(self._agendas[0].open())

    def respond(self, system_acts: Sequence[Act]) -> UserTurn:
        """Answer one turn of the system.

        Args:
            system_acts: Each `(intent, domain, slot, value)`. Those about other domains than the current one are
                ignored.

        Returns:
            The user's next turn. It is a goodbye once the user is satisfied or gives up.
        """
        agenda = self._agendas[0]
        domain = agenda.errand.domain
        was_owed = agenda.owed
        if refusal := agenda.hear([act for act in read_acts(system_acts, domain) if act.domain == domain]):
            return _leave(refusal)
        if agenda.owed < was_owed:
            self._repeats = 0
        if not agenda.is_done:
            return self._speak(agenda.next_acts())
        del self._agendas[0]
        if not self._agendas:
            return _leave(None)
        thanks = [Act("thank", GENERAL)] if self._random.random() < _CHANCE_OF_THANKS else []
        return self._speak(thanks + self._agendas[0].open(room=MOST_ACTS - len(thanks)))

    def _speak(self, acts: list[Act]) -> UserTurn:
        self._repeats = self._repeats + 1 if self._said.issuperset(acts) else 0
        if self._repeats > self._patience:
            return _leave(f"the user had repeated itself {self._patience} times in a row")
        self._said.update(acts)
        return UserTurn(acts)


def _leave(reason: str | None) -> UserTurn:
    return UserTurn([Act("bye", GENERAL)], done=True, gave_up=reason)


class _Agenda:
    """What the user still has to say and to hear in one errand. Slots are said from the front of each list."""

    def __init__(self, errand: Errand, told_if_asked: dict[str, str], random: Random) -> None:
        self.errand, self._told_if_asked, self._random = errand, told_if_asked, random
        self._constraints = errand.first_constraints or errand.constraints
        self._booking = errand.first_booking or errand.booking
        self._untold = random.sample(list(self._constraints), len(self._constraints))
        self._requests = random.sample(errand.requests, len(errand.requests))
        self._untold_details = random.sample(list(self._booking), len(self._booking))
        # Some users give one detail of a booking, and the others only when asked.
        self._sole_detail = self._untold_details[:1] if random.random() < _CHANCE_OF_WAITING_TO_BE_ASKED else []
        self._replies: list[str] = []
        self._wants_booking = bool(errand.booking)

    @property
    def owed(self) -> int:
        return len(self._requests) + self._wants_booking

    @property
    def is_done(self) -> bool:
        return self._is_settled and not self.owed

    @property
    def _is_settled(self) -> bool:
        """Whether the system has heard all of the final constraints. Until then, it may mean the wrong entry."""
        is_pending = self._untold or any(slot in self._constraints for slot in self._replies)
        return self._constraints is self.errand.constraints and not is_pending

    def hear(self, acts: Sequence[Act]) -> str | None:
        """Returns the reason, if the errand is now hopeless."""
        intents, was_settled = {act.intent for act in acts}, self._is_settled
        if "NoOffer" in intents:
            if was_settled:
                return f"the system said that no {self.errand.domain.lower()} matches"
            self._constraints = self._fall_back(self._constraints, self.errand.constraints)
        if "NoBook" in intents and self._wants_booking:
            if self._booking is self.errand.booking:
                return f"the system refused the {self.errand.domain.lower()} booking"
            self._booking = self._fall_back(self._booking, self.errand.booking)
        wrong = [act.slot for act in acts if act.intent in INFORMING and self._is_contradicted(act)]
        if was_settled and not wrong:
            given = {act.slot for act in acts if act.intent in INFORMING and act.value not in (NONE, DONTCARE)}
            self._requests = [slot for slot in self._requests if slot not in given]
            if self._booking is self.errand.booking and any(a.intent in CONFIRMING and a.slot == "Ref" for a in acts):
                self._wants_booking = False
        self._replies += wrong + [act.slot for act in acts if act.intent in ("Request", "Select") and act.slot != NONE]
        return None

    def _fall_back(self, first: dict[str, str], second: dict[str, str]) -> dict[str, str]:
        self._replies += [slot for slot in first | second if first.get(slot) != second.get(slot)]
        return second

    def _is_contradicted(self, act: Act) -> bool:
        is_detail = act.intent in CONFIRMING and act.slot in DOMAINS[act.domain].details
        wanted = (self._booking if is_detail else self._constraints).get(act.slot)
        if wanted is None or act.value in (NONE, UNKNOWN):
            return False
        if act.slot in ("Leave", "Arrive"):
            limit, offered = minutes(wanted), minutes(act.value)
            if limit is None or offered is None:
                return False
            return offered < limit if act.slot == "Leave" else offered > limit
        # Once it has said a constraint, the user takes the database's spelling of it for its own.
        return fold(wanted) != fold(act.value) and (is_detail or act.slot in self._untold)

    def open(self, room: int = MOST_ACTS) -> list[Act]:
        if not self._untold or self._random.random() < _CHANCE_OF_A_VAGUE_OPENING:
            return [Act("Inform", self.errand.domain)]
        return self.next_acts(room)

    def next_acts(self, room: int = MOST_ACTS) -> list[Act]:
        """Replies come first, and leave room only for constraints. Then requests, and then the booking."""
        replies = list(dict.fromkeys(self._replies))
        replies, self._replies = replies[:room], replies[room:]
        acts = [self._inform(slot) for slot in dict.fromkeys(replies + self._untold)]
        if not replies:
            acts += [Act("Request", self.errand.domain, slot, UNKNOWN) for slot in self._requests]
        if not replies and self._wants_booking:
            acts += [self._inform(slot) for slot in self._sole_detail or self._untold_details or self._booking]
            if self._random.random() < _CHANCE_OF_ASKING_FOR_THE_REFERENCE:
                acts.append(Act("Request", self.errand.domain, "Ref", UNKNOWN))
        acts = acts[: max(len(replies), min(self._random.choice(_ACTS_A_TURN), room))]
        told = {act.slot for act in acts if act.intent == "Inform"}
        self._untold = [slot for slot in self._untold if slot not in told]
        self._untold_details = [slot for slot in self._untold_details if slot not in told]
        return acts or [Act("Inform", self.errand.domain)]

    def _inform(self, slot: str) -> Act:
        known = self._told_if_asked | self._constraints | self._booking
        return Act("Inform", self.errand.domain, slot, known.get(slot, DONTCARE))
