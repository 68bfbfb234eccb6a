"""Evaluating a text trainer through the Examiner, and keeping the scores from before training."""

import itertools
import json
import logging
import random
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from datasets import Dataset

from trl_ext.data.files import fingerprint, with_row_numbers
from trl_ext.data.stored import read_json, write_json
from trl_ext.errors import UsageError, did_you_mean
from trl_ext.evaluation.examiner import Examination, Examiner
from trl_ext.generation.decoding import Decoding, check_token_ids
from trl_ext.rewards.managers import RewardInputs
from trl_ext.training.writing import WritingTrainer

logger = logging.getLogger(__name__)

_BEFORE_FILE = "before.json"
_BEFORE_VERSION = _PREDICTIONS_VERSION = 1
EVALUATION_STREAM = 2**32 - 1


@contextmanager
def _random_state_kept(device: torch.device) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)


class ExaminedTrainer(WritingTrainer):
    """A subclass sets `examiner`, and then calls `_check_evaluation`."""

    examiner: Examiner

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._before: dict[str, Examination] = {}
        self._latest: dict[str, Examination] = {}
        vocabulary_size = self.model.config.get_text_config(decoder=True).vocab_size
        for name in ("generation_kwargs", "eval_generation_kwargs"):
            check_token_ids(getattr(self.args, name, None), name, vocabulary_size)

    def _check_evaluation(self, further_metrics: Sequence[str] | None = ()) -> None:
        """Fail now, rather than at the first evaluation. `further_metrics` is None where they are not known yet."""
        if self.args.chat_template_kwargs and not self._may_see_chats():
            warnings.warn("chat_template_kwargs: no effect without prompts that are chats.", stacklevel=3)
        if isinstance(self.eval_dataset, dict):
            self.eval_dataset: Any = {key: self._checked(each, key) for key, each in self.eval_dataset.items()}
            prefixes = [f"{key}_" for key in self.eval_dataset]
        else:
            prefixes = [""]
            if self.eval_dataset is not None:
                self.eval_dataset = self._checked(self.eval_dataset, "eval_dataset")
        if further_metrics is None:
            return
        known = [prefix + name for prefix in prefixes for name in (*further_metrics, *self.examiner.metric_names)]
        if (wanted := self.args.metric_for_best_model) and wanted.removeprefix("eval_") not in known:
            raise UsageError(
                f'metric_for_best_model="{wanted}" is not measured.{did_you_mean(wanted, known)} '
                f"Choose one of: {', '.join(known)}."
            )

    def _may_see_chats(self) -> bool:
        """An environment, under which prompts may be empty, brings its own."""
        return self._prompt_encoder.may_be_empty or not isinstance(next(iter(self.train_dataset))["prompt"], str)

    def _checked(self, dataset: Any, name: str) -> Dataset:
        if not isinstance(dataset, Dataset) or len(dataset) == 0:
            raise UsageError(f"{name} must be a datasets.Dataset with rows in it; a stream cannot be paired by row.")
        self.examiner.check(dataset, name)
        return self._prompt_encoder.check(with_row_numbers(dataset), name)

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        """Complete every row once, with the `eval_*` settings, and log what the Examiner measures.

        The outputs go to `predictions/<prefix>-step-<N>.jsonl` in `output_dir`. Training is not affected.
        """
        if isinstance(eval_dataset, str):
            dataset = self.eval_dataset[eval_dataset]
        elif eval_dataset is None:
            dataset = self.eval_dataset
        else:
            dataset = eval_dataset if isinstance(eval_dataset, dict) else self._checked(eval_dataset, metric_key_prefix)
        if dataset is None:
            raise UsageError("There is nothing to evaluate. Pass an eval_dataset.")
        if isinstance(dataset, dict):
            parts = [self.evaluate(each, None, f"{metric_key_prefix}_{key}") for key, each in dataset.items()]
            return {name: value for part in parts for name, value in part.items()}
        start, was_training = time.perf_counter(), self.model.training
        with _random_state_kept(self.args.device):  # a user's reward or metric may draw random numbers
            examination = self._examine(dataset, metric_key_prefix)
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in examination.metrics.items()}
        metrics[f"{metric_key_prefix}_runtime"] = time.perf_counter() - start
        self.model.eval()  # TRL's `log` tells evaluation from training by this
        self.log(dict(metrics))
        self.model.train(was_training)
        self.control: Any = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def _eval_decoding(self) -> Decoding:
        args = self.args
        return self._decoding(
            args.eval_generation_kwargs,
            max_new_tokens=args.eval_max_completion_length or args.max_completion_length,
            temperature=args.eval_temperature,
            top_k=args.eval_top_k,
            top_p=args.eval_top_p,
            num_beams=args.eval_num_beams,
        )

    def _examine(self, dataset: Dataset, split: str) -> Examination:
        args = self.args
        # Every rank takes equally many rows; those past the end are repeats, and are left out of the result.
        share = -(-len(dataset) // args.world_size)
        places = [args.process_index + index * args.world_size for index in range(share)]
        rows = [dataset[place % len(dataset)] for place in places]
        records = self._examine_rows(rows, places, self._eval_decoding())
        gathered = dict(gather_object(list(zip(places, records, strict=True))))
        records = [gathered[place] for place in range(len(dataset))]
        self._write_predictions(records, split)
        self._latest[split] = self.examiner.summarize(records, self._weights_step, fingerprint(dataset))
        if self.state.global_step == 0:
            self._before[split] = self._latest[split]
        return self._latest[split]

    def _examine_rows(self, rows: list[dict[str, Any]], places: list[int], decoding: Decoding) -> list[dict[str, Any]]:
        """A record for each of this rank's rows, which stand at `places` in the data."""
        args, share = self.args, len(rows)
        prompt_ids = self._prompt_encoder.encode([row["prompt"] for row in rows])
        by_length = sorted(range(share), key=lambda index: -len(prompt_ids[index]))
        written: dict[int, list[int]] = {}
        with self._writing() as model:
            for start in range(0, share, args.per_device_eval_batch_size):
                batch = by_length[start : start + args.per_device_eval_batch_size]
                seeds = [(EVALUATION_STREAM, places[index]) for index in batch]
                samples = self._complete(model, [prompt_ids[index] for index in batch], decoding, seeds)
                written.update(zip(batch, samples.completion_ids, strict=True))
        completion_ids = [written[index] for index in range(share)]
        records = self._score_outputs(self._reward_inputs(rows, prompt_ids, completion_ids))
        for record, ids in zip(records, completion_ids, strict=True):
            record["scores"] |= {"length": len(ids), "cut_off": float(ids[-1] not in decoding.stop_ids)}
        return records

    def _score_outputs(self, outputs: RewardInputs) -> list[dict[str, Any]]:
        return self.examiner.score_rows(outputs)

    def _write_predictions(self, records: list[dict[str, Any]], split: str) -> None:
        if self.args.should_save:
            folder, name = Path(self.args.output_dir) / "predictions", f"{split}-step-{self._weights_step}"
            path, owns_folder = folder / f"{name}.jsonl", self.is_in_train or self.state.global_step > 0
            copies = (folder / f"{name}-{number}.jsonl" for number in itertools.count(2))
            while not owns_folder and path.exists() and path not in self._written:  # another run's
                path = next(copies)
            self._written.add(path)
            path.parent.mkdir(parents=True, exist_ok=True)
            lines = (json.dumps(r | {"format_version": _PREDICTIONS_VERSION}, ensure_ascii=False) for r in records)
            path.write_text("\n".join(lines) + "\n", encoding="utf-8")

    def _is_evaluated(self, split: str) -> bool:
        """Whether the latest evaluation of `split` saw the present weights."""
        return split in self._latest and self._latest[split].step == self._weights_step

    @property
    def _weights_step(self) -> int:
        """The step that the weights come from; once the best checkpoint is loaded, that one's."""
        is_best = self.args.load_best_model_at_end and self.state.best_model_checkpoint and not self.is_in_train
        return int(self.state.best_global_step if is_best else self.state.global_step)

    def comparison(self, split: str = "eval") -> dict[str, Any]:
        """The metrics of step 0 as "before", the latest as "after", and each paired 95% interval under "gain"."""
        if split not in self._latest:
            raise UsageError(f'Nothing was evaluated as "{split}" yet. Call evaluate first.')
        after, before = self._latest[split], self._before.get(split)
        if before is None or before.data != after.data:
            if before:
                logger.warning('"%s" has other rows than before training, so there is no gain to report.', split)
            return {"after": after.metrics}
        return {"before": before.metrics, "after": after.metrics, "gain": after.gains_since(before)}

    def _train_fingerprint(self) -> str | None:
        return fingerprint(self.train_dataset)

    def _save_run_state(self, folder: Path) -> None:
        if self.args.should_save:
            before = {split: examination.to_dict() for split, examination in self._before.items()}
            write_json(
                folder / _BEFORE_FILE,
                {"splits": before, "train_data": self._train_fingerprint()},
                _BEFORE_VERSION,
            )

    def _check_resumable(self, checkpoint: Path) -> None:
        super()._check_resumable(checkpoint)
        trained_on = read_json(checkpoint / _BEFORE_FILE, _BEFORE_VERSION)["train_data"]
        if trained_on != self._train_fingerprint() and not self.args.ignore_data_skip:
            raise UsageError(
                f"{checkpoint} was trained on other rows than these. Pass the data options of that run, or set "
                "ignore_data_skip to go on with the new data from its start."
            )

    def _load_run_state(self, folder: Path, same_world_size: bool) -> None:
        stored = read_json(folder / _BEFORE_FILE, _BEFORE_VERSION)["splits"]
        self._before = {split: Examination.from_dict(each) for split, each in stored.items()}
