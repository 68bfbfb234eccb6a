"""Functions of `(tokens, vocabulary)` logits."""

from typing import Any

import torch
from torch import Tensor

from trl_ext.functional.masked import at_least_float32

# Elements in a chunk: on a CPU it should fit the cache; on a GPU, fill the device.
_CHUNK_ELEMENTS = {"cpu": 2**19}
_DEVICE_CHUNK_ELEMENTS = 2**24
_EXCLUDED = -1e30  # finite, so that an excluded token adds 0 to the entropy and not NaN


def logps_and_entropies(
    logits: Tensor, targets: Tensor, temperature: float, allowed: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each target's log-probability and each distribution's entropy, `(tokens,)`, in at least float32.

    With `allowed`, a distribution covers the marked tokens and its own target.
    """
    if allowed is not None:
        allowed = allowed.scatter(1, targets[:, None], True)
    logps, entropies = _LogpsAndEntropies.apply(logits, targets, temperature, allowed)
    return logps, entropies


def candidate_columns(targets: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
    """Each target followed by its `(tokens, k)` candidates, and the mask that leaves out its repeat and every -1."""
    columns = torch.cat([targets[:, None], candidates], dim=1)
    is_counted = (columns >= 0) & (columns != targets[:, None])
    is_counted[:, 0] = True
    return columns.clamp(min=0), is_counted


class _LogpsAndEntropies(torch.autograd.Function):
    """Works a chunk at a time and keeps only the logits, where autograd would keep three more tensors of their size."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, temperature: float, allowed: Tensor | None) -> Any:
        logps, entropies = (at_least_float32(logits.new_zeros(len(logits))) for _ in range(2))
        for rows in _chunks(logits):
            log_probabilities = _log_softmax(logits, rows, temperature, allowed)
            logps[rows] = log_probabilities.gather(1, targets[rows, None])[:, 0]
            entropies[rows] = -log_probabilities.exp().mul_(log_probabilities).sum(1)
        ctx.save_for_backward(logits, targets, allowed, entropies)
        ctx.temperature = temperature
        ctx.set_materialize_grads(False)
        return logps, entropies

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        logits, targets, allowed, entropies = ctx.saved_tensors
        by_logp, by_entropy = (None if each is None else each[:, None] / ctx.temperature for each in gradients)
        if by_logp is None:
            by_logp = torch.zeros_like(entropies)[:, None]
        result = torch.empty_like(logits)
        for rows in _chunks(logits):
            # d logp = onehot − p, and d entropy = −p (log p + entropy)
            log_probabilities = _log_softmax(logits, rows, ctx.temperature, allowed)
            weight = by_logp[rows]
            if by_entropy is not None:
                weight = weight + by_entropy[rows] * (log_probabilities + entropies[rows, None])
            result[rows] = log_probabilities.exp_().mul_(-weight).scatter_add_(1, targets[rows, None], by_logp[rows])
        return result, None, None, None


def _chunks(logits: Tensor) -> list[slice]:
    size = max(_CHUNK_ELEMENTS.get(logits.device.type, _DEVICE_CHUNK_ELEMENTS) // logits.shape[1], 1)
    return [slice(start, start + size) for start in range(0, len(logits), size)]


def _log_softmax(logits: Tensor, rows: slice, temperature: float, allowed: Tensor | None) -> Tensor:
    scaled = at_least_float32(logits[rows])
    if temperature != 1:
        scaled = scaled / temperature
    if allowed is not None:
        scaled = scaled.masked_fill(~allowed[rows], _EXCLUDED)
    return scaled.log_softmax(1)


def top_p_mask(logits: Tensor, top_p: float, min_tokens: int) -> Tensor:
    """Marks the fewest likeliest tokens whose probabilities reach `top_p`, and at least `min_tokens`."""
    ordered, order = at_least_float32(logits).sort(dim=1, descending=True)
    probabilities = ordered.softmax(1)
    keep = probabilities.cumsum(1) - probabilities < top_p
    keep[:, :min_tokens] = True
    return torch.zeros_like(keep).scatter(1, order, keep)


def pack_bits(mask: Tensor) -> Tensor:
    """A `(tokens, vocabulary)` mask in an eighth of its bytes."""
    eights = torch.nn.functional.pad(mask, (0, -mask.shape[1] % 8)).unflatten(1, (-1, 8))
    return (eights * _bit_values(mask.device)).sum(2, dtype=torch.uint8)


def unpack_bits(packed: Tensor, vocabulary: int) -> Tensor:
    return (packed[:, :, None] & _bit_values(packed.device)).flatten(1)[:, :vocabulary].bool()


def _bit_values(device: torch.device) -> Tensor:
    return 1 << torch.arange(8, dtype=torch.uint8, device=device)


def draw(logits: Tensor, uniforms: Tensor) -> Tensor:
    """One token a row, `(tokens,)`, by inverting its distribution at a number in [0, 1).

    This is cheaper than `torch.multinomial`, and a row's token depends on nothing but its own number.
    """
    cumulative = logits.softmax(1).cumsum(1)
    # 1 − u is above 0, so the search never stops on a token of probability 0.
    thresholds = (1 - uniforms[:, None]) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, thresholds)[:, 0].clamp(max=logits.shape[1] - 1)
