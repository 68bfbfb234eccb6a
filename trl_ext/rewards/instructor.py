"""Rewards that score each sentence of a completion."""

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Self

from trl.trainer.utils import get_callable_name

from trl_ext.data.prompts import Prompt
from trl_ext.errors import RewardError
from trl_ext.generation.awaiting import awaited
from trl_ext.generation.texts import Completion, as_completion, without_reasoning
from trl_ext.rewards.results import as_list, as_number
from trl_ext.rewards.sentences import find_repeats
from trl_ext.rewards.steps import Steps
from trl_ext.rewards.texts import RewardFunction, completion_text, select_rows

SentenceScores = Sequence[Sequence[float | None] | None]


@dataclass(frozen=True)
class Grade:
    """What one reward gave one completion."""

    total: float | None
    """None: the reward does not apply."""
    sentences: Sequence[str] = ()
    scores: Sequence[float] = ()
    ends: Sequence[int] = ()
    """The token on which each score is paid, where that is known without reading the text."""
    is_mean: bool = False
    """Each score was divided by the number of sentences."""
    is_lost: bool = False
    """The reward applies, but could not be had. The other rewards alone would mislead, so the row has no total."""


class Instructor(ABC):
    """A reward for each sentence. Subclasses define `score_sentences`.

    An instance is also an ordinary TRL reward function that returns each completion's total.
    """

    averages = False
    """Set it if each score is divided by the number of sentences. Under a `sentence_gamma` below 1, that is undone."""
    can_fork = True
    """False for a reward with a model on a device or an open connection, which a forked process cannot use."""
    __name__: str
    """What it logs under, if not its class's name."""
    _own_steps: Steps | None = None

    @abstractmethod
    def score_sentences(
        self, prompts: list[Prompt], sentences: list[list[str]], **columns: Any
    ) -> SentenceScores | Awaitable[SentenceScores]:
        """Score every sentence of a batch of completions.

        Args:
            prompts: Each completion's prompt, as text or as a chat.
            sentences: For each completion, the pieces from `split`.
            **columns: The data's other columns, with a cell for each completion, and TRL's other arguments.

        Returns:
            For each completion, a score for each sentence, or None if this reward does not apply.
        """

    def split(self, text: str) -> list[str]:
        """Split a completion into sentences. Override this for units of your own.

        Args:
            text: The completion, after any reasoning block.

        Returns:
            Pieces that join to exactly `text`, spaces included.
        """
        return (self._own_steps or Steps()).split(text)

    def split_by(self, unit: str = "sentence", *, separator: str | None = None) -> Self:
        """Choose this instructor's steps, whatever the trainer's `step_unit` and `step_separator` say.

        Args:
            unit: "sentence", "line" or "paragraph".
            separator: In place of a unit, the text that ends each step.

        Returns:
            This instructor.
        """
        self._own_steps = Steps(unit, separator)
        return self

    def __call__(self, prompts: list[Prompt], completions: list[Completion], **columns: Any) -> list[float | None]:
        """As a TRL reward function: the sum of each completion's scores, or None where this reward does not apply."""
        texts = [without_reasoning(completion_text(completion)) for completion in completions]
        (grades,) = awaited([grade_texts(self, prompts, texts, columns, Steps())])
        return [grade.total for grade in grades]


def split_texts(instructor: Instructor, texts: list[str], steps: Steps) -> list[list[str]]:
    """As the instructor splits them in a run whose options choose `steps`."""
    if steps != Steps() and instructor._own_steps is None:  # on a copy, since it may serve another run too
        instructor = copy.copy(instructor).split_by(steps.unit, separator=steps.separator)
    return [instructor.split(text) for text in texts]


def grade_texts(
    instructor: Instructor, prompts: list[Prompt], texts: list[str], columns: dict[str, Any], steps: Steps
) -> list[Grade] | Awaitable[list[Grade]]:
    """Totals and sentence scores, from one call of the instructor. If that is async, so is this."""
    name, sentences = get_callable_name(instructor), split_texts(instructor, texts, steps)
    if any("".join(pieces) != text for pieces, text in zip(sentences, texts, strict=True)):
        raise RewardError(f"{name}.split returned pieces that do not join to the text. Keep the spaces between them.")
    results = instructor.score_sentences(prompts, sentences, **columns)

    async def when_done(pending: Awaitable[SentenceScores]) -> list[Grade]:
        return _as_grades(await pending, sentences, name, instructor.averages)

    if inspect.isawaitable(results):
        return when_done(results)
    return _as_grades(results, sentences, name, instructor.averages)


def _as_grades(results: Any, sentences: list[list[str]], name: str, is_mean: bool) -> list[Grade]:
    grades = []
    for pieces, result in zip(sentences, as_list(results, name, len(sentences), "completions", "lists"), strict=True):
        if result is None:
            grades.append(Grade(None))
            continue
        scores = [as_number(score, name) or 0.0 for score in as_list(result, name, len(pieces), "sentences", "scores")]
        grades.append(Grade(sum(scores, 0.0), pieces, scores, is_mean=is_mean))
    return grades


class PrefixInstructor(Instructor):
    """Rewards each sentence with the change that it makes to the score of the text so far.

    Args:
        reward_func: A TRL reward function. It is called once a batch, on every prefix that ends with a sentence, and
            with `completion_ids=None`.
    """

    def __init__(self, reward_func: RewardFunction) -> None:
        self.reward_func = reward_func
        is_subclass = type(self) is not PrefixInstructor
        self.__name__ = type(self).__name__ if is_subclass else get_callable_name(reward_func)

    def split(self, text: str) -> list[str]:
        # An empty text has a score too; were it 0, saying nothing would escape a negative reward.
        return super().split(text) or [""]

    def score_sentences(
        self, prompts: list[Prompt], sentences: list[list[str]], **columns: Any
    ) -> list[list[float] | None]:
        rows = [row for row, pieces in enumerate(sentences) for _ in pieces]
        prefixes = [prefix for pieces in sentences for prefix in prefixes_of(pieces)]
        ends = list(accumulate(map(len, sentences)))
        arguments = select_rows(columns, rows, len(sentences)) | {"completion_ids": None}
        if log_extra := columns.get("log_extra"):
            arguments["log_extra"] = lambda name, values: log_extra(name, [values[end - 1] for end in ends])
        completions = [as_completion(prefix, prompts[row]) for prefix, row in zip(prefixes, rows, strict=True)]
        result = self.reward_func(prompts=[prompts[row] for row in rows], completions=completions, **arguments)
        name = get_callable_name(self.reward_func)
        totals = [as_number(total, name) for total in as_list(awaited([result])[0], name, len(prefixes), "texts")]
        by_row = [totals[start:end] for start, end in pairwise([0, *ends])]
        return [
            None if own and own[-1] is None else gains_of(pieces, own)
            for pieces, own in zip(sentences, by_row, strict=True)
        ]


def prefixes_of(sentences: list[str]) -> list[str]:
    """Each text that would have been, had the writer stopped after that sentence."""
    prefixes = list(accumulate(sentences))
    return [prefix.rstrip() for prefix in prefixes[:-1]] + prefixes[-1:]


def gains_of(sentences: list[str], totals: Sequence[float | None], references: Sequence[list[str]] = ()) -> list[float]:
    gains, previous = [], 0.0
    for total, is_repeat in zip(totals, find_repeats(sentences, references), strict=True):
        gain = 0.0 if total is None else total - previous
        gains.append(min(gain, 0.0) if is_repeat else gain)
        previous += gain
    return gains
