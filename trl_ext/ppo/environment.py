"""The other side of a conversation, for multi-turn PPO."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol


@dataclass(frozen=True)
class Step:
    """An environment's answer to one turn of the policy."""

    observation: str
    """What the policy reads before its next turn. It is never trained on, and is not read once `done`."""
    reward: float = 0.0
    """Paid on the last token of the turn that earned it."""
    done: bool = False
    metrics: Mapping[str, float | None] = field(default_factory=dict)
    """Logged as means over episodes. An episode's last value under each name counts, and None is left out."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """Anything that JSON can hold. Evaluation stores it with the turn, in its predictions."""


class Environment(Protocol):
    """One episode at a time. `PPOTrainer` calls its `environment_factory` once for each row of a batch."""

    def reset(self, seed: int, **row: Any) -> str | None:
        """Start an episode from a row of the data. The result, if any, is added to the row's prompt.

        Draw all randomness from `seed`, which the completions of one group share: then a run can be repeated.
        """

    def step(self, text: str) -> Step:
        """Answer what the policy wrote."""
