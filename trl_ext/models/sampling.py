"""Writing completions. Each distinct prompt is read once, and finished rows leave the batch."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.modeling_outputs import BaseModelOutput
from trl.trainer.utils import pad

from trl_ext.functional.logits import candidate_columns
from trl_ext.models.caches import SharedCrossAttention, make_room
from trl_ext.models.decoding import Decoding
from trl_ext.models.encoders import can_encode_in_chunks, encode_by_length
from trl_ext.models.loading import Policy
from trl_ext.models.packing import takes_prepared_mask
from trl_ext.models.scoring import accepts, decoder_start_id, encoder_inputs, position_ids, without_adapter_wrapper

# Looking for finished rows makes the host wait for the device, so a GPU looks less often.
_STEPS_BETWEEN_LOOKS = {"cpu": 2}
_DEVICE_STEPS_BETWEEN_LOOKS = 16


class Reader(Protocol):
    """A model part-way through a batch of sequences."""

    def step(self, tokens: Tensor | None) -> Tensor:
        """Read one more token a row (None: the prompts), and give a `(batch, vocabulary)` tensor for the next."""

    def keep(self, rows: Tensor) -> None:
        """Go on with these rows alone; a row may be named several times."""


class ModelReader:
    """A `Reader` that gives logits, through the model's key-value cache.

    `in_chunks` lets an encoder take several passes, which ranks that gather weights together could not agree on.
    """

    def __init__(self, model: Policy, prompt_ids: Tensor, prompt_mask: Tensor, *, in_chunks: bool = False) -> None:
        self._model, self._prompt_ids, self._mask, self._in_chunks = model, prompt_ids, prompt_mask, in_chunks
        self._cache: Any = None
        self._takes_positions = accepts(model, "position_ids")
        self._last_logits_only = {"logits_to_keep": 1} if accepts(model, "logits_to_keep") else {}
        self._shared: SharedCrossAttention | None = None
        self.encoder_states: Tensor | None = None

    def step(self, tokens: Tensor | None) -> Tensor:
        build = self._decoder_inputs if self._model.config.is_encoder_decoder else self._causal_inputs
        with self._shared.active() if self._shared else nullcontext():
            output = self._model(**build(tokens), cache=self._cache, use_cache=True)
        self._cache = output.cache
        if tokens is None:
            make_room(self._cache)
            self._shared = SharedCrossAttention.of(self._model, self._mask)
            self.encoder_states = output.get("encoder_last_hidden_state")
        return output.logits[:, -1].float()

    def _causal_inputs(self, tokens: Tensor | None) -> dict[str, Any]:
        input_ids = self._prompt_ids
        if tokens is not None:
            input_ids = tokens[:, None]
            self._mask = torch.cat([self._mask, torch.ones_like(input_ids)], dim=1)
        mask = self._mask if tokens is None else self._mask_for_one_token()
        inputs = {"input_ids": input_ids, "attention_mask": mask, **self._last_logits_only}
        if self._takes_positions:
            inputs["position_ids"] = position_ids(self._mask)[:, -input_ids.shape[1] :]
        return inputs

    def _decoder_inputs(self, tokens: Tensor | None) -> dict[str, Any]:
        if tokens is None:
            inputs: dict[str, Any] = encoder_inputs(self._prompt_ids, self._mask)
            self._mask = inputs["attention_mask"]
            if self._in_chunks and can_encode_in_chunks(self._model):
                states = encode_by_length(self._model, inputs.pop("input_ids"), self._mask)
                inputs["encoder_outputs"] = BaseModelOutput(last_hidden_state=states)
            return inputs | {"decoder_input_ids": torch.full_like(self._mask[:, :1], decoder_start_id(self._model))}
        encoded = BaseModelOutput(last_hidden_state=self.encoder_states)
        mask = self._mask_for_one_token()
        return {"encoder_outputs": encoded, "attention_mask": mask, "decoder_input_ids": tokens[:, None]}

    def _mask_for_one_token(self) -> Tensor:
        """Transformers asks of a plain mask whether it hides anything, and the host would wait for the answer."""
        return self._mask[:, None, None, :].bool() if takes_prepared_mask(self._model.config) else self._mask

    def keep(self, rows: Tensor) -> None:
        if self._shared:
            self._shared.keep(rows)
        (self._cache.self_attention_cache if self._shared else self._cache).reorder_cache(rows)
        self._mask = self._mask[rows]
        if self.encoder_states is not None:
            self.encoder_states = self.encoder_states[rows]


@dataclass(frozen=True)
class Samples:
    completion_ids: list[list[int]]
    """Each ends with its stop token, unless it was cut off."""
    encoder_states: Tensor | None = None
    """An encoder-decoder's `(batch, prompt tokens, width)` encodings, padded on the right."""
    scores: dict[str, Tensor] = field(default_factory=dict)
    """If asked for, `logps` and `values`, `(batch, max_new_tokens)`. Past a completion's end they mean nothing."""
    candidates: Tensor | None = None
    """If asked for, the `(batch, max_new_tokens, top_k)` tokens that each one was drawn among, padded with -1."""


