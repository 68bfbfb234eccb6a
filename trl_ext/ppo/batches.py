"""Cutting a rollout's tensors into micro-batches or turns, and handing the micro-batches out."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from trl_ext.models.scoring import Batch
from trl_ext.ppo.config import PPOConfig


class Buffer:
    """The micro-batches of the rollout in use, which are gone through `num_iterations` times."""

    def __init__(self, args: PPOConfig) -> None:
        self._args = args
        self.batches: list[dict[str, Tensor]] = []
        self.position = 0
        """The micro-batches handed out in this run."""
        self.remaining = 0

    def fill(self, rollout: Batch) -> None:
        parts, tokens = self._plan(rollout), rollout["num_items_in_batch"]
        assumed = self._args.steps_per_generation or 1
        if len(parts) != assumed:  # the losses take that for the number of micro-batches
            rollout = {**rollout, "num_items_in_batch": tokens * assumed / len(parts)}
        self.restore([take_rows(rollout, rows) for rows in parts])

    def restore(self, batches: list[dict[str, Tensor]]) -> None:
        uses = len(batches) * self._args.num_iterations
        self.batches, self.remaining = batches, uses - self.position % uses

    def next(self) -> dict[str, Tensor]:
        batch = self.batches[self.position % len(self.batches)]
        self.position, self.remaining = self.position + 1, self.remaining - 1
        return trim(batch, self._args.pad_to_multiple_of)

    def _plan(self, rollout: Batch) -> list[Tensor]:
        """The rows of each micro-batch: random as far as it matters, and of similar length."""
        args, lengths = self._args, rollout["completion_mask"].sum(1).cpu()
        shuffled, size = torch.randperm(len(lengths)), args.per_device_train_batch_size
        if rollout["prompt_mask"].sum() > lengths.sum():
            parts = by_prompt_length(rollout, size)
            return [parts[index] for index in torch.randperm(len(parts))]
        # Rows that share all their optimizer steps can change places at no cost, so those are sorted by length.
        count = -(-len(lengths) // size)
        first = self.position - self.position % (count * args.num_iterations)
        uses = first + torch.arange(count * args.num_iterations).view(-1, count)
        steps = (uses // args.gradient_accumulation_steps).sum(0).repeat_interleave(size)[: len(lengths)]
        by_length = lengths[shuffled].argsort(stable=True)
        return list(shuffled[by_length[steps[by_length].argsort(stable=True)]].split(size))


def take_rows(batch: Batch, rows: Tensor) -> dict[str, Tensor]:
    return {key: value[rows] if value.ndim else value for key, value in batch.items()}


def by_prompt_length(batch: Batch, size: int) -> tuple[Tensor, ...]:
    """The rows of each micro-batch, such that prompts need little padding and a group stays together."""
    return batch["prompt_mask"].sum(1).argsort(stable=True).split(size)


def trim(batch: Batch, multiple: int | None) -> dict[str, Tensor]:
    """Drop the columns that are padding in every row."""
    longest = (max(int(batch[key].sum(1).max()), 1) for key in ("prompt_mask", "completion_mask"))
    length, width = (size + -size % (multiple or 1) for size in longest)
    kept = {"prompt_ids": slice(-length, None), "prompt_mask": slice(-length, None), "encoder_states": slice(length)}
    kept["reference_ids"] = slice(None)
    return {key: value[:, kept.get(key, slice(width))] if value.ndim else value for key, value in batch.items()}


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
    if "sampling_mask" in batch:
        candidates = batch["sampling_mask"][batch["policy_mask"].bool()]
        turns["sampling_mask"] = pad_sequence(list(candidates.split(lengths)), True, -1)
    return turns
