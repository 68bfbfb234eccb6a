"""An episode: what the policy wrote for one row, in turns. A plain completion is an episode of one turn."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from trl_ext.generation.environment import THE_END, Observation, Step
from trl_ext.generation.texts import Completion, Written, as_completion

Row = dict[str, Any]


@dataclass(frozen=True)
class Turn:
    written: Written
    has_stopped: bool
    """Whether the policy ended it, and not the limit on its length."""
    observation: Observation = ""
    """What the environment said before it."""
    step: Step = THE_END
    """What the environment said after it."""


@dataclass
class Episode:
    row: Row
    prompt_ids: list[int]
    completion_ids: list[int] = field(default_factory=list)
    """The turns as they were sampled, and between them what the policy read."""
    own_mask: list[int] = field(default_factory=list)
    """1 for each of `completion_ids` that the policy wrote."""
    turns: list[Turn] = field(default_factory=list)
    has_tools: bool = False

    def add(self, turn: Turn, read_before: Sequence[int] = ()) -> None:
        self.completion_ids += [*read_before, *turn.written.ids]
        self.own_mask += [0] * len(read_before) + [1] * len(turn.written.ids)
        self.turns.append(turn)

    @property
    def own_positions(self) -> list[int]:
        return [position for position, is_own in enumerate(self.own_mask) if is_own]

    @property
    def is_cut_off(self) -> bool:
        return not (self.turns[-1].step.done and all(turn.has_stopped for turn in self.turns))

    @property
    def text(self) -> str:
        """The policy's turns, one a line."""
        return "\n".join(turn.written.text for turn in self.turns)

    @property
    def answer(self) -> str:
        """`text` without its reasoning; with tools, the last turn's. This is what instructors score."""
        return "\n".join(turn.written.answer for turn in self.turns[self._first_to_answer :])

    @property
    def _first_to_answer(self) -> int:
        return len(self.turns) - 1 if self.has_tools else 0

    def answer_up_to(self, count: int) -> str:
        """The part of `answer` that the policy's first `count` tokens write."""
        starts = accumulate((len(turn.written.ids) for turn in self.turns), initial=0)
        turns = list(zip(self.turns, starts, strict=False))[self._first_to_answer :]
        return "\n".join(turn.written.answer_up_to(count - start) for turn, start in turns if start < count)

    @property
    def tool_replies(self) -> str | None:
        """What the tools returned, without their errors, which may quote the policy."""
        replies = (reply for turn in self.turns[:-1] for reply in turn.step.details.get("tool_replies", ()))
        return "\n\n".join(replies) if self.has_tools else None

    @property
    def completion(self) -> Completion:
        """As TRL hands it to a reward function. With tools that is every message, up to the policy's last."""
        said, prompt = [turn.written.message for turn in self.turns], self.row["prompt"]
        if isinstance(prompt, str) or (len(said) > 1 and isinstance(self.turns[0].step.observation, str)):
            return as_completion("\n".join(message["content"] for message in said), prompt)
        heard = [turn.observation if isinstance(turn.observation, list) else [] for turn in self.turns]
        return [message for before, own in zip(heard, said, strict=True) for message in (*before, own)]

    @property
    def metrics(self) -> dict[str, float | None]:
        reported = {name: value for turn in self.turns for name, value in turn.step.metrics.items()}
        return {name: None if value is None else float(value) for name, value in reported.items()}

    @property
    def records(self) -> list[dict[str, Any]]:
        """The turns as plain values, for rewards and for predictions."""
        return [
            {"observation": turn.observation, "text": turn.written.answer, "tokens": len(turn.written.ids)}
            | {"reward": float(turn.step.reward), "details": dict(turn.step.details)}
            for turn in self.turns
        ]
