"""Laying a prompt's completions end to end in one row, so that a model reads the prompt once for all of them.

A mask keeps each completion from seeing the others. The row has no padding between them.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PretrainedConfig

from trl_ext.functional.masked import spread
from trl_ext.models.fast.shortcuts import Shortcut, uses
from trl_ext.models.internals import uses_sdpa
from trl_ext.models.loading import Policy
from trl_ext.models.positions import decoder_start, rope_threshold

# These take a mask of our own as it is, and need no more than it and `position_ids`, or relative distances, to place a
# token. tests/models/test_packing.py holds each of them to that.
PACKABLE = ("gpt2", "gpt_neox", "llama", "mistral", "mt5", "olmo2", "qwen2", "qwen3", "smollm3", "t5")


@dataclass(frozen=True)
class Packing:
    first_rows: Tensor
    """`(packs,)`, the first row of the batch in each pack."""
    present: Tensor
    """`(batch, tokens)`, the completions' tokens."""
    filled: Tensor
    """`(packs, width)`, the places that they take."""

    def lay(self, per_token: Tensor) -> Tensor:
        """`(batch, tokens)` as `(packs, width)`, in the same order, with 0 in the unfilled places."""
        return spread(per_token[self.present], self.filled)

    def attention_mask(self, prefix_mask: Tensor) -> Tensor:
        """`(packs, 1, length, length)` for rows that open with a shared prefix, whose mask is `(packs, tokens)`."""
        rows = torch.arange(1, len(self.present) + 1, device=self.present.device)
        owners = torch.cat([-prefix_mask.long(), self.lay(rows[:, None].expand_as(self.present))], dim=1)
        is_shared = owners[:, None, :] < 0
        return ((owners[:, :, None] == owners[:, None, :]) | is_shared).tril()[:, None]


def takes_prepared_mask(config: PretrainedConfig) -> bool:
    is_sliding = getattr(config, "sliding_window", None) is not None
    return config.model_type in PACKABLE and uses_sdpa(config) and not is_sliding


def _can_pack(model: Policy) -> bool:
    if not (uses(model, Shortcut.PACKING) and takes_prepared_mask(model.config)):
        return False
    # A pack has one length for RoPE, and its later completions stand further from a shared start.
    return len(decoder_start(model)) == 1 if model.config.is_encoder_decoder else not rope_threshold(model.config)


def plan_packing(model: Policy, prompt_ids: Tensor, prompt_mask: Tensor, completion_mask: Tensor) -> Packing | None:
    """Packs of neighbouring rows with the same prompt; or None, if the model cannot read one or would gain nothing."""
    if not _can_pack(model):
        return None
    present = completion_mask.bool()
    opens = torch.ones_like(present[:, 0])
    opens[1:] = (prompt_ids.diff(dim=0).bool() | prompt_mask.diff(dim=0).bool()).any(1)
    rows = torch.arange(len(present), device=present.device)
    place_in_group = rows - (rows * opens).cummax(0).values
    rows_a_pack, prompt_width = int(place_in_group.max()) + 1, prompt_ids.shape[1]
    while rows_a_pack > 1:
        opens = place_in_group % rows_a_pack == 0
        first_rows = rows[opens]
        sizes = torch.zeros_like(first_rows).index_add(0, opens.cumsum(0) - 1, present.sum(1))
        width = int(sizes.max())
        # Attention grows with the square of a row's length. While it does not grow in all, neither does time or memory.
        if len(first_rows) * (prompt_width + width) ** 2 <= len(present) * (prompt_width + present.shape[1]) ** 2:
            return Packing(first_rows, present, torch.arange(width, device=sizes.device) < sizes[:, None])
        rows_a_pack = (rows_a_pack + 1) // 2
    return None
