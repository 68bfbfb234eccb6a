"""Statistics over the valid tokens of a batch. What stands under the mask, NaN included, changes nothing."""

import torch
from torch import Tensor


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def masked(x: Tensor, mask: Tensor) -> Tensor:
    """`x` where the mask is set, and 0 elsewhere."""
    return torch.where(mask.bool(), x, 0)


def spread(values: Tensor, mask: Tensor) -> Tensor:
    """`values`, one for each set place of the boolean mask and in its order, in a tensor of its shape; 0 elsewhere."""
    return values.new_zeros(mask.shape).masked_scatter(mask, values)


def masked_mean(x: Tensor, mask: Tensor, dim: int | None = None) -> Tensor:
    """The mean of the valid tokens, of all or along `dim`; 0 where there are none."""
    return masked(x, mask).sum(dim) / mask.bool().sum(dim).clamp(min=1)


def masked_variance(x: Tensor, mask: Tensor) -> Tensor:
    """The unbiased variance of the valid tokens; 0 for fewer than two."""
    return masked(x - masked_mean(x, mask), mask).square().sum() / (mask.bool().sum() - 1).clamp(min=1)


def masked_whiten(x: Tensor, mask: Tensor) -> Tensor:
    """`x` shifted and scaled to mean 0 and variance 1 over the valid tokens, and 0 elsewhere; all `(batch, tokens)`."""
    x = at_least_float32(x)
    return masked((x - masked_mean(x, mask)) * torch.rsqrt(masked_variance(x, mask) + 1e-8), mask)


def explained_variance(values: Tensor, returns: Tensor, mask: Tensor) -> Tensor:
    """The share of the returns' variance that the values predict: 1 at best, 0 for a constant, NaN if none varies."""
    total = masked_variance(returns, mask)
    return torch.where(total > 0, 1 - masked_variance(returns - values, mask) / total, torch.nan)


def on_last_token(amounts: Tensor, mask: Tensor) -> Tensor:
    """`(batch,)` amounts, each on its row's last valid token of a `(batch, tokens)` tensor of zeros."""
    valid = mask.bool()
    is_last = valid & (valid.cumsum(1) == valid.sum(1, keepdim=True))
    return masked(amounts[:, None], is_last)
