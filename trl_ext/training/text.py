"""The base of the trainers that write text: completing prompts, and evaluating through the Examiner."""

import itertools
import json
import logging
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from datasets import Dataset
from torch import Tensor
from transformers import PreTrainedTokenizerBase
from trl.distributed import DistributedBackend
from trl.models import unwrap_model_for_generation

from trl_ext.data.files import fingerprint, with_row_numbers
from trl_ext.data.prompts import PromptEncoder, split_template
from trl_ext.data.stored import read_json, write_json
from trl_ext.errors import UsageError, did_you_mean
from trl_ext.evaluation.examiner import Examination, Examiner
from trl_ext.models.decoding import Decoding
from trl_ext.models.loading import Policy, load_config, load_policy, load_tokenizer, max_positions
from trl_ext.models.sampling import Samples, beam_search, sample
from trl_ext.models.weights import embeddings_hidden, is_partitioned
from trl_ext.rewards.managers import RewardInputs
from trl_ext.rewards.texts import Answer, as_completion
from trl_ext.training.ranks import on_any_rank
from trl_ext.training.run import RunTrainer

logger = logging.getLogger(__name__)

_BEFORE_FILE = "before.json"
_BEFORE_VERSION = _PREDICTIONS_VERSION = 1
_OVERFLOW_IN_FP16 = ("t5", "mt5", "umt5", "longt5")
_EVALUATION_STREAM = 2**32 - 1


def load_model_and_tokenizer(
    model: str | Policy, tokenizer: Any, quantization_config: Any, args: Any
) -> tuple[Policy, PreTrainedTokenizerBase]:
    init_kwargs = dict(args.model_init_kwargs or {})
    if quantization_config is not None:
        init_kwargs |= {"quantization_config": quantization_config, "device_map": {"": args.device}}
    if isinstance(model, str):
        init_kwargs.setdefault("trust_remote_code", args.trust_remote_code)
        hub_options = {name: init_kwargs.get(name) for name in ("revision", "trust_remote_code")}
        if args.use_cpu and args.bf16 and load_config(model, **hub_options).is_encoder_decoder:
            init_kwargs.setdefault("attn_implementation", "eager")  # it samples almost twice as fast as SDPA there
        name, policy = model, load_policy(model, **init_kwargs)
    elif init_kwargs:
        raise UsageError("model_init_kwargs and quantization_config apply to a model id, and this model is loaded.")
    else:
        name, policy = model.config.name_or_path, model
    if (
        args.mixed_precision == "fp16" or policy.dtype == torch.float16
    ) and policy.config.model_type in _OVERFLOW_IN_FP16:
        raise UsageError(f"{type(policy).__name__} overflows in fp16. Use bf16, or float32.")
    if tokenizer is None:
        tokenizer = load_tokenizer(name, revision=init_kwargs.get("revision"), trust_remote_code=args.trust_remote_code)
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise UsageError(
            f"processing_class is a {type(tokenizer).__name__}, and only text is supported. Pass a tokenizer."
        )
    return policy, tokenizer


def build_prompt_encoder(args: Any, model: Policy, tokenizer: PreTrainedTokenizerBase) -> PromptEncoder:
    """An encoder whose limit also leaves the model room for the longest completion."""
    limit, positions = args.max_prompt_length, max_positions(model.config)
    new_tokens = max(args.max_completion_length, args.eval_max_completion_length or 0)
    if positions:
        if new_tokens >= positions:
            raise UsageError(f"The model has {positions} positions, too few for max_completion_length={new_tokens}.")
        room = positions if model.config.is_encoder_decoder else positions - new_tokens
        limit = min(limit or room, room)
    frame = split_template(args.prompt_template)
    return PromptEncoder(tokenizer, limit, args.truncation, frame, args.system_prompt, args.chat_template_kwargs or {})


@contextmanager
def random_state_kept(device: torch.device) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)