@torch.no_grad()
def sample(
    model: Policy,
    prompt_ids: Sequence[Sequence[int]],
    decoding: Decoding,
    uniforms: Tensor,
    *,
    restrict: Callable[[Tensor, Tensor], Reader] | None = None,
    on_any_rank: Callable[[Tensor], bool] | None = None,
    with_logps: bool = False,
    with_candidates: bool = False,
    value_head: Callable[[Tensor], Tensor] | None = None,
) -> Samples:
    """Complete each prompt. `uniforms`, `(batch, max_new_tokens)` in [0, 1), is all the randomness there is.

    `restrict` builds, from padded prompts and their mask, a `Reader` that marks the tokens allowed next.
    Pass `on_any_rank` when each forward pass is a collective: then all ranks take the same number of steps.
    The log-probabilities are those that `score` gives: at the temperature, and before top-k and the other limits
    unless `with_candidates` is set.
    """
    device = uniforms.device
    distinct = {prompt: index for index, prompt in enumerate(dict.fromkeys(map(tuple, prompt_ids)))}
    source = torch.tensor([distinct[tuple(prompt)] for prompt in prompt_ids], device=device)
    ids, mask = left_pad(list(distinct), decoding.pad_id, device)
    policy = ModelReader(model, ids, mask, in_chunks=on_any_rank is None)
    readers: list[Reader] = [policy, restrict(ids, mask)] if restrict else [policy]
    wanted = {"logps": with_logps, "values": value_head is not None}
    scores = {name: torch.zeros_like(uniforms) for name, is_wanted in wanted.items() if is_wanted}
    all_candidates = source.new_full((*uniforms.shape, decoding.top_k), -1) if with_candidates else None

    def read(tokens: Tensor | None) -> tuple[Tensor, Tensor]:
        """The next logits, and the states that they come from."""
        states: list[Tensor] = []
        with model.get_output_embeddings().register_forward_pre_hook(lambda _, args: states.append(args[0][:, -1])):
            logits, *allowed = (reader.step(tokens) for reader in readers)
        return logits.masked_fill(~allowed[0], -torch.inf) if allowed else logits, states[0]

    logits, states = (each[source] for each in read(None))
    for reader in readers:
        reader.keep(source)
    encoder_states = policy.encoder_states
    start = ids[source]
    if model.config.is_encoder_decoder:
        start = torch.full_like(start[:, :1], decoder_start_id(model))
    length = start.shape[1]
    limits = decoding.limits(length, device)
    sequences = torch.cat([start, start.new_full(uniforms.shape, decoding.pad_id)], dim=1)
    stop_ids = torch.tensor(decoding.stop_ids, device=device)
    rows = torch.arange(len(source), device=device)
    running = torch.ones_like(rows, dtype=torch.bool)
    look_every = _STEPS_BETWEEN_LOOKS.get(device.type, _DEVICE_STEPS_BETWEEN_LOOKS)

    for step in range(decoding.max_new_tokens):
        limited = limits(sequences[rows, : length + step], logits) if limits else logits
        tokens, candidates = decoding.choose(limited, uniforms[rows, step])
        if all_candidates is not None and candidates is not None:
            all_candidates[rows, step, : candidates.shape[1]] = candidates
        if with_logps:
            among = candidates if with_candidates else None
            scores["logps"][rows, step] = _logps(logits, tokens, decoding.temperature, among)
        if value_head:
            scores["values"][rows, step] = value_head(states)[:, 0]
        sequences[rows, length + step] = tokens
        running &= ~torch.isin(tokens, stop_ids)
        if step + 1 == decoding.max_new_tokens:
            break
        if step % look_every == 0:
            if not (on_any_rank or bool)(running.any()):
                break
            kept = running.nonzero()[:, 0]
            # Dropping rows copies the whole cache, which pays only once a fair share has finished.
            if 0 < len(kept) <= 0.85 * len(rows):
                rows, running, tokens = rows[kept], running[kept], tokens[kept]
                for reader in readers:
                    reader.keep(kept)
        logits, states = read(tokens)
    return Samples(_cut_after_stop(sequences[:, length:], decoding), encoder_states, scores, all_candidates)


