"""A run's rewards together: their names and weights, and where on the tokens each is paid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from trl.trainer.utils import get_callable_name

from trl_ext.data.files import require_column
from trl_ext.errors import UsageError
from trl_ext.generation.episodes import Episode
from trl_ext.generation.rollout import RewardInputs
from trl_ext.generation.texts import sentence_end_tokens
from trl_ext.rewards.instructor import Grade
from trl_ext.rewards.managers import Grading, ManagedReward, Manager, grade_together
from trl_ext.rewards.rubrics import read_rubric
from trl_ext.rewards.texts import RewardFunction


def distinct_names(functions: Sequence[RewardFunction]) -> list[str]:
    """Each function's name; a second of the same name gets `_2`."""
    names = [get_callable_name(function) for function in functions]
    return [
        f"{name}_{names[:index].count(name) + 1}" if name in names[:index] else name for index, name in enumerate(names)
    ]


def environment(turns: list[list[dict[str, Any]]], **_: Any) -> list[Grade]:
    """The environment's rewards as a reward function, which logs under this name."""
    grades = []
    for records in turns:
        rewards = [record["reward"] for record in records]
        ends = [count - 1 for count in accumulate(record["tokens"] for record in records)]
        grades.append(Grade(sum(rewards), [record["text"] + "\n" for record in records], rewards, ends))
    return grades


@dataclass(frozen=True)
class Gradebook:
    """What every reward gave every completion of a batch."""

    gradings: dict[str, Grading]
    weights: list[float]

    def per_function(self) -> Tensor:
        """`(batch, rewards)` totals before weighting, NaN where a reward does not apply."""
        columns = [[math.nan if g.total is None else g.total for g in each.grades] for each in self.gradings.values()]
        return torch.tensor(columns, dtype=torch.float32).T.contiguous()

    def totals(self) -> Tensor:
        """`(batch,)` weighted sums, NaN where no reward applies or one was lost."""
        weighted = self.per_function() * torch.tensor(self.weights)
        is_lost = torch.tensor([self._is_lost(row) for row in range(len(weighted))])
        return weighted.nansum(1).masked_fill(weighted.isnan().all(1) | is_lost, torch.nan)

    def _is_lost(self, row: int) -> bool:
        return any(grading.grades[row].is_lost for grading in self.gradings.values())

    def on_tokens(
        self, episodes: Sequence[Episode], width: int, sentence_credit: bool, undivided: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Weighted `(batch, width)` rewards, and the mask of the tokens that end a scored sentence.

        `undivided` is for credit that stops short of later sentences: a share of a mean would pay for having fewer.
        """
        rewards, ends = [[0.0] * width for _ in episodes], [[False] * width for _ in episodes]
        for grading, weight in zip(self.gradings.values(), self.weights, strict=True):
            for row, (grade, episode) in enumerate(zip(grading.grades, episodes, strict=True)):
                own = episode.own_positions
                if grade.total is None or not own:
                    continue
                if not (sentence_credit and grade.sentences):
                    rewards[row][own[-1]] += weight * grade.total
                    continue
                last_tokens = grade.ends or sentence_end_tokens(grade.sentences, episode.answer_up_to, len(own))
                scale = len(grade.sentences) if undivided and grade.is_mean else 1
                for token, score in zip(last_tokens, grade.scores, strict=True):
                    rewards[row][own[token]] += weight * scale * score
                    ends[row][own[token]] = True
        return torch.tensor(rewards), torch.tensor(ends)

    def scores_of(self, row: int) -> dict[str, float | None]:
        """One completion's total, each reward's where there are several, and what scorers gave beside."""
        totals = [each.grades[row].total for each in self.gradings.values()]
        weighted = [weight * total for weight, total in zip(self.weights, totals, strict=True) if total is not None]
        has_total = weighted and not self._is_lost(row)
        scores = {"reward": torch.tensor(weighted, dtype=torch.float32).sum().item() if has_total else None}
        if len(totals) > 1:
            scores |= {f"rewards/{name}": total for name, total in zip(self.gradings, totals, strict=True)}
        for name, grading in self.gradings.items():
            scores |= {f"rewards/{name}/{key}": value for key, value in grading.side_values[row].items()}
        return scores

    def sentence_rows(self, row: int) -> list[dict[str, Any]]:
        """One completion's sentences with their scores, instructor by instructor."""
        return [
            {"instructor": name, "sentence": sentence, "score": score}
            for name, grading in self.gradings.items()
            for sentence, score in zip(grading.grades[row].sentences, grading.grades[row].scores, strict=True)
        ]


class RewardSet:
    def __init__(self, functions: Sequence[RewardFunction], weights: Sequence[float] | None, manager: Manager) -> None:
        if strays := [function for function in functions if not callable(function)]:
            raise UsageError(f"{strays[0]!r} is no reward. Pass a function, an instructor, a reward model or its id.")
        self.weights = [1.0] * len(functions) if weights is None else [float(weight) for weight in weights]
        self.rewards = [
            ManagedReward(*pair, manager) for pair in zip(functions, distinct_names(functions), strict=True)
        ]
        if manager.name == "prime" and not any(reward.runs_in_pool for reward in self.rewards):
            raise UsageError(
                'reward_manager="prime" runs compute_score functions and instructors without a model, and none of the '
                'rewards is one. Use "naive".',
                option="reward_manager",
            )
        if manager.name == "batch" and not any(reward.is_batch_scorer for reward in self.rewards):
            raise UsageError(
                'reward_manager="batch" calls compute_score(data_sources, solution_strs, ground_truths, extra_infos), '
                'and none of the rewards has those arguments. Use "naive".',
                option="reward_manager",
            )

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def names(self) -> list[str]:
        return [reward.name for reward in self.rewards]

    def grade(self, inputs: RewardInputs) -> Gradebook:
        return Gradebook(dict(zip(self.names, grade_together(self.rewards, inputs), strict=True)), self.weights)

    def close(self) -> None:
        """Stop the worker processes; the next call starts new ones."""
        for reward in self.rewards:
            reward.close()

    def check_rows(self, rows: Any) -> None:
        """Refuse now what a reward would refuse only when it comes to that row."""
        for judge in filter(None, (reward.remote_judge for reward in self.rewards)):
            if judge.rubric_column and isinstance(rows, Dataset):
                require_column(rows, judge.rubric_column, "The data", "Give the judge a rubric, or another column.")
                for cell in rows[judge.rubric_column]:
                    read_rubric(cell, judge.rubric_column, judge.rubric)
