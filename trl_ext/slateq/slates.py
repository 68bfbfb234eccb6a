"""The value of a slate, and the slate with the most value.

A user takes item `i` of a slate with probability `weight[i] / (null_weight + the slate's weights)`, or takes nothing.
"""

import operator
from typing import Any

import torch
from torch import Tensor

from trl_ext.errors import UsageError, name_rows

METHODS = ("exact", "greedy", "top_k")


def slate_value(weights: Tensor, q_values: Tensor, null_weight: Tensor, null_q: Tensor) -> Tensor:
    """The expected q of the user's choice, `(batch,)`, from the `(batch, slate_size)` items of a slate."""
    total = weights.sum(-1) + null_weight
    advantage = (weights * (q_values - null_q[:, None])).sum(-1)
    return null_q + advantage / total.where(total > 0, 1.0)


def best_slate(
    weights: Tensor,
    q_values: Tensor,
    slate_size: int,
    null_weight: Tensor,
    null_q: Tensor,
    method: str = "exact",
    *,
    mask: Tensor | None = None,
    position_weights: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Choose the slate with the highest expected q-value.

    The objective and the two heuristics are from Ie et al. (2019), arXiv 1905.12767. The exact method is from
    Dinkelbach (1967), "On Nonlinear Fractional Programming".

    Args:
        weights: `(batch, candidates)`, unnormalised choice probabilities, such as the exponentials of logits.
        q_values: `(batch, candidates)`, the long-term value of a click on each item.
        slate_size: The number of items to show.
        null_weight: `(batch,)`, the weight of no click.
        null_q: `(batch,)`, the long-term value of no click.
        method: "exact"; "greedy", which adds the best item one at a time; or "top_k", by weight × q.
        mask: `(batch, candidates)`, False for padding.
        position_weights: `(slate_size,)` or `(batch, slate_size)`, a factor on the weight of the item at each position.
            A position of weight 0 is not shown, so slates may differ in size.

    Returns:
        Indices of candidates `(batch, slate_size)` in the order to show them, and each slate's value `(batch,)`.
    """
    check_method(method)
    slate_size = as_slate_size(slate_size)
    weights = _as_tensor(weights, "weights")
    q_values, null_weight, null_q = (
        _as_tensor(value, name, weights.device)
        for name, value in (("q_values", q_values), ("null_weight", null_weight), ("null_q", null_q))
    )
    mask = torch.ones_like(weights, dtype=torch.bool) if mask is None else mask
    mask = _as_tensor(mask, "mask", weights.device).bool()
    _check_shapes(weights, q_values, mask, slate_size, null_weight, null_q)
    dtype = torch.promote_types(torch.promote_types(weights.dtype, q_values.dtype), torch.float32)
    working = torch.float32 if weights.device.type == "mps" else torch.float64
    weights, q_values = weights.where(mask, 0).to(working), q_values.where(mask, 0).to(working)
    null_weight, null_q = null_weight.to(working), null_q.to(working)
    seen = weights.new_ones(slate_size) if position_weights is None else position_weights
    seen = _as_tensor(seen, "position_weights").to(weights)
    # The best item belongs at the most seen position, so choose in that order and put the items in place afterwards.
    seen, places = seen.expand(len(weights), slate_size).sort(dim=-1, descending=True, stable=True)
    _check_values(weights, q_values, mask, seen, null_weight, null_q)

    problem = _Problem(weights, q_values, mask, seen, null_weight, null_q)
    chosen = getattr(problem, method)()
    return torch.empty_like(chosen).scatter_(1, places, chosen), problem.value(chosen).to(dtype)


def check_method(method: str) -> str:
    if method not in METHODS:
        raise UsageError(f"method={method!r} is not one of: {', '.join(METHODS)}.")
    return method


def as_slate_size(value: Any) -> int:
    try:
        size = operator.index(value)
    except TypeError:
        size = 0
    if size < 1:
        raise UsageError(f"slate_size={value!r} is no number of items to show. Pass a whole number from 1 up.")
    return size


def _as_tensor(value: Any, name: str, device: torch.device | None = None) -> Tensor:
    try:
        return torch.as_tensor(value, device=device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"{name} is {value!r:.40}. Pass a tensor or an array of numbers.") from error


class _Problem:
    """A batch of slates to choose. Positions are sorted from the most seen to the least."""

    def __init__(
        self, weights: Tensor, q_values: Tensor, mask: Tensor, seen: Tensor, null_weight: Tensor, null_q: Tensor
    ) -> None:
        self._weights, self._q, self._padding, self._seen = weights, q_values, ~mask, seen
        self._null_weight, self._null_q = null_weight, null_q

    def value(self, chosen: Tensor) -> Tensor:
        weights = self._weights.gather(1, chosen) * self._seen
        return slate_value(weights, self._q.gather(1, chosen), self._null_weight, self._null_q)

    def _gains(self, level: Tensor) -> Tensor:
        return (self._q - level[:, None]).mul_(self._weights).masked_fill_(self._padding, -torch.inf)

    def top_k(self) -> Tensor:
        gains = self._gains(torch.zeros_like(self._null_q))
        return _in_order(gains.topk(self._seen.shape[1]).indices, gains)

    def greedy(self) -> Tensor:
        taken, chosen = self._padding.clone(), []
        advantages = self._q - self._null_q[:, None]
        gained, total = torch.zeros_like(self._null_q)[:, None], self._null_weight[:, None]
        for seen in self._seen.unbind(1):
            weights = self._weights * seen[:, None]
            gains, totals = gained + weights * advantages, total + weights
            best = (gains / totals.where(totals > 0, 1.0)).masked_fill_(taken, -torch.inf).argmax(1, keepdim=True)
            gained, total = gains.gather(1, best), totals.gather(1, best)
            taken.scatter_(1, best, True)
            chosen.append(best)
        return torch.cat(chosen, 1)

    def exact(self) -> Tensor:
        """Dinkelbach's method: if any slate is worth more than `level`, the top k by weight * (q - level) is."""
        size = self._seen.shape[1]
        chosen = self._gains(self._null_q).topk(size).indices
        level = self.value(chosen)
        # Asking for a hair more than the level keeps a very heavy item, whose q the level rounds to, from staying.
        hair = 8 * torch.finfo(level.dtype).eps * (self._q.abs().amax(1) + self._null_q.abs())
        while True:
            gains = self._gains(level + hair)
            rival = gains.topk(size).indices
            value = self.value(rival)
            rises = value > level
            if not rises.any():
                return _in_order(chosen, gains)
            chosen, level = rival.where(rises[:, None], chosen), value.where(rises, level)


def _in_order(chosen: Tensor, gains: Tensor) -> Tensor:
    """Highest gain first. Equal items, such as unseen ids, keep the order that they came in."""
    chosen = chosen.sort(dim=1).values
    return chosen.gather(1, gains.gather(1, chosen).argsort(dim=1, descending=True, stable=True))


def _check_shapes(
    weights: Tensor, q_values: Tensor, mask: Tensor, slate_size: int, null_weight: Tensor, null_q: Tensor
) -> None:
    if weights.ndim != 2 or not weights.shape == q_values.shape == mask.shape:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (weights, q_values, mask))
        raise UsageError(f"weights, q_values and mask have shapes {shapes}. Pass each as (batch, candidates).")
    if not null_weight.shape == null_q.shape == weights.shape[:1]:
        shapes = f"{tuple(null_weight.shape)} and {tuple(null_q.shape)}"
        raise UsageError(f"null_weight and null_q have shapes {shapes}. Pass each as ({len(weights)},).")
    if slate_size > weights.shape[1]:
        raise UsageError(
            f"A slate of {slate_size} cannot be filled from {weights.shape[1]} candidates. "
            f"Pass a slate_size from 1 to {weights.shape[1]}."
        )


def _check_values(
    weights: Tensor, q_values: Tensor, mask: Tensor, seen: Tensor, null_weight: Tensor, null_q: Tensor
) -> None:
    lowest = torch.stack([weights.amin(1), seen[:, -1], null_weight]).amin(0)
    total = weights.sum(1) + q_values.sum(1) + seen.sum(1) + null_weight + null_q
    faults = {
        "a weight or a q-value is not finite. Mask padding with `mask`": ~total.isfinite(),
        "a weight is negative. Weights are unnormalised probabilities: pass exp(logit) for a logit": lowest < 0,
        "the slate is larger than the candidates. Pass a smaller slate_size": (seen > 0).sum(1) > mask.sum(1),
    }
    for fault, rows in faults.items():
        if rows.any():
            raise UsageError(f"In {name_rows(rows.nonzero()[:, 0].tolist())}, {fault}.")
