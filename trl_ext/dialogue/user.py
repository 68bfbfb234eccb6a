"""The simulated user."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, Protocol

from trl_ext.dialogue.acts import Act
from trl_ext.dialogue.agenda import Agenda
from trl_ext.dialogue.database import Database
from trl_ext.dialogue.goals import Errand, Goal, other_wish
from trl_ext.dialogue.ontology import BOOKING, GENERAL
from trl_ext.errors import UsageError

_ACTS_A_TURN = (1, 2, 2, 3, 3, 4, 4)
_CHANCE_OF_THANKS = 0.2
_PLACES = ("Attraction", "Hotel", "Restaurant")


@dataclass(frozen=True)
class UserTurn:
    """One turn of a simulated user.

    Args:
        acts: Each `[intent, domain, slot, value]`.
        done: Whether the user ends the dialogue.
        gave_up: With `done`, why the user leaves unsatisfied. None if it is satisfied.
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


class AgendaUser(User):
    """A rule-based user that works through its goal one domain at a time, and ignores acts about the others.

    After Schatzmann et al. (2007), "Agenda-Based User Simulation for Bootstrapping a POMDP Dialogue System".

    Args:
        patience: How often in a row the user repeats itself before it leaves.
        acts_per_turn: The most acts that the user says at once. If None, from one to four.
        change_of_mind: The chance, in each domain, that the user first asks for something else that the database has.
        database: Where `change_of_mind` finds those other wishes.
    """

    def __init__(
        self,
        patience: int = 3,
        acts_per_turn: int | None = None,
        change_of_mind: float = 0.0,
        database: Database | None = None,
    ) -> None:
        if change_of_mind and database is None:
            raise UsageError("change_of_mind needs a database to draw other wishes from. Pass one as database.")
        self._patience, self._change_of_mind, self._database = patience, change_of_mind, database
        self._sizes = (acts_per_turn,) if acts_per_turn else _ACTS_A_TURN

    def start(self, goal: Goal, seed: int) -> UserTurn:
        self._random = Random(seed)
        places = [
            errand.constraints.get("Name", f"the {errand.domain.lower()}")
            for errand in goal
            if errand.domain in _PLACES
        ]
        route = dict(zip(("Dest", "Depart"), reversed(places), strict=False))
        self._agendas = [
            Agenda(errand, self._whim(errand), route if errand.domain == "Taxi" else {}, self._sizes, self._random)
            for errand in goal
        ]
        self._said: set[Act] = set()
        self._repeats = 0
        return self._speak(self._agendas[0].open())

    def _whim(self, errand: Errand) -> dict[str, str]:
        if self._database and self._change_of_mind and self._random.random() < self._change_of_mind:
            return other_wish(errand, self._database, self._random)
        return {}

    def respond(self, system_acts: Sequence[Act]) -> UserTurn:
        agenda = self._agendas[0]
        was_owed = agenda.owed
        if refusal := agenda.hear(_about(agenda.errand.domain, system_acts)):
            return _leave(refusal)
        if agenda.owed < was_owed:
            self._repeats = 0
        if not agenda.is_done:
            return self._speak(agenda.next_acts())
        del self._agendas[0]
        if not self._agendas:
            return _leave(None)
        thanks = [Act("thank", GENERAL)] if self._random.random() < _CHANCE_OF_THANKS else []
        return self._speak(thanks + self._agendas[0].open(taken=len(thanks)))

    def _speak(self, acts: list[Act]) -> UserTurn:
        self._repeats = self._repeats + 1 if self._said.issuperset(acts) else 0
        if self._repeats > self._patience:
            return _leave(f"the user had repeated itself {self._patience} times in a row")
        self._said.update(acts)
        return UserTurn(acts)


def _about(domain: str, acts: Sequence[Act]) -> list[Act]:
    """An act of `Booking` is about the domain named before it."""
    under_way, found = domain, []
    for act in map(Act._make, acts):
        under_way = under_way if act.domain in (BOOKING, GENERAL) else act.domain
        if under_way == domain and act.domain != GENERAL:
            found.append(act)
    return found


def _leave(reason: str | None) -> UserTurn:
    return UserTurn([Act("bye", GENERAL)], done=True, gave_up=reason)
