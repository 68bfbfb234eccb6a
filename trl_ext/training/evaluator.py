"""Evaluating a policy through the Examiner, and keeping the scores from before training."""

import itertools
import json
import logging
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias, cast

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from datasets import Dataset
from transformers import PreTrainedTokenizerBase, TrainerState
from transformers.trainer import TRAINER_STATE_NAME

from trl_ext.data.files import are_same_rows, fingerprint, with_row_numbers
from trl_ext.data.stored import read_json, write_json
from trl_ext.errors import UsageError, did_you_mean
from trl_ext.evaluation.examiner import Examiner
from trl_ext.evaluation.statistics import Examination
from trl_ext.evaluation.verdict import SIGNS, judge, junk_changes
from trl_ext.generation.collector import Collector, Stream
from trl_ext.generation.decoding import Decoding
from trl_ext.generation.environment import Environment, as_episode_rows
from trl_ext.generation.episodes import Episode, Row
from trl_ext.generation.generator import Generator
from trl_ext.generation.inputs import build_prompt_encoder, load_model_and_tokenizer
from trl_ext.generation.rollout import Rollout
from trl_ext.options.run import read_options
from trl_ext.options.text import TextOptions
from trl_ext.rewards.combined import RewardSet
from trl_ext.rewards.junk import looping_words
from trl_ext.training.run import RunTrainer
from trl_ext.training.setups import ENVIRONMENT, METRICS, REWARDS, Setup, affects, differences, digest, setup_of

logger = logging.getLogger(__name__)

EvalData: TypeAlias = Dataset | dict[str, Dataset] | None

_BEFORE_FILE = "before.json"
_BEFORE_VERSION = PREDICTIONS_VERSION = 1
_EVAL_ROWS = "the evaluation rows"
_STREAM = 2**32 - 1
_BATCHES_SORTED_TOGETHER = 16


