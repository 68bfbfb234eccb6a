"""Playing episodes side by side: the policy writes one turn for all of them at once."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from numbers import Real
from typing import Any

from trl_ext.data.files import ROW_COLUMN
from trl_ext.data.prompts import Prompt, PromptEncoder
from trl_ext.errors import RewardError, UsageError
from trl_ext.ppo.environment import Environment, Step
from trl_ext.rewards.instructor import Grade
from trl_ext.rewards.texts import Answer

Writer = Callable[[list[list[int]], list[int], int], list[list[int]]]
"""Completes token lists, given the rows that they belong to and the number of the turn."""


@dataclass(frozen=True)
class Turn:
    observation: str
    """What the environment said before this turn."""
    answer: Answer
    ids: list[int]
    step: Step


@dataclass
class Episode:
    prompt_ids: list[int]
    completion_ids: list[int] = field(default_factory=list)
    """The turns as they were sampled, and between them what the policy read."""
    own_mask: list[int] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)

    def extend(self, ids: list[int], is_own: bool) -> None:
        self.completion_ids += ids
        self.own_mask += [int(is_own)] * len(ids)

    def is_cut_off(self, stop_ids: Sequence[int]) -> bool:
        return not self.turns[-1].step.done or any(turn.ids[-1] not in stop_ids for turn in self.turns)

    @property
    def metrics(self) -> dict[str, float | None]:
        reported = {name: value for turn in self.turns for name, value in turn.step.metrics.items()}
        return {name: None if value is None else float(value) for name, value in reported.items()}

    @property
    def records(self) -> list[dict[str, Any]]:
        """The turns as plain values, for rewards and for predictions."""
        return [
            {"observation": turn.observation, "text": turn.answer.text, "tokens": len(turn.ids)}
            | {"reward": float(turn.step.reward), "details": dict(turn.step.details)}
            for turn in self.turns
        ]

    # To instructors an episode is an `Answer`: the policy's turns, one a line.

    @property
    def text(self) -> str:
        return "\n".join(turn.answer.text for turn in self.turns)

    def decode_first(self, count: int) -> str:
        starts = accumulate((len(turn.ids) for turn in self.turns), initial=0)
        begun = [(turn, start) for turn, start in zip(self.turns, starts, strict=False) if start < count]
        return "\n".join(turn.answer.decode_first(count - start) for turn, start in begun)


def environment(turns: list[list[dict[str, Any]]], **_: Any) -> list[Grade]:
    """The environment's rewards as a reward function, which logs under this name."""
    grades = []
    for records in turns:
        rewards = [record["reward"] for record in records]
        ends = [count - 1 for count in accumulate(record["tokens"] for record in records)]
        grades.append(Grade(sum(rewards), [record["text"] + "\n" for record in records], rewards, ends))
    return grades


class EpisodePlayer:
    def __init__(
        self, factory: Callable[[], Environment], encoder: PromptEncoder, max_turns: int, keep_history: bool
    ) -> None:
        self._factory, self._encoder, self._max_turns, self._keep_history = factory, encoder, max_turns, keep_history
        if not callable(factory):
            raise UsageError(
                f"environment_factory is a {type(factory).__name__}. Pass its class, or a function that makes one."
            )
        self._environments = [factory()]
        if missing := [name for name in ("reset", "step") if not hasattr(self._environments[0], name)]:
            raise UsageError(
                f"{type(self._environments[0]).__name__} has no {missing[0]} method. An environment needs "
                "reset(seed, **row) and step(text); TRL's tool-calling environments are not supported."
            )

    def play(
        self,
        rows: Sequence[dict[str, Any]],
        seeds: Sequence[int],
        write: Writer,
        on_any_rank: Callable[[bool], bool] | None = None,
    ) -> list[Episode]:
        """Pass `on_any_rank` when writing is a collective: then all ranks write the same number of turns."""
        self._environments += [self._factory() for _ in range(len(rows) - len(self._environments))]
        heard = {index: self._reset(index, *pair) for index, pair in enumerate(zip(rows, seeds, strict=True))}
        unread = self._as_prompts(rows, heard)
        episodes = [Episode(ids) for ids in unread.values()]
        contexts = unread
        for number in range(self._max_turns):
            if not (on_any_rank or bool)(bool(contexts)):
                break
            if not contexts:
                write([episodes[0].prompt_ids], [0], number)  # for the other ranks' sake
                continue
            written = write(list(contexts.values()), list(contexts), number)
            for (index, context), ids in zip(contexts.items(), written, strict=True):
                answer = Answer(self._encoder.tokenizer, context, ids)
                turn = Turn(heard.pop(index), answer, ids, self._step(index, answer.text))
                episodes[index].extend(unread[index] if number else [], is_own=False)
                episodes[index].extend(ids, is_own=True)
                episodes[index].turns.append(turn)
                if not turn.step.done and number + 1 < self._max_turns:
                    heard[index] = turn.step.observation
            if self._keep_history:
                unread, contexts = self._after_history(rows, episodes, heard)
            else:
                unread = contexts = self._as_prompts(rows, heard)
        return episodes

    def _reset(self, index: int, row: dict[str, Any], seed: int) -> str:
        columns = {name: value for name, value in row.items() if name != ROW_COLUMN}
        observation = self._environments[index].reset(seed=seed, **columns)
        if not isinstance(observation, str | None):
            raise UsageError(f"The environment's reset returned {observation!r:.60}. Return text, or None.")
        return observation or ""

    def _step(self, index: int, text: str) -> Step:
        step = self._environments[index].step(text)
        if not isinstance(step, Step) or not isinstance(step.observation, str):
            raise UsageError(f"The environment's step returned {step!r:.60}. Return a trl_ext.ppo.Step with text.")
        numbers = {"reward": step.reward} | {name: value for name, value in step.metrics.items() if value is not None}
        for name, value in numbers.items():
            if not (isinstance(value, Real) or hasattr(value, "item")) or not math.isfinite(value):
                raise RewardError(f"The environment's {name} for {text[:40]!r} is {value!r:.40}. Give a finite number.")
        return step

    def _as_prompts(self, rows: Sequence[dict[str, Any]], heard: dict[int, str]) -> dict[int, list[int]]:
        prompts = [_with_observation(rows[index]["prompt"], text) for index, text in heard.items()]
        encoded = self._encoder.encode(prompts) if prompts else []
        if not all(encoded):
            raise UsageError('The policy has nothing to read. Return an observation, or give the data a "prompt".')
        return dict(zip(heard, encoded, strict=True))

    def _after_history(
        self, rows: Sequence[dict[str, Any]], episodes: list[Episode], heard: dict[int, str]
    ) -> tuple[dict[int, list[int]], dict[int, list[int]]]:
        """Each observation's tokens, and all that is read with it. An episode that has outgrown the limit ends."""
        unread, contexts = {}, {}
        for index, text in heard.items():
            episode = episodes[index]
            unread[index] = self._encoder.encode_reply(rows[index]["prompt"], episode.completion_ids[-1], text)
            context = episode.prompt_ids + episode.completion_ids + unread[index]
            if len(context) <= (self._encoder.max_length or math.inf):
                contexts[index] = context
        return unread, contexts


def _with_observation(prompt: Prompt, observation: str) -> Prompt:
    if isinstance(prompt, str):
        return prompt + observation
    if prompt[-1]["role"] == "user":
        return [*prompt[:-1], prompt[-1] | {"content": prompt[-1]["content"] + observation}]
    return [*prompt, {"role": "user", "content": observation}] if observation else prompt
