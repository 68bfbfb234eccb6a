"""Reward managers: how each kind of reward is called, and what happens when a call fails."""

import asyncio
import inspect
import logging
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from typing import Any

import torch

from trl_ext.data.prompts import Prompt
from trl_ext.errors import RewardError, UsageError, name_rows, worded
from trl_ext.generation.awaiting import awaited
from trl_ext.generation.rollout import RewardInputs
from trl_ext.models.memory import advising
from trl_ext.rewards.instructor import Grade, Instructor, grade_texts
from trl_ext.rewards.pool import WorkerPool
from trl_ext.rewards.remote_judge import RemoteJudgeInstructor
from trl_ext.rewards.results import as_list, as_number
from trl_ext.rewards.steps import Steps
from trl_ext.rewards.texts import RewardFunction, completion_text, select_rows

logger = logging.getLogger(__name__)

MANAGERS = ("naive", "prime", "dapo", "batch")
_LARGEST_REWARD = 3e38  # finite in float32
_MEMORY_ADVICE = (
    "To need less, give its model a smaller batch_size or max_length (--reward_max_length), or set "
    "dtype (--reward_dtype) to bfloat16; or score fewer completions at a time in your own function. Checkpoints are "
    "kept: add resume_from_checkpoint=auto."
)


@dataclass(frozen=True, kw_only=True)
class Manager:
    name: str = "naive"
    workers: int | None = None
    timeout: float = 60.0
    default: float | None = None
    """What a row gets when its scorer fails; None stops the run."""
    steps: Steps = field(default_factory=Steps)


@dataclass(frozen=True)
class Grading:
    grades: list[Grade]
    side_values: list[dict[str, float]]
    """For each row, the numbers that a scorer returned beside "score"; and where failing is allowed, "failures"."""