class Evaluator:
    """`train_data` is a fingerprint of the training rows, which a resumed run must share."""

    def __init__(
        self,
        collector: Collector,
        args: TextOptions,
        examiner: Examiner | None = None,
        rewards: RewardSet | None = None,
        train_data: str | None = None,
        environment_factory: Callable[[], Environment] | None = None,
    ) -> None:
        self.examiner = examiner or Examiner()
        self.encoder = collector.generator.encoder
        self._collector, self._args, self._rewards, self._train_data = collector, args, rewards, train_data
        self._before: dict[str, Examination] = {}
        self._latest: dict[str, Examination] = {}
        self.written: set[Path] = set()
        self._before_setups: dict[str, Setup] = {}
        self._latest_setups: dict[str, Setup] = {}
        self._eval_data: dict[str, str | None] = {}
        """Fingerprints of the trainer's evaluation rows, by the prefix of their metrics."""
        self._changed_at: dict[str, int] = {}
        """For each part of the set-up, the step of the last resume that changed it."""
        self.has_other_rewards = False
        """Whether the rewards or the environment differ from those of the checkpoint that was loaded."""
        paid = [f"{each.name} [{digest(each.function)}]" for each in (rewards.rewards if rewards else [])]
        scorers = {REWARDS: ", ".join(paid), ENVIRONMENT: f"[{digest(environment_factory)}]"}
        scorers[METRICS] = digest(self.examiner)
        # Taken before any call changes their state, and from one rank, since all must agree on what has changed.
        self._scorers: Setup = gather_object([scorers])[0]

    def _setup(self) -> Setup:
        columns = {name: getattr(self.examiner, name) for name in ("reference_column", "document_column")}
        return setup_of(self._args.stored_options()) | columns | self._scorers

    # Before training

    def checked(self, dataset: Any, name: str) -> Any:
        """Rows that can be evaluated, or a dictionary of such."""
        if isinstance(dataset, dict):
            return {key: self.checked(each, key) for key, each in dataset.items()}
        if not isinstance(dataset, Dataset) or len(dataset) == 0:
            raise UsageError(f"{name} must be a datasets.Dataset with rows in it; a stream cannot be paired by row.")
        rows = as_episode_rows(dataset, name) if self._collector.has_environment else dataset
        self.examiner.check(rows, name)
        return self._collector.generator.encoder.check(with_row_numbers(rows), name)

    def for_trainer(self, eval_dataset: EvalData) -> EvalData:
        """`eval_dataset`, checked. Fails now, rather than at the first evaluation."""
        names = self._rewards.names if self._rewards else []
        metrics = ["reward"] * bool(names) + [f"rewards/{name}" for name in names if len(names) > 1]
        prefixes = [f"{key}_" for key in eval_dataset] if isinstance(eval_dataset, dict) else [""]
        known = [prefix + name for prefix in prefixes for name in (*metrics, *self.examiner.metric_names)]
        wanted = self._args.metric_for_best_model
        # An environment's own metrics are not known yet.
        if wanted and wanted.removeprefix("eval_") not in known and not self._collector.has_environment:
            raise UsageError(
                f'metric_for_best_model="{wanted}" is not measured.{did_you_mean(wanted, known)} '
                f"Choose one of: {', '.join(known)}."
            )
        if eval_dataset is None:
            return None
        checked = self.checked(eval_dataset, "eval_dataset")
        splits = checked.values() if isinstance(checked, dict) else [checked]
        self._eval_data = dict(zip(prefixes, map(fingerprint, splits), strict=True))
        return cast(EvalData, checked)

    # Evaluating

    def evaluate(self, trainer: RunTrainer, eval_dataset: EvalData | str, prefix: str) -> dict[str, float]:
        """What `Trainer.evaluate` promises: measure, log, and tell the callbacks."""
        if eval_dataset is None or isinstance(eval_dataset, str):
            dataset = trainer.eval_dataset[eval_dataset] if eval_dataset else trainer.eval_dataset
        else:
            dataset = self.checked(eval_dataset, prefix)
        if dataset is None:
            raise UsageError("There is nothing to evaluate. Pass an eval_dataset.")
        splits = {f"{prefix}_{key}": each for key, each in dataset.items()} if isinstance(dataset, dict) else None
        results: dict[str, float] = {}
        for split, rows in (splits or {prefix: dataset}).items():
            start = time.perf_counter()
            with _random_state_kept(self._args.device):  # a user's reward or metric may draw random numbers
                measured = self.examine(rows, split, trainer.state, trainer.weights_step, trainer.is_in_train)
            metrics = {f"{split}_{name}": value for name, value in measured.items()}
            if trainer.weights_step and split in self._before:
                metrics[f"{split}_verdict"] = self._review(split, trainer.weights_step)
            metrics[f"{split}_runtime"] = time.perf_counter() - start
            trainer.report_evaluation(metrics)
            results |= metrics
        best = self._args.metric_for_best_model or ""
        if trainer.is_in_train and best.endswith("reward"):  # no row may have one, and Trainer would raise unsaved
            results.setdefault(f"eval_{best.removeprefix('eval_')}", math.nan)
        return results

    def examine(
        self, dataset: Dataset, split: str, state: TrainerState, step: int = 0, is_in_train: bool = False
    ) -> dict[str, float]:
        """Measure the weights of `step` on `checked` rows, and write the outputs to `predictions/`."""
        args = self._args
        # Every rank takes equally many rows; those past the end are repeats, and are left out of the result.
        share = -(-len(dataset) // args.world_size)
        places = [args.process_index + index * args.world_size for index in range(share)]
        records = self.records(self.collect([dataset[place % len(dataset)] for place in places], places), state)
        gathered = dict(gather_object(list(zip(places, records, strict=True))))
        records = [gathered[place] for place in range(len(dataset))]
        if args.should_save:
            self.write_predictions(records, f"{split}-step-{step}", is_in_train or state.global_step > 0)
        self._latest[split] = self.examiner.summarize(records, step, fingerprint(dataset))
        self._latest_setups[split] = self._setup()
        if state.global_step == 0:
            self._before[split], self._before_setups[split] = self._latest[split], self._latest_setups[split]
        return self._latest[split].metrics

    def predict(self, dataset: Dataset, name: str) -> Iterator[str]:
        """The output for each row, in order and as it is ready. Messages call the rows `name`."""
        dataset, size = self.checked(dataset, name), _BATCHES_SORTED_TOGETHER * self._args.per_device_eval_batch_size
        for start in range(0, len(dataset), size):
            places = range(start, min(start + size, len(dataset)))
            yield from (each.answer for each in self.collect([dataset[place] for place in places], places).episodes)

    def collect(self, rows: list[Row], places: Sequence[int], decoding: Decoding | None = None) -> Rollout:
        """A row's place is its environment's seed, so that every run is evaluated on the same episodes."""
        collector, size = self._collector, self._args.per_device_eval_batch_size
        decoding = decoding or self._args.eval_decoding
        by_length = sorted(range(len(rows)), key=lambda index: -len(str(rows[index]["prompt"])))
        episodes: dict[int, Episode] = {}
        with collector.generator.ready():
            for start in range(0, len(rows), size):
                batch = by_length[start : start + size]
                own_places = [places[index] for index in batch]
                stream = Stream(_STREAM, own_places, own_places)
                rollout = collector.collect([rows[index] for index in batch], decoding, stream)
                episodes.update(zip(batch, rollout.episodes, strict=True))
        return Rollout([episodes[index] for index in range(len(rows))], collector.has_environment)

    def records(self, rollout: Rollout, state: TrainerState) -> list[dict[str, Any]]:
        inputs = rollout.reward_inputs(trainer_state=state)
        records = self.examiner.score_rows(inputs)
        grades = self._rewards.grade(inputs) if self._rewards else None
        paid = self._rewards.rewards if self._rewards else []
        wants_new_names = any(getattr(each.function, "allow_new_names", False) for each in paid)
        for index, (record, episode) in enumerate(zip(records, rollout.episodes, strict=True)):
            scores = record["scores"]
            if grades:
                scores |= grades.scores_of(index)
                record["sentences"] = grades.sentence_rows(index)
            if wants_new_names:
                del scores["invented"]
            scores["length"] = sum(episode.own_mask)
            if rollout.has_environment:
                record["turns"], scores["turns"] = episode.records, len(episode.turns)
                # To say a thing again in a later turn, or to call a tool again, is no loop.
                scores["loops"] = float(any(looping_words(turn.written.answer) for turn in episode.turns))
            scores["cut_off"] = float(episode.is_cut_off)
            taken = episode.metrics.keys() & (scores.keys() - {"turns"})
            if taken:
                raise UsageError(f'Evaluation reports "{taken.pop()}" itself. Rename that metric of the environment.')
            scores |= episode.metrics
        return records

    def write_predictions(self, records: list[dict[str, Any]], name: str, owns_folder: bool) -> None:
        folder = Path(self._args.output_dir) / "predictions"
        path, copies = folder / f"{name}.jsonl", (folder / f"{name}-{number}.jsonl" for number in itertools.count(2))
        while not owns_folder and path.exists() and path not in self.written:  # another run's
            path = next(copies)
        self.written.add(path)
        folder.mkdir(parents=True, exist_ok=True)
        lines = (json.dumps(each | {"format_version": PREDICTIONS_VERSION}, ensure_ascii=False) for each in records)
        path.write_text("\n".join(lines) + "\n", encoding="utf-8")

    # Before and after

    def has_seen(self, split: str, step: int) -> bool:
        """Whether the latest evaluation of `split` was of the weights of `step`."""
        return split in self._latest and self._latest[split].step == step

    def _review(self, split: str, step: int) -> float:
        """Warn of junk that has risen since the start, and give the verdict so far as a number."""
        comparison = self._compared(split)
        if self._args.process_index == 0:
            for change in junk_changes(comparison, 1).values():
                logger.warning('"%s" at step %d: %s', split, step, change)
        return SIGNS[judge(comparison).word]

    def comparison(self, split: str) -> dict[str, Any]:
        result = self._compared(split)
        if "not_compared" in result:
            logger.warning('"%s": %s', split, result["not_compared"])
        return result

    def _compared(self, split: str) -> dict[str, Any]:
        if split not in self._latest:
            raise UsageError(f'Nothing was evaluated as "{split}" yet. Call evaluate first.')
        after, before = self._latest[split], self._before.get(split)
        if before is None:
            return {"after": after.metrics}
        changes = differences(self._before_setups[split], self._latest_setups[split])
        if not are_same_rows(before.data, after.data):
            changes.append(_EVAL_ROWS)
        alike = {
            name: each
            for name, each in before.measurements.items()
            if not any(affects(change, name) for change in changes)
        }
        result: dict[str, Any] = {"after": after.metrics}
        if alike:
            paired = replace(before, measurements=alike)
            result = {"before": paired.metrics, **result, "gain": after.gains_since(paired)}
        left_out = [name for name in before.measurements if name not in alike]
        if left_out:
            result["not_compared"] = (
                f"No gain is given{' for ' + ', '.join(left_out) if alike else ''}, since {' and '.join(changes)} "
                "changed after the evaluation before training."
            )
        return result

    def first_comparable_step(self, metric: str) -> int:
        """The logged values of `metric` before this step measured something else."""
        names = [metric.removeprefix("eval_").removeprefix(prefix) for prefix in self._eval_data]
        steps = [step for change, step in self._changed_at.items() if any(affects(change, name) for name in names)]
        return max(steps, default=-1) + 1

    def save(self, folder: Path) -> None:
        if self._args.should_save:
            before = {split: examination.to_dict() for split, examination in self._before.items()}
            stored: dict[str, Any] = {"splits": before, "train_data": self._train_data}
            stored["before_setups"] = self._before_setups
            stored |= {"setup": self._setup() | {_EVAL_ROWS: self._eval_data}, "changed_at": self._changed_at}
            write_json(folder / _BEFORE_FILE, stored, _BEFORE_VERSION)

    def check_resumable(self, checkpoint: Path) -> None:
        trained_on = read_json(checkpoint / _BEFORE_FILE, _BEFORE_VERSION)["train_data"]
        if not are_same_rows(trained_on, self._train_data) and not self._args.ignore_data_skip:
            raise UsageError(
                f"{checkpoint} was trained on other rows than these. Pass the data options of that run, or set "
                "ignore_data_skip to go on with the new data from its start."
            )

    def load(self, folder: Path) -> None:
        stored, now = read_json(folder / _BEFORE_FILE, _BEFORE_VERSION), self._setup()
        self._before = {split: Examination.from_dict(each) for split, each in stored["splits"].items()}
        # An older checkpoint records its options alone; the rest is taken to be as it is now.
        then = stored.get("setup") or now | setup_of(read_options(folder))
        self._before_setups = stored.get("before_setups") or dict.fromkeys(self._before, then)
        changes = differences(then, now | {_EVAL_ROWS: self._eval_data})
        step = TrainerState.load_from_json(str(folder / TRAINER_STATE_NAME)).global_step
        self._changed_at = stored.get("changed_at", {}) | dict.fromkeys(changes, step)
        paying = [name for name in changes if name in (REWARDS, ENVIRONMENT)]
        self.has_other_rewards = bool(paying)
        for name in paying:
            logger.warning(
                "Resuming with a change of %s, from %s to %s. In brackets is a digest of code and settings.",
                *(name, then[name], now[name]),
            )


@contextmanager
def _random_state_kept(device: torch.device) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)


def load_evaluator(model: str, tokenizer: PreTrainedTokenizerBase, args: TextOptions) -> Evaluator:
    """For a saved model, with no trainer. It writes just as a run's own evaluation does."""
    policy, tokenizer = load_model_and_tokenizer(model, tokenizer, None, args)
    if not hasattr(policy, "hf_device_map"):
        policy.to(args.device)
    accelerator = Accelerator(mixed_precision=args.mixed_precision)
    generator = Generator(policy, build_prompt_encoder(args, policy, tokenizer), args, accelerator)
    return Evaluator(Collector(generator), args)
