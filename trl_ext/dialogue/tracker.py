"""State tracking: what the user has asked for so far."""

import re
from collections.abc import Mapping, Sequence
from typing import Protocol

from trl_ext.dialogue.acts import Act
from trl_ext.dialogue.values import DONTCARE, NONE, UNKNOWN

Belief = Mapping[str, Mapping[str, str]]
"""Values by domain and slot, such as `{"Hotel": {"Area": "east", "Stars": "dontcare"}}`."""

_SHARED_BY_DOMAINS = ("Area", "Price", "Day", "People")


class Tracker(Protocol):
    """A dialogue state tracker, for `--tracker` or `DialoguePolicy`."""

    def reset(self) -> None:
        """Forget the dialogue."""

    def update(self, user_acts: Sequence[Act]) -> Belief:
        """Add one turn of the user to the belief state.

        Args:
            user_acts: Each a named tuple `(intent, domain, slot, value)`.

        Returns:
            Values by domain and slot, such as `{"Hotel": {"Area": "east"}}`.
        """


class RuleTracker(Tracker):
    """The last `Inform` counts. "none" takes a value back, and "the same" copies the slot from an earlier domain."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._belief: dict[str, dict[str, str]] = {}
        self._latest: dict[str, str] = {}

    def update(self, user_acts: Sequence[Act]) -> Belief:
        for intent, domain, slot, value in user_acts:
            if intent != "Inform" or slot == NONE:
                continue
            values = self._belief.setdefault(domain, {})
            if slot in _SHARED_BY_DOMAINS and re.search(r"\bsame\b", value, re.IGNORECASE):
                value = self._same(slot, value.lower())
            if value in (NONE, UNKNOWN):
                values.pop(slot, None)
                continue
            values[slot] = value
            if value != DONTCARE:
                self._latest[slot] = value
        return self._belief

    def _same(self, slot: str, phrase: str) -> str:
        """What "the same area as the hotel" means. Without a domain in it, the latest value."""
        named = (values for domain, values in self._belief.items() if domain.lower() in phrase and slot in values)
        return next(named, self._latest).get(slot, NONE)
