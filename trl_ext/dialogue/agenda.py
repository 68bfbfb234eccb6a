"""What a simulated user still has to say and to hear in one domain."""

from collections.abc import Sequence
from random import Random

from trl_ext.dialogue.acts import CONFIRMING, INFORMING, Act
from trl_ext.dialogue.goals import Errand
from trl_ext.dialogue.ontology import REFERENCE, TIMES
from trl_ext.dialogue.values import DONTCARE, NONE, UNKNOWN, closest, fold_value, minutes, normalize

_CHANCE_OF_A_VAGUE_OPENING = 0.15
_CHANCE_OF_ASKING_FOR_THE_REFERENCE = 0.3
_CHANCE_OF_WAITING_TO_BE_ASKED = 0.3
_CHANCE_OF_IGNORING_AN_IDLE_QUESTION = 0.5


class Agenda:
    """Slots are said from the front of each list."""

    def __init__(
        self, errand: Errand, whim: dict[str, str], told_if_asked: dict[str, str], sizes: Sequence[int], random: Random
    ) -> None:
        """A `whim` is asked for first, and taken back unprompted. A turn's number of acts is drawn from `sizes`."""
        self.errand, self._told_if_asked, self._sizes, self._random = errand, told_if_asked, sizes, random
        self._whim = whim
        self._constraints = whim or errand.first_constraints or errand.constraints
        self._booking = errand.first_booking or errand.booking
        self._untold = random.sample(list(self._constraints), len(self._constraints))
        self._requests = random.sample(errand.requests, len(errand.requests))
        self._untold_details = random.sample(list(self._booking), len(self._booking))
        # Some users give one detail of a booking, and the others only when asked.
        self._sole_detail = self._untold_details[:1] if random.random() < _CHANCE_OF_WAITING_TO_BE_ASKED else []
        self._replies: list[str] = []
        self._wants_booking = bool(errand.booking)
        self._agrees = False
        """Whether the system has just read the booking back, rightly."""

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
        elif not self._untold and (self._constraints is self._whim or any(a.intent in INFORMING for a in acts)):
            # A first choice is also given up if the system, having misheard it, offers something.
            self._constraints = self._fall_back(self._constraints, self.errand.constraints)
        if "NoBook" in intents and self._wants_booking:
            if self._booking is self.errand.booking:
                return f"the system refused the {self.errand.domain.lower()} booking"
            self._booking = self._fall_back(self._booking, self.errand.booking)
        wrong = [act.slot for act in acts if act.intent in INFORMING and self._is_contradicted(act)]
        if was_settled and not wrong:
            given = {act.slot for act in acts if act.intent in INFORMING and act.value not in (NONE, DONTCARE)}
            self._requests = [slot for slot in self._requests if slot not in given]
            is_booked = any(act.intent in CONFIRMING and act.slot == REFERENCE for act in acts)
            if is_booked and self._booking is self.errand.booking:
                self._wants_booking = False
        self._agrees = not wrong and self._booking.keys() <= {act.slot for act in acts if act.intent in INFORMING}
        asked = [act.slot for act in acts if act.intent in ("Request", "Select") and act.slot != NONE]
        self._replies += wrong + [slot for slot in asked if slot in self._wishes or not self._ignores_it()]
        return None

    def _ignores_it(self) -> bool:
        """Not everyone bothers to say that they do not care, so a policy must not wait for that."""
        return self._random.random() < _CHANCE_OF_IGNORING_AN_IDLE_QUESTION

    @property
    def _wishes(self) -> dict[str, str]:
        return self._told_if_asked | self._constraints | self._booking

    def _fall_back(self, first: dict[str, str], second: dict[str, str]) -> dict[str, str]:
        self._replies += [slot for slot in first | second if first.get(slot) != second.get(slot)]
        return second

    def _is_contradicted(self, act: Act) -> bool:
        wanted = (self._constraints | self._booking).get(act.slot)
        if wanted is None or act.value in (NONE, UNKNOWN):
            return False
        if act.slot in TIMES:
            limit, offered = minutes(wanted), minutes(act.value)
            if limit is None or offered is None:
                return False
            return offered < limit if act.slot == "Leave" else offered > limit
        return normalize(wanted) != DONTCARE and closest(act.slot, wanted, [fold_value(act.value)]) is None

    def open(self, taken: int = 0) -> list[Act]:
        if not self._untold or self._random.random() < _CHANCE_OF_A_VAGUE_OPENING:
            return [Act("Inform", self.errand.domain)]
        return self.next_acts(taken)

    def next_acts(self, taken: int = 0) -> list[Act]:
        """Replies come first, and leave room only for constraints. Then requests, and then the booking."""
        replies, room = list(dict.fromkeys(self._replies)), max(max(self._sizes) - taken, 1)
        replies, self._replies = replies[:room], replies[room:]
        acts = [self._inform(slot) for slot in dict.fromkeys(replies + self._untold)]
        if not replies:
            acts += [Act("Request", self.errand.domain, slot, UNKNOWN) for slot in self._requests]
        if not replies and self._wants_booking and self._constraints is not self._whim:
            details = [] if self._agrees else self._sole_detail or self._untold_details or self._booking
            acts += [self._inform(slot) for slot in details]
            if self._random.random() < _CHANCE_OF_ASKING_FOR_THE_REFERENCE or self._agrees:
                acts.append(Act("Request", self.errand.domain, REFERENCE, UNKNOWN))
        acts = acts[: max(len(replies), min(self._random.choice(self._sizes), room))]
        told = {act.slot for act in acts if act.intent == "Inform"}
        self._untold = [slot for slot in self._untold if slot not in told]
        self._untold_details = [slot for slot in self._untold_details if slot not in told]
        return acts or [Act("Inform", self.errand.domain)]

    def _inform(self, slot: str) -> Act:
        return Act("Inform", self.errand.domain, slot, self._wishes.get(slot, DONTCARE))
