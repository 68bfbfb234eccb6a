"""The base of the trainers that write text: completing prompts, however the model is sharded."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from trl.distributed import DistributedBackend
from trl.models import unwrap_model_for_generation

from trl_ext.data.prompts import PromptEncoder
from trl_ext.generation.decoding import Decoding
from trl_ext.generation.sampling import Samples, beam_search, sample
from trl_ext.generation.self_check import check_shortcuts
from trl_ext.models.fast.products import weights_first
from trl_ext.models.fast.shortcuts import switched_off
from trl_ext.models.loading import Policy
from trl_ext.models.weights import embeddings_hidden, is_partitioned
from trl_ext.rewards.managers import RewardInputs
from trl_ext.rewards.texts import Answer, as_completion
from trl_ext.training.ranks import on_any_rank
from trl_ext.training.run import RunTrainer


class WritingTrainer(RunTrainer):
    """Its `args` are `TextOptions`, and a subclass sets the two attributes below before it writes."""

    _prompt_encoder: PromptEncoder
    _stop_ids: list[int]
    _is_model_checked = False

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        needs_one_group = self.is_fsdp_enabled and self.model.config.is_encoder_decoder
        with embeddings_hidden(self.model) if needs_one_group else nullcontext():
            return super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)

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
            weights_first(model, switched_off(model)),
        ):
            yield model.eval()
        self.model.train(was_training)

    def _steps_are_collective(self) -> bool:
        """Whether each step of writing gathers weights, so that all ranks must take the same number."""
        backend = DistributedBackend(self.accelerator)
        return backend.is_fsdp or (backend.is_zero3 and not getattr(self.args, "ds3_gather_for_generation", True))

    def _in_step(self) -> Callable[[Tensor | bool], bool] | None:
        return partial(on_any_rank, self.accelerator) if self._steps_are_collective() else None

    def _check_model(self, model: Policy, prompt_ids: list[list[int]]) -> None:
        """On the first prompts that it reads, inside `_writing`."""
        if not self._is_model_checked:
            pad_id = self.processing_class.pad_token_id
            check_shortcuts(model, prompt_ids, pad_id, self.accelerator.device, self._in_step())
            self._is_model_checked = True

    def _complete(
        self, model: Policy, prompt_ids: list[list[int]], decoding: Decoding, seeds: Sequence[Sequence[int]], **how: Any
    ) -> Samples:
        """Each row's randomness comes from its own seed: the same whatever the batch, the rank or the world size."""
        self._check_model(model, prompt_ids)
        if decoding.num_beams > 1:
            return beam_search(model, prompt_ids, decoding, self.accelerator.device)
        streams = [np.random.default_rng([self.args.seed, *seed]) for seed in seeds]
        uniforms = np.stack([stream.random(decoding.max_new_tokens, dtype=np.float32) for stream in streams])
        on_device = torch.from_numpy(uniforms).to(self.accelerator.device)
        return sample(model, prompt_ids, decoding, on_device, on_any_rank=self._in_step(), **how)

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