class ManagedReward:
    """An instructor, a verl scorer or a TRL reward function, behind one checked call."""

    def __init__(self, function: RewardFunction, name: str, manager: Manager) -> None:
        self.function, self.name, self._manager = function, name, manager
        parameters = _parameter_names(function)
        self.is_batch_scorer = "solution_strs" in parameters
        self.is_row_scorer = "solution_str" in parameters
        is_scorer = self.is_batch_scorer or self.is_row_scorer
        self._takes_ground_truth = is_scorer and bool({"ground_truth", "ground_truths"} & parameters)
        if self.is_batch_scorer and manager.name != "batch":
            raise UsageError(
                f'{name} takes solution_strs, a whole batch. Set reward_manager="batch".', option="reward_manager"
            )
        self.remote_judge = function if isinstance(function, RemoteJudgeInstructor) else None
        self._pool = None
        if manager.name == "prime" and (self.is_row_scorer or _can_fork(function)):
            workers = manager.workers or max((os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)
            call = _score_in_worker if self.is_row_scorer else partial(_grade_in_worker, manager.steps)
            self._pool = WorkerPool(partial(call, function), workers, manager.timeout)

    @property
    def runs_in_pool(self) -> bool:
        return self._pool is not None

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    def grade(self, inputs: RewardInputs) -> Grading:
        return grade_together([self], inputs)[0]

    def start(self, inputs: RewardInputs) -> list[Any]:
        """Call it, for each row or once for all. Each call gives a result, an exception, or something to await."""
        if self._takes_ground_truth and not {"reward_model", "ground_truth"} & inputs.columns.keys():
            lack = 'the data has no column "ground_truth" or "reward_model" (--answer_column names another)'
            warnings.warn(f"{self.name} gets None as its ground truth: {worded(lack)}.", stacklevel=1)
        if self.is_row_scorer:
            calls = [(arguments,) for arguments in _scorer_arguments(inputs)]
            if self._pool:
                return self._pool.map(calls)
            return [self._attempt(_call_scorer, self.function, *call) for call in calls]
        if self._pool:
            return self._pooled_grades(self._pool, inputs)
        return [self._attempt(self._call_on_all, inputs)]

    def finish(self, inputs: RewardInputs, results: list[Any]) -> Grading:
        """Check what the calls of `start` gave in the end."""
        for result in results:  # of async calls and of workers
            self._raise_if_out_of_memory(result)
        grades, failures, side_values = [], [], []
        outcomes = results if self.is_row_scorer or self._pool else self._by_row(results[0], inputs)
        for row, outcome in zip(inputs.rows, outcomes, strict=True):
            side = {}
            if isinstance(outcome, dict) and "score" in outcome:
                side = {
                    key: float(value) for key, value in outcome.items() if key != "score" and isinstance(value, Real)
                }
                outcome = outcome["score"]
            grade = self._as_grade(outcome, row)
            if self._manager.default is not None:
                side["failures"] = float(isinstance(grade, BaseException))
            if isinstance(grade, BaseException):
                failures.append((row, grade))
                grade = Grade(self._manager.default)
            elif self.remote_judge:
                side["unscored"] = float(grade.total is None)
                if grade.total is None:
                    default = None if self.remote_judge.has_given_up else self._manager.default
                    grade = Grade(default, is_lost=default is None)
            side_values.append(side)
            grades.append(grade)
        if failures:
            self._report(failures)
        return Grading(grades, side_values)

    def _attempt(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            self._raise_if_out_of_memory(error)
            return error

    def _raise_if_out_of_memory(self, result: Any) -> None:
        """That is no fault of a row. Paid `reward_on_error`, it would teach the policy whatever fills less memory."""
        if isinstance(result, torch.OutOfMemoryError):
            with advising(f"scoring with {self.name}", _MEMORY_ADVICE):
                raise result

    def _as_grade(self, outcome: Any, row: int) -> Grade | BaseException:
        """An exception is a failure of this row, which may be forgiven. A wrong type is a mistake in the code."""
        if isinstance(outcome, UsageError) and isinstance(self.function, Instructor):  # from a worker
            raise outcome
        if isinstance(outcome, BaseException):
            return outcome
        name = f"On row {row} (counting from 0), {self.name}"
        grade = outcome if isinstance(outcome, Grade) else Grade(as_number(outcome, name))
        if not all(abs(number) < _LARGEST_REWARD for number in (grade.total or 0.0, *grade.scores)):
            return RewardError(f"it returned {grade.total}; a reward is finite, or None where it does not apply")
        return grade

    def _report(self, failures: list[tuple[int, BaseException]]) -> None:
        rows, error = name_rows(list(dict.fromkeys(row for row, _ in failures))), failures[0][1]
        cause = str(error) if isinstance(error, RewardError) else f"{type(error).__name__}: {error}"
        message = f"The reward {self.name} failed on {rows} (counting from 0): {cause.rstrip('.')}."
        logger.warning("rewards/%s/failures: %d", self.name, len(failures))
        if self._manager.default is None:
            raise RewardError(f"{message} Mend it, or set reward_on_error to a score for such rows.") from error
        logger.warning("%s The score is %g there.", message, self._manager.default)

    def _by_row(self, result: Any, inputs: RewardInputs) -> list[Any]:
        """For each row, its part of one call's result, or the exception that the call raised."""
        if isinstance(result, UsageError):
            raise result
        if not isinstance(result, BaseException):
            return as_list(result, self.name, len(inputs.rows), "completions")
        if self._manager.default is not None:
            return [result] * len(inputs.rows)
        result.add_note(f"Raised by the reward {self.name}, on rows {sorted(set(inputs.rows))} (counting from 0).")
        raise result

    def _call_on_all(self, inputs: RewardInputs) -> Any:
        if isinstance(self.function, Instructor):
            return grade_texts(self.function, inputs.prompts, inputs.answers, inputs.columns, self._manager.steps)
        if self.is_batch_scorer:
            rows = _scorer_arguments(inputs)
            return _call_scorer(self.function, {f"{key}s": [row[key] for row in rows] for key in rows[0]})
        return self.function(prompts=inputs.prompts, completions=inputs.completions, **inputs.columns)

    def _pooled_grades(self, pool: WorkerPool, inputs: RewardInputs) -> list[Any]:
        """One row a call. What an instructor logs in a worker is logged again here."""
        count, columns = len(inputs.rows), dict(inputs.columns)
        log_metric, log_extra = columns.pop("log_metric"), columns.pop("log_extra")
        if columns.get("trainer_state"):
            columns["trainer_state"] = replace(columns["trainer_state"], log_history=[])
        calls = [(inputs.prompts[row], inputs.answers[row], select_rows(columns, [row], count)) for row in range(count)]
        results: list[Any] = [(each, [], {}) if isinstance(each, BaseException) else each for each in pool.map(calls)]
        for metric in (metric for _, metrics, _ in results for metric in metrics):
            log_metric(*metric)
        for name in {name for _, _, extras in results for name in extras}:
            log_extra(name, [extras.get(name, [None])[0] for _, _, extras in results])
        return [outcome for outcome, _, _ in results]


def grade_together(rewards: Sequence[ManagedReward], inputs: RewardInputs) -> list[Grading]:
    """The plain rewards run in turn, and then all async calls of all rewards side by side."""
    started = [reward.start(inputs) for reward in rewards]
    calls = [call for each in started for call in each]
    results = iter(awaited([_settled(calls)])[0] if any(map(inspect.isawaitable, calls)) else calls)
    return [reward.finish(inputs, [next(results) for _ in own]) for reward, own in zip(rewards, started, strict=True)]


async def _settled(calls: list[Any]) -> list[Any]:
    """Each call's result, or the exception that ended it."""
    waiting = [call if inspect.isawaitable(call) else asyncio.sleep(0, call) for call in calls]
    return await asyncio.gather(*waiting, return_exceptions=True)


def overlong_penalty(max_length: int, buffer_length: int, factor: float) -> RewardFunction:
    """DAPO's reward: 0 until the last `buffer_length` tokens of the limit, then down to `-factor` at the limit."""

    def overlong(completion_ids: Sequence[Sequence[int]], **_: Any) -> list[float]:
        return [min(0.0, -(len(ids) - max_length + buffer_length) / buffer_length * factor) for ids in completion_ids]

    return overlong


def _parameter_names(function: Callable[..., Any]) -> set[str]:
    try:
        return set(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return set()


def _can_fork(function: RewardFunction) -> bool:
    inner = getattr(function, "reward_func", function)
    return isinstance(function, Instructor) and function.can_fork and getattr(inner, "can_fork", True)


def _scorer_arguments(inputs: RewardInputs) -> list[dict[str, Any]]:
    """verl's arguments for each row, from its Parquet layout or from a flat `ground_truth` column."""
    absent = [None] * len(inputs.rows)
    if "reward_model" in inputs.columns:
        truths = [(cell or {}).get("ground_truth") for cell in inputs.columns["reward_model"]]
    else:
        truths = inputs.columns.get("ground_truth", absent)
    sources, extras = (inputs.columns.get(column, absent) for column in ("data_source", "extra_info"))
    return [
        {"data_source": source, "solution_str": completion_text(text), "ground_truth": truth, "extra_info": extra or {}}
        for source, text, truth, extra in zip(sources, inputs.completions, truths, extras, strict=True)
    ]


def _call_scorer(function: RewardFunction, arguments: dict[str, Any]) -> Any:
    """Pass only what the scorer names: many of verl's take just `solution_str` and `ground_truth`."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return function(**{key: value for key, value in arguments.items() if takes_all or key in parameters})


def _score_in_worker(function: RewardFunction, arguments: dict[str, Any]) -> Any:
    return awaited([_call_scorer(function, arguments)])[0]


def _grade_in_worker(
    steps: Steps, instructor: Any, prompt: Prompt, answer: str, columns: dict[str, Any]
) -> tuple[Grade, list[tuple[str, float]], dict[str, list[Any]]]:
    metrics: list[tuple[str, float]] = []
    extras: dict[str, list[Any]] = {}
    loggers = {"log_metric": lambda name, value: metrics.append((name, value)), "log_extra": extras.__setitem__}
    (grades,) = awaited([grade_texts(instructor, [prompt], [answer], columns | loggers, steps)])
    return grades[0], metrics, extras
