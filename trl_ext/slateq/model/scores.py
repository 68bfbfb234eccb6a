"""What a ranker says of a batch, and the slates that follow from it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trl_ext.slateq.learning.losses import distrust
from trl_ext.slateq.slates import best_slate, slate_value


class Scores(NamedTuple):
    """Item tensors are `(batch, candidates)` and the two null ones `(batch,)`. Weights are before position bias."""

    q_values: Tensor
    null_q: Tensor
    log_weights: Tensor
    null_log_weight: Tensor
    position_bias: Tensor
    mask: Tensor
    supported: Tensor
    shown_logits: Tensor
    similarity: Tensor | None = None  # the text model's own score of each query and item

    @staticmethod
    def join(batches: Sequence["Scores"]) -> "Scores":
        """The rows of all batches, on the CPU."""
        parts = zip(Scores._fields, zip(*batches, strict=True), strict=True)
        joined: dict[str, Any] = {name: torch.cat(each).cpu() for name, each in parts if each[0] is not None}
        return Scores(**joined | {"position_bias": batches[0].position_bias.cpu()})

    def of_items(self, slate: Tensor) -> "Scores":
        """Of the candidates that `slate` points at, in its order; -1 is an empty position."""
        parts = {name: part for name, part in self._asdict().items() if part is not None and part.ndim == 2}
        parts = {name: part.gather(1, slate.clamp(min=0)) for name, part in parts.items()}
        return self._replace(**parts | {"mask": parts["mask"] & (slate >= 0)})

    def with_falling_positions(self) -> "Scores":
        return self._replace(position_bias=self.position_bias.sort(descending=True).values)

    def position_log_weights(self, size: int) -> Tensor:
        """`(size,)`. Positions past the last one trained on are seen as little as the least seen."""
        extra = self.position_bias.min().expand(max(size - len(self.position_bias), 0))
        return torch.cat([self.position_bias[:size], extra])

    def weights(self) -> tuple[Tensor, Tensor]:
        """Scaled so that the largest of a row is 1, which changes no probability and cannot overflow."""
        log_weights = self.log_weights.masked_fill(~self.mask, -torch.inf)
        largest = log_weights.amax(-1).maximum(self.null_log_weight)
        return (log_weights - largest[:, None]).exp(), (self.null_log_weight - largest).exp()

    def choose(self, filled: Tensor, method: str) -> Tensor:
        """The best slates. `filled` `(batch, slate_size)` says which positions to fill; the others get -1."""
        weights, null_weight = self.weights()
        q_values, null_q, size = self.q_values, self.null_q, filled.shape[1]
        if not self.supported.all():
            # Top-k goes by weight * q, in which a heavy item comes last only if its q is negative too.
            ceiling = null_q.clamp(max=0) if method == "top_k" else null_q
            weights, q_values = distrust(weights, q_values, ceiling, self.mask, self.supported)
        seen, mask = self.position_log_weights(size).exp() * filled, self.mask
        if (missing := size - mask.shape[1]) > 0:  # a slate with empty positions can be wider than the candidates
            weights, q_values, mask = (F.pad(part, (0, missing)) for part in (weights, q_values, mask))
        slate, _ = best_slate(weights, q_values, size, null_weight, null_q, method, mask=mask, position_weights=seen)
        return slate.where(filled, -1)

    def _slate_weights(self, slate: Tensor) -> tuple[Tensor, Tensor]:
        weights, null_weight = self.weights()
        seen = self.position_log_weights(slate.shape[1]).exp() * (slate >= 0)
        return weights.gather(1, slate.clamp(min=0)) * seen, null_weight

    def click_probabilities(self, slate: Tensor) -> Tensor:
        """`(batch, slate_size)`; what is left to 1 is the chance of no click."""
        weights, null_weight = self._slate_weights(slate)
        return weights / (weights.sum(-1) + null_weight)[:, None]

    def value(self, slate: Tensor) -> Tensor:
        """The long-term value `(batch,)` of showing `slate`."""
        weights, null_weight = self._slate_weights(slate)
        return slate_value(weights, self.q_values.gather(1, slate.clamp(min=0)), null_weight, self.null_q)
