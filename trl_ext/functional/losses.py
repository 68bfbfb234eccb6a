"""The value loss, and reducing any per-token loss the way TRL reduces the policy loss."""

import torch
from torch import Tensor

from trl_ext.functional.masked import masked, masked_mean


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, cliprange: float | None) -> Tensor:
    """Half the squared error, or that of the value clipped to `old_values ± cliprange` if larger; `(batch, tokens)`."""
    error = (values - returns).square()
    if cliprange is not None:
        clipped = old_values + (values - old_values).clamp(-cliprange, cliprange)
        error = torch.maximum(error, (clipped - returns).square())
    return error / 2


def aggregate(losses: Tensor, mask: Tensor, loss_type: str, mean_tokens: Tensor | float, max_length: int) -> Tensor:
    """One micro-batch's loss from its `(batch, tokens)` losses, to be averaged over micro-batches and ranks.

    `mean_tokens` is the rollout's token count per micro-batch. Dividing by it, and not by this micro-batch's own
    count, makes that average a mean over tokens rather than a mean of means.
    """
    total = masked(losses, mask).sum()
    if loss_type in ("grpo", "sapo"):
        return masked_mean(losses, mask, dim=1).mean()
    if loss_type == "bnpo":
        return masked_mean(losses, mask)
    if loss_type == "dr_grpo":
        return total / (len(losses) * max_length)
    if loss_type == "luspo":
        return total / len(losses)
    return total / mean_tokens
