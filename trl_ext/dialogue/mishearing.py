"""A noisy channel between the user and the system, in place of speech recognition and language understanding."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from random import Random

from trl_ext.dialogue.acts import Act
from trl_ext.dialogue.database import Database
from trl_ext.dialogue.goals import Goal
from trl_ext.dialogue.values import UNKNOWN, fold

_SHARE_LOST = 0.5


class Mishearing:
    """Each act is misheard at `rate`: half of those are lost, and half are taken for another.

    A value becomes another that its slot has in the database or in the bookings of `goals`, and a request asks for
    another fact. An act that could be taken for no other is lost.
    """

    def __init__(self, rate: float, database: Database, goals: Iterable[Goal]) -> None:
        values: dict[tuple[str, str], set[str]] = defaultdict(set)
        rows = [(domain, entry.facts) for domain, entries in database.entries.items() for entry in entries]
        for domain, row in rows + [(errand.domain, errand.booking) for goal in goals for errand in goal]:
            for slot, value in row.items():
                values[domain, slot].add(value)
        self._values = {key: sorted(each - {UNKNOWN}) for key, each in values.items()}
        self._rate, self._domains = rate, database.ontology.domains

    def __call__(self, acts: Sequence[Act], random: Random) -> list[Act]:
        heard = []
        for act in acts:
            if random.random() >= self._rate:
                heard.append(act)
            elif random.random() >= _SHARE_LOST and (others := self._others(act)):
                heard.append(random.choice(others))
        return heard

    def _others(self, act: Act) -> list[Act]:
        if act.intent == "Request" and act.domain in self._domains:
            return [act._replace(slot=slot) for slot in self._domains[act.domain].facts if slot != act.slot]
        values = self._values.get((act.domain, act.slot), ())
        return [act._replace(value=value) for value in values if fold(value) != fold(act.value)]