class TextTrainer(RunTrainer):
    """Its `args` are `TextOptions`, and a subclass sets the three attributes below before it evaluates."""

    examiner: Examiner
    _prompt_encoder: PromptEncoder
    _stop_ids: list[int]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._before: dict[str, Examination] = {}
        self._latest: dict[str, Examination] = {}

    def _check_evaluation(self, further_metrics: Sequence[str] = ()) -> None:
        """Fail now, rather than at the first evaluation."""
        if isinstance(self.eval_dataset, dict):
            self.eval_dataset: Any = {key: self._checked(each, key) for key, each in self.eval_dataset.items()}
            prefixes = [f"{key}_" for key in self.eval_dataset]
        else:
            prefixes = [""]
            if self.eval_dataset is not None:
                self.eval_dataset = self._checked(self.eval_dataset, "eval_dataset")
        known = [prefix + name for prefix in prefixes for name in (*further_metrics, *self.examiner.metric_names)]
        if (wanted := self.args.metric_for_best_model) and wanted.removeprefix("eval_") not in known:
            raise UsageError(
                f'metric_for_best_model="{wanted}" is not measured.{did_you_mean(wanted, known)} '
                f"Choose one of: {', '.join(known)}."
            )

    def _checked(self, dataset: Any, name: str) -> Dataset:
        if not isinstance(dataset, Dataset) or len(dataset) == 0:
            raise UsageError(f"{name} must be a datasets.Dataset with rows in it; a stream cannot be paired by row.")
        self.examiner.check(dataset, name)
        return self._prompt_encoder.check(with_row_numbers(dataset), name)

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        needs_one_group = self.is_fsdp_enabled and self.model.config.is_encoder_decoder
        with embeddings_hidden(self.model) if needs_one_group else nullcontext():
            return super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)

    # Writing

    @contextmanager
    def _writing(self) -> Iterator[Policy]:
        """The policy with whole weights, in evaluation mode and in the run's precision."""
        was_training = self.model.training
        if not (self.is_in_train or self.state.global_step or self.is_model_parallel or is_partitioned(self.model)):
            self._move_model_to_device(self.model, self.args.device)  # DeepSpeed and FSDP do so only in `train`
        with (
            unwrap_model_for_generation(
                self.model_wrapped,
                self.accelerator,
                gather_deepspeed3_params=getattr(self.args, "ds3_gather_for_generation", True),
                gradient_checkpointing_kwargs=self.args.activation_checkpointing_kwargs,
            ) as model,
            torch.no_grad(),
            self.accelerator.autocast(),
        ):
            yield model.eval()
        self.model.train(was_training)

    def _steps_are_collective(self) -> bool:
        """Whether each step of writing gathers weights, so that all ranks must take the same number."""
        backend = DistributedBackend(self.accelerator)
        return backend.is_fsdp or (backend.is_zero3 and not getattr(self.args, "ds3_gather_for_generation", True))

    def _complete(
        self, model: Policy, prompt_ids: list[list[int]], decoding: Decoding, seeds: Sequence[Sequence[int]], **how: Any
    ) -> Samples:
        """Each row's randomness comes from its own seed: the same whatever the batch, the rank or the world size."""
        if decoding.num_beams > 1:
            return beam_search(model, prompt_ids, decoding, self.accelerator.device)
        streams = [np.random.default_rng([self.args.seed, *seed]) for seed in seeds]
        uniforms = np.stack([stream.random(decoding.max_new_tokens, dtype=np.float32) for stream in streams])

        def anywhere(flag: Tensor) -> bool:
            return on_any_rank(self.accelerator, flag)

        in_step = anywhere if self._steps_are_collective() else None
        device = self.accelerator.device
        return sample(model, prompt_ids, decoding, torch.from_numpy(uniforms).to(device), on_any_rank=in_step, **how)

    def _decoding(self, constraints: dict[str, Any] | None, **settings: Any) -> Decoding:
        stops = (constraints or {}).get("eos_token_id")
        stops = self._stop_ids if stops is None else stops
        return Decoding(
            stop_ids=[stops] if isinstance(stops, int) else list(stops),
            pad_id=self.processing_class.pad_token_id,
            constraints=constraints or {},
            **settings,
        )

    def _reward_inputs(
        self, rows: Sequence[dict[str, Any]], prompt_ids: list[list[int]], completion_ids: list[list[int]]
    ) -> RewardInputs:
        tokenizer = self.processing_class
        texts = tokenizer.batch_decode(completion_ids, skip_special_tokens=True)
        return RewardInputs.of(
            rows,
            [as_completion(text, row["prompt"]) for text, row in zip(texts, rows, strict=True)],
            [Answer(tokenizer, *pair).text for pair in zip(prompt_ids, completion_ids, strict=True)],
            completion_ids=completion_ids,
            trainer_state=self.state,
        )

    # Evaluating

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
        with random_state_kept(self.args.device):  # a user's reward or metric may draw random numbers
            examination = self._examine(dataset, metric_key_prefix)
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in examination.metrics.items()}
        metrics[f"{metric_key_prefix}_runtime"] = time.perf_counter() - start
        self.model.eval()  # TRL's `log` tells evaluation from training by this
        self.log(dict(metrics))
        self.model.train(was_training)
        self.control: Any = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def _examine(self, dataset: Dataset, split: str) -> Examination:
        args = self.args
        decoding = self._decoding(
            args.eval_generation_kwargs,
            max_new_tokens=args.eval_max_completion_length or args.max_completion_length,
            temperature=args.eval_temperature,
            top_k=args.eval_top_k,
            top_p=args.eval_top_p,
            num_beams=args.eval_num_beams,
        )
        # Every rank takes equally many rows; those past the end are repeats, and are left out of the result.
        share = -(-len(dataset) // args.world_size)
        places = [args.process_index + index * args.world_size for index in range(share)]
        rows = [dataset[place % len(dataset)] for place in places]
        prompt_ids = self._prompt_encoder.encode([row["prompt"] for row in rows])
        by_length = sorted(range(share), key=lambda index: -len(prompt_ids[index]))
        written: dict[int, list[int]] = {}
        with self._writing() as model:
            for start in range(0, share, args.per_device_eval_batch_size):
                batch = by_length[start : start + args.per_device_eval_batch_size]
                seeds = [(_EVALUATION_STREAM, places[index]) for index in batch]
                samples = self._complete(model, [prompt_ids[index] for index in batch], decoding, seeds)
                written.update(zip(batch, samples.completion_ids, strict=True))
        completion_ids = [written[index] for index in range(share)]
        records = self._score_outputs(self._reward_inputs(rows, prompt_ids, completion_ids))
        for record, ids in zip(records, completion_ids, strict=True):
            record["scores"] |= {"length": len(ids), "cut_off": float(ids[-1] not in decoding.stop_ids)}
        gathered = dict(gather_object(list(zip(places, records, strict=True))))
        records = [gathered[place] for place in range(len(dataset))]
        self._write_predictions(records, split)
        self._latest[split] = self.examiner.summarize(records, self._weights_step, fingerprint(dataset))
        if self.state.global_step == 0:
            self._before[split] = self._latest[split]
        return self._latest[split]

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

    def _save_run_state(self, folder: Path) -> None:
        if self.args.should_save:
            before = {split: examination.to_dict() for split, examination in self._before.items()}
            write_json(
                folder / _BEFORE_FILE,
                {"splits": before, "train_data": fingerprint(self.train_dataset)},
                _BEFORE_VERSION,
            )

    def _check_resumable(self, checkpoint: Path) -> None:
        super()._check_resumable(checkpoint)
        trained_on = read_json(checkpoint / _BEFORE_FILE, _BEFORE_VERSION)["train_data"]
        if trained_on != fingerprint(self.train_dataset) and not self.args.ignore_data_skip:
            raise UsageError(
                f"{checkpoint} was trained on other rows than these. Pass the data options of that run, or set "
                "ignore_data_skip to go on with the new data from its start."
            )

    def _load_run_state(self, folder: Path, same_world_size: bool) -> None:
        stored = read_json(folder / _BEFORE_FILE, _BEFORE_VERSION)["splits"]
        self._before = {split: Examination.from_dict(each) for split, each in stored.items()}
