"""Drawing prompts, and cutting a rollout's tensors to a micro-batch or into turns."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from trl.trainer.utils import RepeatSampler

_PER_TOKEN_KEYS = (
    *("completion_ids", "completion_mask", "tool_mask", "policy_mask", "sampling_mask"),
    *("old_per_token_logps", "ref_per_token_logps", "sampling_per_token_logps"),
    *("token_rewards", "advantages", "values", "returns"),
)


class EpochSampler(RepeatSampler):
    """TRL's sampler, with an order that depends on the epoch alone, so that a resumed run draws the same prompts."""

    epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        if self.shuffle:
            self.generator.manual_seed(self.seed + self.epoch)
        yield from super().__iter__()


def take_rows(batch: dict[str, Any], rows: Tensor) -> dict[str, Any]:
    return {key: value[rows] if isinstance(value, Tensor) and value.ndim else value for key, value in batch.items()}


def by_prompt_length(batch: Mapping[str, Tensor], size: int) -> tuple[Tensor, ...]:
    """The rows of each micro-batch, such that prompts need little padding and a group stays together."""
    return batch["prompt_mask"].sum(1).argsort(stable=True).split(size)


def is_mostly_prompts(batch: Mapping[str, Tensor]) -> bool:
    return bool(batch["prompt_mask"].sum() > batch["completion_mask"].sum())


def trim(batch: dict[str, Any], multiple: int | None) -> dict[str, Any]:
    """Drop the columns that are padding in every row."""
    longest = (max(int(batch[key].sum(1).max()), 1) for key in ("prompt_mask", "completion_mask"))
    length, width = (size + -size % (multiple or 1) for size in longest)
    trimmed = {key: batch[key][:, :width] for key in _PER_TOKEN_KEYS if key in batch}
    trimmed |= {key: batch[key][:, -length:] for key in ("prompt_ids", "prompt_mask")}
    if "encoder_states" in batch:
        trimmed["encoder_states"] = batch["encoder_states"][:, :length]
    return batch | trimmed


def split_turns(batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A row for each turn of each episode, in order, whose prompt is what stands between it and the turn before."""
    ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1)
    present = torch.cat([batch["prompt_mask"], batch["completion_mask"]], dim=1).bool()
    written = pad(batch["policy_mask"], (batch["prompt_ids"].shape[1], 0)).bool()
    turns = {}
    for name, part, side in (("prompt", present & ~written, "left"), ("completion", written, "right")):
        starts = part & ~pad(part, (1, 0))[:, :-1]
        lengths = starts[part].cumsum(0).bincount()[1:].tolist()
        turns[f"{name}_ids"] = pad_sequence(list(ids[part].split(lengths)), True, padding_side=side)
        turns[f"{name}_mask"] = pad_sequence(list(part[part].long().split(lengths)), True, padding_side=side)
    return turns
