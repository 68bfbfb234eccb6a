"""A model part-way through a batch of sequences, which gives the logits of each row's next token."""

from contextlib import nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.modeling_outputs import BaseModelOutput

from trl_ext.models.fast.caches import SharedCrossAttention, make_room
from trl_ext.models.fast.encoders import encode_by_length
from trl_ext.models.fast.packing import takes_prepared_mask
from trl_ext.models.fast.shortcuts import Shortcut, uses
from trl_ext.models.loading import Policy
from trl_ext.models.positions import decoder_start, position_ids, rope_threshold
from trl_ext.models.scoring import accepts, logits_and_states, padded_right, without_adapter_wrapper


class Reader(Protocol):
    def step(self, tokens: Tensor | None) -> Tensor:
        """Read one more token a row (None: the prompts), and give a `(batch, vocabulary)` tensor for the next."""

    def keep(self, rows: Tensor) -> None:
        """Go on with these rows alone; a row may be named several times."""


def open_reader(
    model: Policy, prompt_ids: Tensor, prompt_mask: Tensor, *, in_chunks: bool = False, cache: Any = None
) -> "_UncachedReader | _CachedReader":
    """For prompts padded on the left.

    `in_chunks` lets an encoder take several passes, which ranks that gather weights together could not agree on.
    `cache` has read the prompts' first columns.
    """
    if not uses(model, Shortcut.CACHE):
        return _UncachedReader(model, prompt_ids, prompt_mask)
    return _CachedReader(model, prompt_ids, prompt_mask, in_chunks and uses(model, Shortcut.ENCODER_CHUNKS), cache)


class _UncachedReader:
    """Reads the whole text again at every step, as scoring does."""

    states: Tensor
    encoder_states: Tensor | None = None
    cache = None

    def __init__(self, model: Policy, prompt_ids: Tensor, prompt_mask: Tensor) -> None:
        self._model, self._prompt_ids, self._mask, self._written = model, prompt_ids, prompt_mask, prompt_ids[:, :0]

    def step(self, tokens: Tensor | None) -> Tensor:
        if tokens is not None:
            self._written = torch.cat([self._written, tokens[:, None]], dim=1)
        ids = pad(self._written, (0, 1))  # a completion's last token is predicted, and never read
        batch = {
            "prompt_ids": self._prompt_ids,
            "prompt_mask": self._mask,
            "completion_ids": ids,
            "completion_mask": torch.ones_like(ids),
            "policy_mask": pad(torch.zeros_like(self._written), (0, 1), value=1),
        }
        logits, self.states = logits_and_states(self._model, self._model, batch)
        return logits.float()

    def keep(self, rows: Tensor) -> None:
        self._prompt_ids, self._mask, self._written = self._prompt_ids[rows], self._mask[rows], self._written[rows]


class _CachedReader:
    states: Tensor
    """`(batch, width)`, what the last step's logits were computed from."""

    def __init__(self, model: Policy, prompt_ids: Tensor, prompt_mask: Tensor, in_chunks: bool, cache: Any) -> None:
        self._model, self._ids, self._mask, self._in_chunks = model, prompt_ids, prompt_mask, in_chunks
        self.cache = cache
        self._takes_positions = accepts(model, "position_ids")
        self._last_logits_only = {"logits_to_keep": 1} if accepts(model, "logits_to_keep") else {}
        self._prepares_mask = uses(model, Shortcut.PREPARED_MASK) and takes_prepared_mask(model.config)
        self._rope_threshold = rope_threshold(model.config)
        self._shared: SharedCrossAttention | None = None
        self.encoder_states: Tensor | None = None

    def step(self, tokens: Tensor | None) -> Tensor:
        model = self._model
        inputs = self._decoder_inputs(tokens) if model.config.is_encoder_decoder else self._causal_inputs(tokens)
        with (
            self._shared.active() if self._shared else nullcontext(),
            model.get_output_embeddings().register_forward_pre_hook(self._keep_states),
        ):
            output = model(**inputs)
        self.cache = output.cache
        if (tokens is None or inputs.get("cache") is None) and uses(model, Shortcut.ROOMY_CACHE):
            make_room(self.cache)
        if tokens is None:
            self._shared = SharedCrossAttention.of(model, self._mask)
            self.encoder_states = output.get("encoder_last_hidden_state")
        return output.logits[:, -1].float()

    def _keep_states(self, head: object, args: tuple[Tensor, ...]) -> None:
        self.states = args[0][:, -1]

    def _causal_inputs(self, tokens: Tensor | None) -> dict[str, Any]:
        if tokens is not None:
            self._ids, self._mask = torch.cat([self._ids, tokens[:, None]], dim=1), pad(self._mask, (0, 1), value=1)
        if self._rope_threshold and (self._mask.sum(1) == self._rope_threshold + 1).any():
            self.cache = None  # a row's frequencies have just changed, and its cached keys are void
        is_first = self.cache is None
        unread = None if is_first else 1 if tokens is not None else self._ids.shape[1] - self.cache.get_seq_length()
        positions = {"position_ids": position_ids(self._mask)} if self._takes_positions else {}
        inputs: dict[str, Any] = without_adapter_wrapper(self._model).prepare_inputs_for_generation(
            self._ids,
            next_sequence_length=unread,
            is_first_iteration=is_first,
            attention_mask=self._mask,
            cache=self.cache,
            use_cache=True,
            **positions | self._last_logits_only,
        )
        if self._prepares_mask and unread == 1:
            inputs["attention_mask"] = self._prepared_mask()
        return inputs

    def _decoder_inputs(self, tokens: Tensor | None) -> dict[str, Any]:
        if tokens is None:
            self._ids, self._mask = padded_right(self._mask, self._ids, self._mask)
            start = self._ids.new_tensor(decoder_start(self._model)).repeat(len(self._ids), 1)
            inputs: dict[str, Any] = {"attention_mask": self._mask, "decoder_input_ids": start, "use_cache": True}
            if not self._in_chunks:
                return inputs | {"input_ids": self._ids}
            states = encode_by_length(self._model, self._ids, self._mask)
            return inputs | {"encoder_outputs": BaseModelOutput(last_hidden_state=states)}
        return {
            "encoder_outputs": BaseModelOutput(last_hidden_state=self.encoder_states),
            "attention_mask": self._prepared_mask() if self._prepares_mask else self._mask,
            "decoder_input_ids": tokens[:, None],
            "cache": self.cache,
            "use_cache": True,
        }

    def _prepared_mask(self) -> Tensor:
        """Transformers asks of a plain mask whether it hides anything, and the host would wait for the answer."""
        return self._mask[:, None, None, :].bool()

    def keep(self, rows: Tensor) -> None:
        if self._shared:
            self._shared.keep(rows)
        (self.cache.self_attention_cache if self._shared else self.cache).reorder_cache(rows)
        self._ids, self._mask = self._ids[rows], self._mask[rows]
        if self.encoder_states is not None:
            self.encoder_states = self.encoder_states[rows]
