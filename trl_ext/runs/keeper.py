"""The keeper of the best: every candidate's weights and scores, with the start among them.

A resumed run scores its candidates again, so whatever has changed since (rows, rewards, decoding), like meets like.
"""

import logging
import math
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError
from transformers import TrainerCallback, TrainingArguments

from trl_ext.data.stored import read_json, write_json
from trl_ext.errors import UsageError
from trl_ext.evaluation.statistics import Examination
from trl_ext.runs.checkpoints import find_flaw
from trl_ext.runs.output_folder import list_models
from trl_ext.runs.restoring import has_weights
from trl_ext.runs.resuming import changes_since

if TYPE_CHECKING:
    from trl_ext.training.judged import JudgedTrainer

logger = logging.getLogger(__name__)

_START_FILE, _START_VERSION = "before.json", 1
_OF_TRAINER = {spec.name for spec in fields(TrainingArguments)}


class Keeper(TrainerCallback):
    """Every rank has one, and makes the same calls."""

    def __init__(self, trainer: "JudgedTrainer") -> None:
        self._trainer = trainer
        self.before: dict[str, Examination] = {}
        """Of the start, by split."""
        self.scores: dict[int, Examination] = {}
        """Of the best and the latest, by step, on the split that decides."""
        self._steps: set[int] = set()
        self._spared: set[int] = set()
        """Candidates that were best by another measure, which may be the right one: set aside, not deleted."""
        self.best: int | None = None
        self.checkpoint: Path | None = None
        """The one that the run goes on from."""

    @property
    def keeps_best(self) -> bool:
        return bool(self._trainer.args.keep_model == "best" and self.best is not None)

    @property
    def best_folder(self) -> Path | None:
        return self.where(self.best) if self.keeps_best else None

    @property
    def tries(self) -> int:
        """How many trained models the kept one was chosen among."""
        return max(len(self._evaluated_steps() - {0}), 1) if self.keeps_best else 1

    def _evaluated_steps(self) -> set[int]:
        prefix, history = f"{self._trainer.criterion[0]}_", self._trainer.state.log_history
        return {log["step"] for log in history if any(name.startswith(prefix) for name in log)} | self._steps

    # A run's start

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        trainer, self.scores, self.best = self._trainer, {}, None
        self._steps, self._spared = set(), set()
        if self.checkpoint:
            self._score_again(self.checkpoint)
            return
        if trainer.compares_with_start and (trainer.eval_dataset is not None or trainer.args.save_strategy != "no"):
            self.store()
        if trainer.eval_dataset is not None and not trainer.args.eval_on_start:
            trainer.evaluate()

    def _score_again(self, checkpoint: Path) -> None:
        trainer, run, now = self._trainer, checkpoint.parent, self._trainer.state.global_step
        is_scored, is_elsewhere = trainer.eval_dataset is not None, run.resolve() != trainer.folder.path.resolve()
        steps = {*list_models(run), trainer.state.best_global_step or 0} if is_scored or is_elsewhere else ()
        earlier = {step: source for step in sorted(steps) if step < now and (source := _weights_in(run, step))}
        self.before = {} if _weights_in(run, 0) else _stored_start(checkpoint)
        trainer.accelerator.wait_for_everyone()  # every rank has looked before one writes
        try:
            for step, source in earlier.items():
                if _can_take(trainer, source, step):
                    if step == 0 and is_elsewhere:
                        self.store()
                    if is_scored:
                        self._reconsider(trainer.examine_all())
        finally:
            if earlier:
                trainer.take_weights(checkpoint, now)
        if is_scored and (now in self._evaluated_steps() or now in steps):
            examined = trainer.examine_all()
            if 0 not in earlier:
                self._drop_what_has_changed(examined)
            self._reconsider(examined)
        elif 0 not in earlier and changes_since(checkpoint, trainer.args).keys() - _OF_TRAINER:
            self.before = {}
        self._spared |= earlier.keys() - {self.best}

    def _reconsider(self, examined: dict[str, Examination]) -> None:
        split, metric = self._trainer.criterion
        if metric in self._changed_metrics(examined[split]):
            self._spared.add(examined[split].step)
        self.consider(examined, prunes=False)

    def _changed_metrics(self, examination: Examination) -> set[str]:
        """Those that no longer give what the log has for these weights."""
        state, split = self._trainer.state, self._trainer.criterion[0]
        logged = ChainMap(*(log for log in state.log_history if log["step"] == examination.step))
        return {
            name
            for name, value in examination.metrics.items()
            if not math.isclose(value, logged.get(f"{split}_{name}", math.nan), rel_tol=1e-5, abs_tol=1e-6)
        }

    def _drop_what_has_changed(self, examined: dict[str, Examination]) -> None:
        """Without the start's weights, its stored scores count only for metrics that still give what the log has."""
        changed = self._changed_metrics(examined[self._trainer.criterion[0]])
        for before in self.before.values():
            for name in changed:
                before.measurements.pop(name, None)

    def save(self, checkpoint: Path, trained_on: str | None) -> None:
        splits = {split: examination.to_dict() for split, examination in self.before.items()}
        write_json(checkpoint / _START_FILE, {"splits": splits, "train_data": trained_on}, _START_VERSION)

    # Choosing

    def consider(self, examined: dict[str, Examination], prunes: bool = True) -> None:
        """Take note of an evaluation of the present weights, and store them if they are the best so far."""
        trainer, step, state = self._trainer, self._trainer.weights_step, self._trainer.state
        split, metric = trainer.criterion
        self.scores[step] = examined[split]
        self._steps.add(step)
        self.best = self._choose(step)
        self.scores = {each: self.scores[each] for each in self.scores.keys() & {self.best, step}}
        if self.best == step and self.keeps_best:
            self.store()
        if self.best is not None:  # for EarlyStoppingCallback, and whoever else reads Trainer's state
            state.best_global_step, state.best_metric = self.best, self.scores[self.best].metrics[metric]
            state.best_model_checkpoint = str(where) if (where := self.where(self.best)) else None
        if prunes and trainer.args.save_strategy == "no":
            self.on_save()

    def _choose(self, present: int) -> int | None:
        """Of equals, the latest."""
        sign = -1 if self._trainer.args.greater_is_better is False else 1
        worths = {step: sign * self._worth(self.scores[step]) for step in self.scores.keys() & {self.best, present}}
        known = [(worth, step) for step, worth in worths.items() if not math.isnan(worth)]
        return max(known)[1] if known else None

    def _worth(self, examination: Examination) -> float:
        """NaN for no candidate. Where rows lack a score, means would cover different rows, so gains are compared."""
        trainer = self._trainer
        split, metric = trainer.criterion
        if not (trainer.is_eligible(examination) if examination.step else trainer.compares_with_start):
            return math.nan
        start = self.start(split, examination) if trainer.compares_with_start else None
        if start and metric in start.metrics and metric in examination.metrics:
            return examination.gain_over(start, metric).mean
        return examination.metrics.get(metric, math.nan)

    def start(self, split: str, other: Examination) -> Examination | None:
        """The start's examination, if it is of the same rows as `other`."""
        before = self.before.get(split)
        return before if before and before.can_pair(other) else None

    def on_save(self, *_: Any, **__: Any) -> None:
        """Not before: a run that goes on from the previous checkpoint needs the best of that time."""
        if self.keeps_best:
            self._trainer.folder.drop_candidates(self._steps - {0, self.best}, self._spared)

    def take_best(self) -> None:
        """Once the last step is evaluated. Its weights stay on disk."""
        trainer, source = self._trainer, self.best_folder
        self.on_save()
        if source and self.best is not None and self.best != trainer.weights_step:
            self.stored()
            trainer.take_weights(source, self.best)
            trainer.state.best_model_checkpoint = str(source)

    # Weights

    def where(self, step: int | None) -> Path | None:
        return None if step is None else _weights_in(self._trainer.folder.path, step)

    def store(self) -> None:
        trainer = self._trainer
        is_there = trainer.weights_step in list_models(trainer.folder.path)
        trainer.accelerator.wait_for_everyone()
        if not is_there:
            with trainer.folder.adding_candidate(trainer.weights_step) as draft:
                trainer.write_model(draft)
        trainer.accelerator.wait_for_everyone()

    def stored(self) -> Path | None:
        """Where the present weights are on disk. None under a sharding that saves them in checkpoints alone."""
        if not self.where(self._trainer.weights_step):
            self.store()
        return self.where(self._trainer.weights_step)

    @contextmanager
    def visiting_start(self, run: Path | None = None) -> Iterator[bool]:
        """Inside, the model has the weights that this run or the one in `run` began with, if this gives True."""
        trainer, step = self._trainer, self._trainer.weights_step
        if not ((start := _weights_in(run or trainer.folder.path, 0)) and (home := self.stored())):
            yield False
            return
        try:
            trainer.take_weights(start, 0)
            yield True
        finally:
            trainer.take_weights(home, step)


def _can_take(trainer: "JudgedTrainer", source: Path, step: int) -> bool:
    try:
        trainer.take_weights(source, step)
    except (UsageError, SafetensorError) as error:
        logger.warning("Passing over %s, which is damaged: %s", source, error)
        return False
    return True


def _weights_in(run: Path, step: int) -> Path | None:
    model, checkpoint = list_models(run).get(step), run / f"checkpoint-{step}"
    if model and has_weights(model):
        return model
    return checkpoint if checkpoint.is_dir() and not find_flaw(checkpoint) else None


def _stored_start(checkpoint: Path) -> dict[str, Examination]:
    if not (checkpoint / _START_FILE).exists():
        return {}
    splits = read_json(checkpoint / _START_FILE, _START_VERSION)["splits"]
    return {split: Examination.from_dict(each) for split, each in splits.items()}


def stored_training_rows(checkpoint: Path) -> str | None:
    """Their fingerprint."""
    return read_json(checkpoint / _START_FILE, _START_VERSION)["train_data"]
