"""The other side of a conversation, for multi-turn PPO."""

import math
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Protocol

from datasets import Dataset, IterableDataset

from trl_ext.data.files import ROW_COLUMN
from trl_ext.data.messages import Message
from trl_ext.errors import RewardError, UsageError
from trl_ext.generation.awaiting import awaited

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


class Environments:
    """An environment for each row of a batch, with its answers checked. Without a factory, each ends after one turn."""

    def __init__(self, factory: Callable[[], Environment] | None) -> None:
        if not (factory is None or callable(factory)):
            raise UsageError(
                f"environment_factory is a {type(factory).__name__}. Pass its class, or a function that makes one."
            )
        self._factory = factory
        self._made = [factory()] if factory else []
        missing = [name for name in ("reset", "step") if factory and not hasattr(self._made[0], name)]
        if missing:
            raise UsageError(
                f"{type(self._made[0]).__name__} has no {missing[0]} method. An environment needs "
                "reset(seed, **row) and step(text); pass its methods as `tools` if the model is to call them."
            )

    def reset(self, rows: Sequence[Mapping[str, Any]], seeds: Sequence[int]) -> list[str]:
        """Each row's first observation."""
        if self._factory is None:
            return [""] * len(rows)
        self._made += [self._factory() for _ in range(len(rows) - len(self._made))]
        columns = [{name: row[name] for name in row if name != ROW_COLUMN} for row in rows]
        started = zip(self._made, seeds, columns, strict=False)
        observations = awaited([environment.reset(seed=seed, **row) for environment, seed, row in started])
        for observation in observations:
            if not isinstance(observation, str | None):
                raise UsageError(f"The environment's reset returned {observation!r:.60}. Return text, or None.")
        return [observation or "" for observation in observations]

    def step(self, texts: Mapping[int, str]) -> list[Step]:
        """`texts` holds what the policy wrote, by row."""
        if self._factory is None:
            return [THE_END] * len(texts)
        steps = awaited([self._made[index].step(text) for index, text in texts.items()])
        return [_checked(step, text) for step, text in zip(steps, texts.values(), strict=True)]


def _checked(step: Step, text: str) -> Step:
    if not isinstance(step, Step) or not isinstance(step.observation, str | list):
        raise UsageError(f"The environment's step returned {step!r:.60}. Return a trl_ext.ppo.Step with text.")
    numbers = {"reward": step.reward} | {name: value for name, value in step.metrics.items() if value is not None}
    for name, value in numbers.items():
        if not (isinstance(value, Real) or hasattr(value, "item")) or not math.isfinite(value):
            raise RewardError(f"The environment's {name} for {text[:40]!r} is {value!r:.40}. Give a finite number.")
    return step


def check_history(keeps_history: bool, is_encoder_decoder: bool) -> None:
    if keeps_history and is_encoder_decoder:
        raise UsageError("An encoder-decoder model reads one observation a turn. Set keep_history to false.")


def as_episode_rows(dataset: Dataset | IterableDataset, name: str) -> Dataset | IterableDataset:
    """Data for an environment, which needs no prompts."""
    columns: Collection[str] = dataset.column_names or next(iter(dataset), {})
    taken = [column for column in ("seed", "turns") if column in columns]
    if taken:
        raise UsageError(f'{name} has a column "{taken[0]}", a name that episodes need for themselves. Rename it.')
    if "prompt" in columns:
        return dataset
    if isinstance(dataset, Dataset):
        return dataset.add_column("prompt", [""] * len(dataset))
    return dataset.map(lambda _: {"prompt": ""})
