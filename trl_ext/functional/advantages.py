"""Returns, GAE and group baselines."""

import torch
from torch import Tensor

from trl_ext.functional.masked import at_least_float32, masked


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float | Tensor, lam: float) -> tuple[Tensor, Tensor]:
    """Generalized advantage estimates, not yet whitened, and value targets, all `(batch, tokens)`.

    Masked tokens (padding, the other speaker's turn) are not time steps: credit passes over them undiscounted.
    A tensor as `gamma` gives each token its own discount of what comes after it.
    """
    valid = mask.bool()
    rewards, values = masked(at_least_float32(rewards), valid), masked(at_least_float32(values), valid)
    advantages = torch.zeros_like(rewards + values)
    next_value = next_advantage = advantages.new_zeros(len(advantages))
    discounts = torch.as_tensor(gamma, dtype=advantages.dtype, device=advantages.device).expand_as(advantages)
    for t in reversed(range(rewards.shape[1])):
        advantage = rewards[:, t] - values[:, t] + discounts[:, t] * (next_value + lam * next_advantage)
        next_advantage = torch.where(valid[:, t], advantage, next_advantage)
        next_value = torch.where(valid[:, t], values[:, t], next_value)
        advantages[:, t] = next_advantage
    advantages = masked(advantages, valid)
    return advantages, advantages + values


def reward_to_go(rewards: Tensor, mask: Tensor, gamma: float | Tensor) -> Tensor:
    """The discounted sum of each token's reward and all later ones, all `(batch, tokens)`."""
    return gae(rewards, torch.zeros_like(rewards), mask, gamma, lam=1.0)[1]


def group_sum(x: Tensor, group_size: int) -> Tensor:
    """For each row of `(batch, ...)`, the sum over its group of `group_size` neighbouring rows."""
    return x.unflatten(0, (-1, group_size)).sum(1).repeat_interleave(group_size, dim=0)


def group_mean(x: Tensor, counts: Tensor, group_size: int) -> Tensor:
    """For each row of `(batch, ...)`, the mean over the rows of its group where `counts` is set."""
    return group_sum(masked(x, counts), group_size) / group_sum(counts.long(), group_size).clamp(min=1)


def mean_of_others(x: Tensor, counts: Tensor, group_size: int) -> Tensor:
    """As `group_mean`, leaving the row itself out. A row with no other is its own baseline."""
    others = group_sum(counts.long(), group_size) - counts.long()
    total = group_sum(masked(x, counts), group_size) - masked(x, counts)
    return torch.where(others > 0, total / others.clamp(min=1), x)
