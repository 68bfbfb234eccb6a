"""NLPO: the policy may choose only among the top-p tokens of a delayed copy of itself."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from trl_ext.functional.logits import pack_bits, top_p_mask
from trl_ext.generation.readers import Reader, open_reader
from trl_ext.models.frozen import FrozenPolicy
from trl_ext.models.scoring import Batch, reduce_logits


@dataclass(frozen=True)
class TopPMask:
    """Masks are computed again whenever they are needed: stored, a rollout's would take gigabytes."""

    copy: FrozenPolicy
    top_p: float
    min_tokens: int
    special_ids: Sequence[int]

    def from_logits(self, logits: Tensor) -> Tensor:
        allowed = top_p_mask(logits, self.top_p, self.min_tokens)
        allowed[:, [index for index in self.special_ids if index < logits.shape[1]]] = True
        return allowed

    def for_batch(self, batch: Batch) -> Tensor:
        """`(valid tokens, vocabulary)`, after `pack_bits`."""
        with self.copy.active():
            return reduce_logits(self.copy.runner, self.copy.model, batch, self._packed)[0]

    def _packed(self, logits: Tensor, rows: slice) -> tuple[Tensor]:
        return (pack_bits(self.from_logits(logits)),)

    def reader(self, prompt_ids: Tensor, prompt_mask: Tensor) -> "_MaskReader":
        return _MaskReader(self, open_reader(self.copy.model, prompt_ids, prompt_mask))


@dataclass(frozen=True)
class _MaskReader:
    mask: TopPMask
    logits: Reader

    def step(self, tokens: Tensor | None) -> Tensor:
        with self.mask.copy.active():
            return self.mask.from_logits(self.logits.step(tokens))

    def keep(self, rows: Tensor) -> None:
        self.logits.keep(rows)
