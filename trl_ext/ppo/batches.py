"""Drawing prompts, and cutting a rollout's tensors to a micro-batch."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from trl.trainer.utils import RepeatSampler

PER_TOKEN_KEYS = ("token_rewards", "advantages", "values", "returns")


class EpochSampler(RepeatSampler):
    """TRL's sampler, with an order that depends on the epoch alone, so that a resumed run draws the same prompts."""

    epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        if self.shuffle:
            self.generator.manual_seed(self.seed + self.epoch)
        yield from super().__iter__()


def take_rows(batch: dict[str, Any], rows: slice) -> dict[str, Any]:
    return {key: value[rows] if isinstance(value, Tensor) and value.ndim else value for key, value in batch.items()}


def trim(batch: dict[str, Any], multiple: int | None) -> dict[str, Any]:
    """Drop the prompt columns that are padding in every row, and cut our tensors as TRL has cut its own."""
    width = batch["completion_ids"].shape[1]
    length = int(batch["prompt_mask"].sum(1).max())
    length += -length % (multiple or 1)
    trimmed = {key: batch[key][:, :width] for key in PER_TOKEN_KEYS if key in batch}
    trimmed |= {key: batch[key][:, -length:] for key in ("prompt_ids", "prompt_mask")}
    if "encoder_states" in batch:
        trimmed["encoder_states"] = batch["encoder_states"][:, :length]
    return batch | trimmed