def _logps(logits: Tensor, tokens: Tensor, temperature: float, candidates: Tensor | None) -> Tensor:
    if candidates is not None:
        columns, is_counted = candidate_columns(tokens, candidates)
        logits, tokens = logits.gather(1, columns).masked_fill(~is_counted, -torch.inf), torch.zeros_like(tokens)
    scaled = logits if temperature == 1 else logits / temperature
    return scaled.log_softmax(1).gather(1, tokens[:, None])[:, 0]


@torch.no_grad()
def beam_search(
    model: Policy, prompt_ids: Sequence[Sequence[int]], decoding: Decoding, device: torch.device
) -> Samples:
    ids, mask = left_pad(prompt_ids, decoding.pad_id, device)
    is_encoder_decoder = model.config.is_encoder_decoder
    inputs = encoder_inputs(ids, mask) if is_encoder_decoder else {"input_ids": ids, "attention_mask": mask}
    length = 1 if is_encoder_decoder else ids.shape[1]
    settings = GenerationConfig(
        num_beams=decoding.num_beams,
        max_new_tokens=decoding.max_new_tokens,
        eos_token_id=decoding.stop_ids,
        pad_token_id=decoding.pad_id,
        decoder_start_token_id=decoder_start_id(model) if is_encoder_decoder else None,
        use_cache=True,
    )
    base = without_adapter_wrapper(model)
    inherited, base.generation_config = base.generation_config, settings  # or `generate` fills the gaps from it
    try:
        sequences = base.generate(**inputs, logits_processor=decoding.limits(length, device))
    finally:
        base.generation_config = inherited
    return Samples(_cut_after_stop(sequences[:, length:], decoding))


def left_pad(prompt_ids: Sequence[Sequence[int]], pad_id: int, device: torch.device) -> tuple[Tensor, Tensor]:
    rows = [torch.tensor(prompt) for prompt in prompt_ids]
    ids = pad(rows, padding_value=pad_id, padding_side="left")
    mask = pad([torch.ones_like(row) for row in rows], padding_value=0, padding_side="left")
    return ids.to(device), mask.to(device)


def _cut_after_stop(completions: Tensor, decoding: Decoding) -> list[list[int]]:
    stops = set(decoding.stop_ids)
    return [
        row[: next((index + 1 for index, token in enumerate(row) if token in stops), len(row))]
        for row in completions.tolist()
    ]
