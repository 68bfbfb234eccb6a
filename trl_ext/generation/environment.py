"""The other side of a conversation, for multi-turn PPO."""

import math
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Protocol

from trl_ext.data.messages import Message
from trl_ext.errors import RewardError, UsageError

Observation = str | list[Message]


@dataclass(frozen=True)
class Step:
    """An environment's answer to one turn of the policy.

    Args:
        observation: What the policy reads before its next turn: text, or in a chat with `keep_history` also a list of
            messages. It is never trained on, and is not read once `done`.
        reward: Paid on the last token of the turn that earned it.
        done: Whether the episode has ended.
        metrics: Logged as means over episodes. An episode's last value under each name counts, and None is left out.
        details: Anything that JSON can hold. Evaluation stores it with the turn, in its predictions.
    """

    observation: Observation
    reward: float = 0.0
    done: bool = False
    metrics: Mapping[str, float | None] = field(default_factory=dict)
    details: Mapping[str, Any] = field(default_factory=dict)


class Environment(Protocol):
    """One episode at a time. `PPOTrainer` calls its `environment_factory` once for each row of a batch.

    Either method may be `async`. Then the episodes of a batch wait side by side.
    """

    def reset(self, seed: int, **row: Any) -> str | Awaitable[str | None] | None:
        """Start an episode.

        Args:
            seed: Draw all randomness from it, so that a run can be repeated. The episodes of one group share it.
            **row: The columns of a row of the data.

        Returns:
            The first observation, which is added to the row's prompt; or None.
        """

    def step(self, text: str) -> Step | Awaitable[Step]:
        """Answer one turn.

        Args:
            text: What the policy wrote, after any reasoning block.

        Returns:
            The next observation, and the turn's reward.
        """


THE_END = Step("", done=True)


def checked(step: Step, text: str) -> Step:
    if not isinstance(step, Step) or not isinstance(step.observation, str | list):
        raise UsageError(f"The environment's step returned {step!r:.60}. Return a trl_ext.ppo.Step with text.")
    numbers = {"reward": step.reward} | {name: value for name, value in step.metrics.items() if value is not None}
    for name, value in numbers.items():
        if not (isinstance(value, Real) or hasattr(value, "item")) or not math.isfinite(value):
            raise RewardError(f"The environment's {name} for {text[:40]!r} is {value!r:.40}. Give a finite number.")
    return step


def check_history(keeps_history: bool, is_encoder_decoder: bool) -> None:
    if keeps_history and is_encoder_decoder:
        raise UsageError(
            "An encoder-decoder model reads one observation a turn. Set keep_history to false.", option="keep_history"
        )
