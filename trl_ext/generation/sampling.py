"""Writing completions. Each distinct prompt is read once, and finished rows leave the batch."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import GenerationConfig, StoppingCriteriaList
from trl.trainer.utils import pad

from trl_ext.functional.logits import candidate_columns
from trl_ext.generation.decoding import Decoding
from trl_ext.generation.readers import Reader, open_reader
from trl_ext.models.fast.caches import TurnCache
from trl_ext.models.fast.shortcuts import Shortcut, uses
from trl_ext.models.loading import Policy
from trl_ext.models.positions import decoder_start, rope_threshold
from trl_ext.models.scoring import accepts, padded_right, without_adapter_wrapper

# Looking for finished rows makes the host wait for the device, so a GPU looks less often.
_STEPS_BETWEEN_LOOKS = {"cpu": 2}
_DEVICE_STEPS_BETWEEN_LOOKS = 16


@dataclass(frozen=True)
class Samples:
    completion_ids: list[list[int]]
    """Each ends with its stop token or stop string, unless it was cut off."""
    encoder_states: Tensor | None = None
    """An encoder-decoder's `(batch, prompt tokens, width)` encodings, padded on the right."""
    scores: dict[str, Tensor] = field(default_factory=dict)
    """If asked for, `logps` and `values`, `(batch, max_new_tokens)`. Past a completion's end they mean nothing."""
    candidates: Tensor | None = None
    """If asked for, the `(batch, max_new_tokens, top_k)` tokens that each one was drawn among, padded with -1."""
    sampler_logps: Tensor | None = None
    """`(batch, tokens)`, as another engine than our own model computed them."""

    @staticmethod
    def joined(parts: "list[Samples]") -> "Samples":
        """The results of several calls of `sample`, as those of one."""
        if len(parts) == 1:
            return parts[0]
        padded = {}
        for name, filler in (("encoder_states", 0), ("candidates", -1), ("sampler_logps", 0)):
            if getattr(parts[0], name) is not None:
                padded[name] = pad([row for part in parts for row in getattr(part, name)], filler)
        scores = {name: torch.cat([part.scores[name] for part in parts]) for name in parts[0].scores}
        return Samples([ids for part in parts for ids in part.completion_ids], scores=scores, **padded)

    def take(self, rows: list[int]) -> "Samples":
        tensors = {name: value[rows] for name, value in vars(self).items() if isinstance(value, Tensor)}
        ids = [self.completion_ids[row] for row in rows] if self.completion_ids else []
        return Samples(ids, scores={name: value[rows] for name, value in self.scores.items()}, **tensors)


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
    turn_cache: TurnCache | None = None,
) -> Samples:
    """Complete each prompt. `uniforms`, `(batch, max_new_tokens)` in [0, 1), is all the randomness there is.

    `restrict` builds, from padded prompts and their mask, a `Reader` that marks the tokens allowed next.
    Pass `on_any_rank` when each forward pass is a collective: then all ranks take the same number of steps.
    The log-probabilities are those that `score` gives: at the temperature, and before top-k and the other limits
    unless `with_candidates` is set.
    """
    device = uniforms.device
    distinct = {prompt: index for index, prompt in enumerate(dict.fromkeys(map(tuple, prompt_ids)))}
    places = [distinct[tuple(prompt)] for prompt in prompt_ids]
    source = torch.tensor(places, device=device)
    ids, mask = left_pad(list(distinct), decoding.pad_id, device)
    turn_cache = turn_cache if _can_keep_cache(model) else None
    cache = turn_cache and turn_cache.take(prompt_ids, [places.index(place) for place in distinct.values()])
    policy = open_reader(model, ids, mask, in_chunks=on_any_rank is None, cache=cache)
    readers: list[Reader] = [policy, restrict(ids, mask)] if restrict else [policy]
    wanted = {"logps": with_logps, "values": value_head is not None}
    scores = {name: torch.zeros_like(uniforms) for name, is_wanted in wanted.items() if is_wanted}
    all_candidates = source.new_full((*uniforms.shape, decoding.top_k), -1) if with_candidates else None

    def read(tokens: Tensor | None) -> tuple[Tensor, Tensor]:
        """The next logits, and the states that they come from."""
        logits, *allowed = (reader.step(tokens) for reader in readers)
        return logits.masked_fill(~allowed[0], -torch.inf) if allowed else logits, policy.states

    logits, states = (each[source] for each in read(None))
    if turn_cache:
        turn_cache.store(policy.cache, prompt_ids, places)
    if cache is None or len(distinct) < len(places):  # or a long history would be copied for nothing
        for reader in readers:
            reader.keep(source)
    encoder_states = policy.encoder_states
    start = ids[source]
    if model.config.is_encoder_decoder:
        start = start.new_tensor(decoder_start(model)).repeat(len(start), 1)
    length = start.shape[1]
    limits = decoding.limits(length, device)
    sequences = torch.cat([start, start.new_full(uniforms.shape, decoding.pad_id)], dim=1)
    stop_ids = source.new_tensor(decoding.stop_ids)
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
            scores["logps"][rows, step] = token_logps(logits, tokens, decoding.temperature, among)
        if value_head:
            scores["values"][rows, step] = value_head(states)[:, 0]
        sequences[rows, length + step] = tokens
        running &= ~torch.isin(tokens, stop_ids)
        if step + 1 == decoding.max_new_tokens:
            break
        if step % look_every == 0:
            if decoding.stop_strings:
                running &= ~decoding.has_just_stopped(sequences[rows, length : length + step + 1], look_every)
            if not (on_any_rank or bool)(running.any()):
                break
            kept = running.nonzero()[:, 0]
            # Dropping rows copies the whole cache, which pays only once a fair share has finished.
            if 0 < len(kept) <= 0.85 * len(rows):
                rows, running, tokens = rows[kept], running[kept], tokens[kept]
                for reader in readers:
                    reader.keep(kept)
        logits, states = read(tokens)
    return Samples(
        [decoding.up_to_stop(row) for row in sequences[:, length:].tolist()], encoder_states, scores, all_candidates
    )


