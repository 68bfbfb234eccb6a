"""Having a policy write its outputs for some rows, and the Examiner measure them."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias, cast

import numpy as np
from accelerate import Accelerator
from accelerate.utils import gather_object
from datasets import Dataset
from transformers import PreTrainedTokenizerBase, TrainerState

from trl_ext.data.documents import Documents, documents_of, numbered
from trl_ext.data.files import fingerprint, with_row_numbers
from trl_ext.data.prompts import prompt_text, whole_text
from trl_ext.errors import UsageError
from trl_ext.evaluation.examiner import Examiner
from trl_ext.evaluation.statistics import Examination, pass_at_names
from trl_ext.generation.collector import Collector, Stream
from trl_ext.generation.decoding import Decoding
from trl_ext.generation.episodes import Episode, Row
from trl_ext.generation.generator import Generator
from trl_ext.generation.inputs import build_prompt_encoder, load_model_and_tokenizer
from trl_ext.generation.rollout import Rollout
from trl_ext.options.text import TextOptions
from trl_ext.rewards.combined import RewardSet
from trl_ext.rewards.junk import looping_words
from trl_ext.rewards.texts import get_documents
from trl_ext.training.summarizing import as_prompts

EvalData: TypeAlias = Dataset | dict[str, Dataset] | None

PREDICTIONS_VERSION = 1
_STREAM = 2**32 - 1
_BATCHES_SORTED_TOGETHER = 16


class Evaluator:
    def __init__(
        self,
        collector: Collector,
        args: TextOptions,
        examiner: Examiner | None = None,
        rewards: RewardSet | None = None,
    ) -> None:
        self.examiner = examiner or Examiner()
        self.encoder = collector.generator.encoder
        self._collector, self._args, self.rewards = collector, args, rewards
        self.written: set[Path] = set()
        self._samples: int = getattr(args, "num_generations_eval", None) or 1
        names = rewards.names if rewards else []
        self._reward_names = ["reward"] * bool(names) + [f"rewards/{name}" for name in names if len(names) > 1]

    def checked(self, dataset: Any, name: str) -> Any:
        """Rows that can be evaluated, or a dictionary of such."""
        if isinstance(dataset, dict):
            return {key: self.checked(each, key) for key, each in dataset.items()}
        if not isinstance(dataset, Dataset) or len(dataset) == 0:
            raise UsageError(f"{name} must be a datasets.Dataset with rows in it; a stream cannot be paired by row.")
        rows = self._collector.environments.as_rows(dataset, name) if self._collector.has_environment else dataset
        rows = as_prompts(rows, name, self._collector.generator.tokenizer)
        self.examiner.check(rows, name)
        if self.rewards:
            self.rewards.check_rows(rows)
        return self._collector.generator.encoder.check(with_row_numbers(rows), name)

    def for_trainer(self, eval_dataset: EvalData) -> EvalData:
        """`eval_dataset`, checked. Fails now, rather than at the first evaluation."""
        metrics = [*self._reward_names, *pass_at_names(self._reward_names, self._samples)]
        prefixes = [f"{key}_" for key in eval_dataset] if isinstance(eval_dataset, dict) else [""]
        known = [prefix + name for prefix in prefixes for name in (*metrics, *self.examiner.metric_names)]
        # An environment's own metrics are not known yet, but none is a loss.
        if not self._collector.has_environment or self._args.metric_for_best_model in ("loss", "eval_loss"):
            self._args.check_best_metric(known)
        return None if eval_dataset is None else cast(EvalData, self.checked(eval_dataset, "eval_dataset"))

    def documents(self, rows: Any) -> Documents:
        """Empty for a stream, or for episodes, whose environment makes each one differ."""
        if not isinstance(rows, Dataset) or self._collector.has_environment:
            return np.array([], dtype=np.int64)
        return documents_of(rows, [name for name in rows.column_names if f"{{{name}}}" in "".join(self.encoder.frame)])

    def examination(self, records: list[dict[str, Any]], rows: Dataset, step: int) -> Examination:
        """`records` has one for each row; or with several samples, all rows' first, then all rows' second."""
        count, data = len(records) // self._samples, fingerprint(rows)
        samples = [
            self.examiner.summarize(records[at : at + count], step, data) for at in range(0, len(records), count)
        ]
        measured = samples[0] if len(samples) == 1 else Examination.of_samples(samples, self._reward_names)
        return replace(measured, documents=numbered(self.documents(rows)).tolist(), records=records)

    def examine(self, dataset: Dataset, name: str, state: TrainerState, owns_folder: bool = False) -> Examination:
        """Measure the weights of `state`'s step on `checked` rows, and write the outputs to `predictions/`."""
        args = self._args
        # Every rank takes equally many rows; those past the end are repeats, and are left out of the result.
        share = -(-len(dataset) // args.world_size)
        places = [args.process_index + index * args.world_size for index in range(share)]
        rows, records = [dataset[place % len(dataset)] for place in places], []
        # TRL's environments are scored by their state, which the next batch resets.
        size = args.per_device_eval_batch_size if self._collector.environments.classes else share
        for sample in range(self._samples):
            own: list[dict[str, Any]] = []
            for part in (slice(start, start + size) for start in range(0, share, size)):
                own += self.records(self.collect(rows[part], places[part], sample=sample), state)
            gathered = dict(gather_object(list(zip(places, own, strict=True))))
            records += [gathered[place] for place in range(len(dataset))]
        if args.should_save:
            self.write_predictions(records, f"{name}-step-{state.global_step}", owns_folder)
        return self.examination(records, dataset, state.global_step)

    def predict(self, dataset: Dataset, name: str) -> Iterator[str]:
        """The output for each row, in order and as it is ready. Messages call the rows `name`."""
        dataset, size = self.checked(dataset, name), _BATCHES_SORTED_TOGETHER * self._args.per_device_eval_batch_size
        for start in range(0, len(dataset), size):
            places = range(start, min(start + size, len(dataset)))
            yield from (each.answer for each in self.collect([dataset[place] for place in places], places).episodes)

    def collect(
        self, rows: list[Row], places: Sequence[int], decoding: Decoding | None = None, sample: int = 0
    ) -> Rollout:
        """A row's place is its environment's seed, so that every run is evaluated on the same episodes."""
        collector, size = self._collector, self._args.per_device_eval_batch_size
        decoding = decoding or self._args.eval_decoding
        by_length = sorted(range(len(rows)), key=lambda index: -len(str(rows[index]["prompt"])))
        episodes: dict[int, Episode] = {}
        environments: dict[int, Any] = {}
        with collector.generator.ready():
            for start in range(0, len(rows), size):
                batch = by_length[start : start + size]
                own_places = [places[index] for index in batch]
                stream = Stream(_STREAM - sample, own_places, own_places)
                rollout = collector.collect([rows[index] for index in batch], decoding, stream)
                episodes.update(zip(batch, rollout.episodes, strict=True))
                environments.update(zip(batch, rollout.environments or (), strict=False))
        in_order = [environments[index] for index in sorted(environments)]
        return Rollout(
            [episodes[index] for index in range(len(rows))], collector.has_environment, environments=in_order
        )

    def records(self, rollout: Rollout, state: TrainerState) -> list[dict[str, Any]]:
        inputs = rollout.reward_inputs(trainer_state=state)
        records = self.examiner.score_rows(inputs)
        grades = self.rewards.grade(inputs) if self.rewards else None
        paid = self.rewards.rewards if self.rewards else []
        wants_new_names = any(getattr(each.function, "allow_new_names", False) for each in paid)
        for index, (record, episode) in enumerate(zip(records, rollout.episodes, strict=True)):
            scores, record["prompt"] = record["scores"], whole_text(episode.row["prompt"])
            if grades:
                scores |= grades.scores_of(index)
                record["sentences"] = grades.sentence_rows(index)
            if wants_new_names:
                scores.pop("invented", None)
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
        owners = (self.examiner, *(each.function for each in paid))
        readers: list[Any] = [getattr(owner, "checker", owner) for owner in owners]
        if checker := next((each for each in readers if getattr(each, "is_calibrated", False)), None):
            documents = get_documents(inputs.prompts, inputs.columns, checker.document_column, checker)
            for record, document in zip(records, documents, strict=True):
                record["unsupported"] = checker.unsupported(prompt_text(document), record["prediction"])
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


def load_evaluator(model: str, tokenizer: PreTrainedTokenizerBase, args: TextOptions) -> Evaluator:
    """For a saved model, with no trainer. It writes just as a run's own evaluation does."""
    policy, tokenizer = load_model_and_tokenizer(model, tokenizer, None, args)
    if not hasattr(policy, "hf_device_map"):
        policy.to(args.device)
    accelerator = Accelerator(mixed_precision=args.mixed_precision)
    generator = Generator(policy, build_prompt_encoder(args, policy, tokenizer), args, accelerator)
    return Evaluator(Collector(generator), args)
