"""Choice likelihoods, TD targets and TD losses.

An *outcome* axis has one entry for each position of the slate, and a last one for no click.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def outcome_shares(clicks: Tensor) -> Tensor:
    """What happened, `(batch, slate_size + 1)`, summing to 1. Several clicks share their slate equally."""
    outcomes = torch.cat([clicks, ~clicks.any(-1, keepdim=True)], -1).float()
    return outcomes / outcomes.sum(-1, keepdim=True)


def choice_log_likelihood(log_weights: Tensor, null_log_weight: Tensor, shown: Tensor, shares: Tensor) -> Tensor:
    """The log-probability `(batch,)` of `shares`. `shown` is False at the empty positions of `log_weights`."""
    logits = torch.cat([log_weights.masked_fill(~shown, -torch.inf), null_log_weight[:, None]], -1)
    return (logits.log_softmax(-1).where(shares > 0, 0.0) * shares).sum(-1)


def td_target(reward: Tensor, next_value: Tensor, terminated: Tensor, gamma: float | Tensor) -> Tensor:
    """`reward + gamma * next_value`, all `(batch,)`. Only a true ending drops the future; a time limit does not."""
    return reward + gamma * next_value.masked_fill(terminated, 0.0)


def td_loss(errors: Tensor, shares: Tensor, huber_delta: float | None) -> Tensor:
    """Each row's half squared error, or its Huber loss, over the outcomes that happened: `(batch,)`."""
    if huber_delta is None:
        return (shares * errors.square()).sum(-1) / 2
    return (shares * F.huber_loss(errors, torch.zeros_like(errors), reduction="none", delta=huber_delta)).sum(-1)


def candidate_loss(q_values: Tensor, targets: Tensor) -> Tensor:
    """Half the mean squared error over `(batch, candidates)`, where a target is not NaN.

    The error that a row's candidates share counts once, and not once for each: it cannot change which is chosen.
    """
    is_known = ~targets.isnan()
    errors, counts = (targets - q_values).where(is_known, 0.0), is_known.sum(1, keepdim=True)
    shared = errors.sum(1, keepdim=True) / counts.clamp(min=1)
    return (((errors - shared) * is_known).square().sum() + shared.square().sum()) / counts.sum().clamp(min=1) / 2


def is_supported(shown_logits: Tensor, mask: Tensor, threshold: float) -> Tensor:
    """Which candidates the logging policy shows at least `threshold` times as often as its favourite in that row."""
    chance = shown_logits.sigmoid() * mask
    return chance >= threshold * chance.amax(-1, keepdim=True)


def distrust(
    weights: Tensor, q_values: Tensor, ceiling: Tensor, mask: Tensor, supported: Tensor
) -> tuple[Tensor, Tensor]:
    """Weights and q-values `(batch, candidates)` under which an unsupported item is the last to be chosen.

    Nothing is known of it, so it is taken to draw the most clicks and to be worth the least, below `ceiling` too.
    """
    heaviest = weights.masked_fill(~mask, 0.0).amax(-1, keepdim=True)
    worst = q_values.masked_fill(~(mask & supported), torch.inf).amin(-1).minimum(ceiling)[:, None]
    return weights.where(supported, heaviest), q_values.where(supported, worst - 1e-3 * (1 + worst.abs()))
