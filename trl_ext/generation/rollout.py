"""A rank's episodes, and the form in which rewards get them."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from trl_ext.data.files import ROW_COLUMN
from trl_ext.data.prompts import Prompt
from trl_ext.generation.episodes import Episode, Row
from trl_ext.generation.sampling import Samples
from trl_ext.generation.texts import Completion, as_completion

_RESERVED = ("prompts", "completions", "completion_ids", "sentences")  # arguments of rewards


@dataclass(frozen=True)
class RewardInputs:
    """Completions to score, one entry a row."""

    prompts: list[Prompt]
    completions: list[Completion]
    answers: list[str]
    """The completions' texts after any reasoning block, for instructors."""
    rows: list[int]
    """Where each prompt stands in its data set, for messages."""
    columns: dict[str, Any]

    @classmethod
    def of(cls, rows: Sequence[Row], completions: Sequence[Completion], answers: list[str], **extra: Any) -> Self:
        """From data rows, and `extra` arguments such as `completion_ids` and `trainer_state`."""
        clashes = [name for name in _RESERVED if name in rows[0]]
        if clashes:
            warnings.warn(
                f'The column "{clashes[0]}" does not reach the rewards, which have an argument of that name.',
                stacklevel=1,
            )
        names = [name for name in rows[0] if name not in (*_RESERVED, "prompt", ROW_COLUMN)]
        columns = {name: [row.get(name) for row in rows] for name in names}
        discard = dict.fromkeys(("log_metric", "log_extra"), lambda *_, **__: None)
        numbers = [row.get(ROW_COLUMN, index) for index, row in enumerate(rows)]
        prompts = [row["prompt"] for row in rows]
        return cls(prompts, list(map(as_completion, completions, prompts)), answers, numbers, columns | discard | extra)


@dataclass(frozen=True)
class Rollout:
    episodes: list[Episode]
    has_environment: bool = False
    samples: Samples = field(default_factory=lambda: Samples([]))
    """What sampling gave beside the tokens, where each episode has one turn."""
    environments: list[Any] | None = None
    """Each episode's environment of TRL's kind. It holds that episode's state until the next batch starts."""

    def reward_inputs(self, **extra: Any) -> RewardInputs:
        """Rewards see what the policy wrote; and what an environment said, under `turns`."""
        episodes = self.episodes
        if self.has_environment:
            extra["turns"] = [episode.records for episode in episodes]
        if any(episode.has_tools for episode in episodes):
            extra["tool_replies"] = [episode.tool_replies for episode in episodes]
        if self.environments:
            extra["environments"] = self.environments
        return RewardInputs.of(
            [episode.row for episode in episodes],
            [episode.completion for episode in episodes],
            [episode.answer for episode in episodes],
            completion_ids=[[token for turn in episode.turns for token in turn.written.ids] for episode in episodes],
            **extra,
        )