def _can_keep_cache(model: Policy) -> bool:
    """Between turns the rows move to other columns, so a token's position must not be read off its column."""
    has_own_positions = accepts(model, "position_ids") and not rope_threshold(model.config)
    return uses(model, Shortcut.TURN_CACHE) and has_own_positions and not model.config.is_encoder_decoder


def token_logps(logits: Tensor, tokens: Tensor, temperature: float, candidates: Tensor | None) -> Tensor:
    """Of one token a row, among the row's `candidates` if there are any."""
    if candidates is not None:
        columns, is_counted = candidate_columns(tokens, candidates)
        logits, tokens = logits.gather(1, columns).masked_fill(~is_counted, -torch.inf), torch.zeros_like(tokens)
    scaled = logits if temperature == 1 else logits / temperature
    return scaled.log_softmax(1).gather(1, tokens[:, None])[:, 0]


def can_batch_beams(model: Policy) -> bool:
    """`generate` pads on the left, and goes by the longest row."""
    return uses(model, Shortcut.CACHE) and not rope_threshold(model.config)


@torch.no_grad()
def beam_search(
    model: Policy, prompt_ids: Sequence[Sequence[int]], decoding: Decoding, device: torch.device, in_step: bool = False
) -> Samples:
    """For one prompt alone, unless `can_batch_beams`. With `in_step`, all ranks take the same number of steps."""
    is_plain = not can_batch_beams(model)
    ids, mask = left_pad(prompt_ids, decoding.pad_id, device)
    settings = GenerationConfig(
        num_beams=decoding.num_beams,
        max_new_tokens=decoding.max_new_tokens,
        eos_token_id=decoding.stop_ids,
        pad_token_id=decoding.pad_id,
        use_cache=not is_plain,
    )
    length = ids.shape[1]
    if model.config.is_encoder_decoder:
        ids, mask = padded_right(mask, ids, mask)
        start = decoder_start(model)
        length = len(start)
        settings.decoder_start_token_id = start[0]
        if length > 1:
            settings.update(forced_bos_token_id=start[1], max_new_tokens=decoding.max_new_tokens + 1)
    limits, stops = decoding.limits(length, device), StoppingCriteriaList()
    if decoding.stop_strings:
        stops.append(lambda so_far, *_, **__: decoding.has_just_stopped(so_far[:, length:], 1))
    base = without_adapter_wrapper(model)
    with (
        patch.object(base, "generation_config", settings),  # or `generate` fills the gaps from the model's own
        base.register_forward_pre_hook(_with_own_positions, with_kwargs=True) if is_plain else nullcontext(),
    ):
        sequences = base.generate(
            input_ids=ids,
            attention_mask=mask,
            logits_processor=limits,
            stopping_criteria=stops,
            synced_gpus=in_step,
        )
    return Samples([decoding.up_to_stop(row) for row in sequences[:, length:].tolist()])


def _with_own_positions(model: Policy, args: tuple[Tensor, ...], kwargs: dict[str, object]) -> tuple[object, object]:
    """`generate` counts positions from 0, and RoBERTa does not."""
    return args, {name: value for name, value in kwargs.items() if name != "position_ids"}


def left_pad(prompt_ids: Sequence[Sequence[int]], pad_id: int, device: torch.device) -> tuple[Tensor, Tensor]:
    rows = [torch.tensor(prompt) for prompt in prompt_ids]
    ids = pad(rows, padding_value=pad_id, padding_side="left")
    mask = pad([torch.ones_like(row) for row in rows], padding_value=0, padding_side="left")
    return ids.to(device), mask.to(device)
