"""Completing prompts with a policy, however it is sharded. Training, evaluation and `trl-ext predict` share this."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase, TrainingArguments
from trl.distributed import DistributedBackend

from trl_ext.data.chats import end_of_turn_id
from trl_ext.data.prompts import Prompt, PromptEncoder
from trl_ext.errors import UsageError
from trl_ext.generation.decoding import Decoding, check_token_ids
from trl_ext.generation.formats import ChatFormat
from trl_ext.generation.sampling import Samples, beam_search, can_batch_beams, sample
from trl_ext.generation.self_check import check_shortcuts
from trl_ext.generation.texts import text_decoder
from trl_ext.models.critic import CRITIC_PREFIX
from trl_ext.models.fast.layers import faster_products
from trl_ext.models.loading import Policy
from trl_ext.models.memory import SMALLER_MODEL, advising
from trl_ext.models.positions import decoder_start
from trl_ext.models.precision import casting_once
from trl_ext.models.ranks import on_any_rank
from trl_ext.models.weights import gathered_for_many_passes, kept_gathered

# The default bounds of a batch in sampling. Its cache grows with its tokens, and each step's logits with its rows.
_MOST_TOKENS, _MOST_ROWS = 2**18, 512


class Generator:
    """`wrapped` gives the policy on its device, inside any DDP or DeepSpeed wrapper that it has by then."""

    def __init__(
        self,
        policy: Policy,
        encoder: PromptEncoder,
        args: TrainingArguments,
        accelerator: Accelerator,
        wrapped: Callable[[], nn.Module] | None = None,
    ) -> None:
        self.policy, self.encoder, self.accelerator = policy, encoder, accelerator
        self.tokenizer = encoder.tokenizer
        self._args, self._wrapped = args, wrapped or (lambda: policy)
        self._is_ready = self.is_checked = False
        backend = DistributedBackend(accelerator)
        self._gathers_once = backend.is_zero3 and getattr(args, "ds3_gather_for_generation", True)
        self._is_fsdp = backend.is_fsdp
        # Even with whole weights, ZeRO-3 compares its ranks as a forward pass starts.
        self._steps_are_collective = backend.is_fsdp or backend.is_zero3
        if self.tokenizer.eos_token_id is None:
            raise UsageError("The tokenizer has no EOS token, so an output could never end. Give it one.")
        self._end_of_turn = end_of_turn_id(self.tokenizer) if self.tokenizer.chat_template else None
        self.vocabulary_size: int = policy.config.get_text_config(decoder=True).vocab_size
        stop_ids = self.stop_ids([])
        for name in ("generation_kwargs", "eval_generation_kwargs"):
            constraints = getattr(args, name, None) or {}
            check_token_ids(constraints, name, self.vocabulary_size)
            stop_ids += np.ravel(constraints.get("eos_token_id") or []).tolist()
            stop_ids += constraints.get("stop_token_ids") or []
        self.decode = text_decoder(self.tokenizer, stop_ids)
        self.format = ChatFormat(encoder, self.decode, stop_ids)

    def stop_ids(self, prompt: Prompt) -> list[int]:
        """The tokens that the model ends its reply to such a prompt with. The first is the one to learn."""
        declared = self.policy.generation_config.eos_token_id
        tokens = [None if isinstance(prompt, str) else self._end_of_turn, self.tokenizer.eos_token_id]
        tokens += declared if isinstance(declared, list) else [declared]
        return [token for token in dict.fromkeys(tokens) if token is not None]

    def fitted(self, decoding: Decoding, prompt: Prompt) -> Decoding:
        """`decoding` with this model's tokens, for such a prompt."""
        chosen = decoding.constraints.get("eos_token_id")
        stop_ids = self.stop_ids(prompt) if chosen is None else np.ravel(chosen).tolist()
        stop_ids += decoding.constraints.get("stop_token_ids") or []
        return replace(decoding, stop_ids=stop_ids, pad_id=self.tokenizer.pad_token_id, decode=self.decode)

    @contextmanager
    def ready(self) -> Iterator[None]:
        """Inside, the policy has whole weights, and is in evaluation mode and in the run's precision."""
        if self._is_ready:
            yield
            return
        engine, was_training, self._is_ready = self._wrapped(), self.policy.training, True
        own = (weight for name, weight in self.policy.named_parameters() if not name.startswith(CRITIC_PREFIX))
        try:
            with (
                advising("writing completions", self._memory_advice),
                gathered_for_many_passes(engine, own) if self._gathers_once else nullcontext(),
                kept_gathered(self.policy, self.accelerator) if self._is_fsdp else nullcontext(),
                torch.no_grad(),
                self.accelerator.autocast(),
                nullcontext() if self._steps_are_collective else casting_once(self.policy),
                faster_products(self.policy.eval()),
            ):
                yield
        finally:
            self._is_ready = False
            self.policy.train(was_training)

    @property
    def _memory_advice(self) -> str:
        sizes = "per_device_sampling_batch_size (in evaluation, per_device_eval_batch_size)"
        of_model = "set ds3_gather_for_generation to false" if self._gathers_once else SMALLER_MODEL
        return f"To need less, lower {sizes}, max_prompt_length or max_completion_length; or {of_model}."

    def on_any_rank(self, flag: Tensor | bool) -> bool:
        """`flag` on any of the ranks that have to keep in step."""
        return on_any_rank(self.accelerator, flag) if self._steps_are_collective else bool(flag)

    def check_once(self, prompt_ids: list[list[int]], has_turns: bool = False) -> None:
        """Hold the policy to its plain forward pass, on the first prompts that it reads."""
        if not self.is_checked:
            with self.ready():
                pad_id, device = self.tokenizer.pad_token_id, self.accelerator.device
                check_shortcuts(self.policy, prompt_ids, pad_id, device, self._in_step, has_turns)
            self.is_checked = True

    @property
    def _in_step(self) -> Callable[[Tensor], bool] | None:
        return self.on_any_rank if self._steps_are_collective else None

    def complete(
        self, prompt_ids: list[list[int]], decoding: Decoding, streams: Sequence[Sequence[int]], **options: Any
    ) -> Samples:
        """A row's random numbers come from the seed and its stream: the same whatever the batch or the ranks.

        `decoding` is `fitted`, and `options` are those of `sample`.
        """
        size, parts = self._batch_size(prompt_ids, decoding), list[Samples]()
        with self.ready():
            self.check_once(prompt_ids, "turn_cache" in options)
            if size < len(prompt_ids):  # the rows are split to save memory
                options.pop("turn_cache", None)
            while self.on_any_rank(size * len(parts) < len(prompt_ids)):
                # A rank with no rows left writes its first again, for the sake of the others.
                start = size * len(parts)
                rows = slice(start, start + size) if start < len(prompt_ids) else slice(1)
                parts.append(self._complete_batch(prompt_ids[rows], decoding, streams[rows], **options))
        return Samples.joined(parts[: math.ceil(len(prompt_ids) / size)])

    def _batch_size(self, prompt_ids: list[list[int]], decoding: Decoding) -> int:
        if decoding.num_beams > 1 and not can_batch_beams(self.policy):
            return 1
        fitting = _MOST_TOKENS // (max(map(len, prompt_ids)) + decoding.max_new_tokens)
        return getattr(self._args, "per_device_sampling_batch_size", None) or min(max(fitting, 1), _MOST_ROWS)

    def _complete_batch(
        self, prompt_ids: list[list[int]], decoding: Decoding, streams: Sequence[Sequence[int]], **options: Any
    ) -> Samples:
        device = self.accelerator.device
        if decoding.num_beams > 1:
            in_step = self._steps_are_collective and self.accelerator.num_processes > 1
            return beam_search(self.policy, prompt_ids, decoding, device, in_step)
        sources = [np.random.default_rng([self._args.seed, *stream]) for stream in streams]
        uniforms = np.stack([source.random(decoding.max_new_tokens, dtype=np.float32) for source in sources])
        on_device = torch.from_numpy(uniforms).to(device)
        return sample(self.policy, prompt_ids, decoding, on_device, on_any_rank=self._in_step, **options)


def target_ids(generator: Generator, row: Mapping[str, Any], text: str) -> list[int]:
    """Of a row's reference."""
    follows_text = isinstance(row["prompt"], str) and not generator.encoder.frame[-1][-1:].isspace()
    return written_ids(generator.policy, generator.tokenizer, text, generator.stop_ids(row["prompt"])[0], follows_text)


def written_ids(
    model: Policy, tokenizer: PreTrainedTokenizerBase, text: str, stop_id: int, follows_text: bool
) -> list[int]:
    """With the stop token. Where it `follows_text`, a causal model puts a space first."""
    if model.config.is_encoder_decoder:
        ids: list[int] = tokenizer(text_target=text, verbose=False)["input_ids"]
        if len(decoder_start(model)) > 1 and ids and ids[0] in tokenizer.all_special_ids:
            ids = ids[1:]  # BART's BOS or mBART's language, in whose place the forced token stands
    else:
        ids = tokenizer(" " * follows_text + text, add_special_tokens=False, verbose=False)["input_ids"]
    return ids if ids[-1:] == [stop_id] else [*ids, stop_id]
