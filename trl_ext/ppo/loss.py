"""The terms that join TRL's policy loss, and the policy's drift from its rollout."""

import torch
from accelerate import Accelerator
from torch import Tensor

from trl_ext.functional.kl import kl_estimate, kl_loss
from trl_ext.functional.masked import masked, masked_mean
from trl_ext.models.ranks import RunningMeans
from trl_ext.models.scoring import Batch, Scores
from trl_ext.ppo.config import PPOConfig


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


class PPOLoss:
    def __init__(self, args: PPOConfig, accelerator: Accelerator, means: RunningMeans) -> None:
        self._args, self._accelerator, self._means = args, accelerator, means
        self._drift_and_tokens = torch.zeros(2, device=accelerator.device)
        self.has_drifted = False
        """Whether the latest optimizer step found the policy past `max_policy_drift`."""

    def total(
        self,
        policy_loss: Tensor,
        scores: Scores,
        batch: Batch,
        parts: int,
        trains_policy: bool,
        supervised: Tensor | None,
    ) -> Tensor:
        """The loss of one of an optimizer step's `parts`, with the entropy bonus, KL, and the other losses."""
        args, mask = self._args, batch["completion_mask"] * batch["tool_mask"]
        self._means.add("policy_loss", policy_loss.item() * parts)
        old_logps = batch.get("old_per_token_logps", scores.logps.detach())
        self._track_drift(kl_estimate(old_logps, scores.logps.detach(), "k3"), mask)

        def reduced(name: str | None, per_token: Tensor) -> Tensor:
            if name:
                self._means.add(name, masked(per_token.detach(), mask).sum().item(), int(mask.sum()))
            mean_tokens = batch["num_items_in_batch"].clamp(min=1) / (args.world_size * args.steps_per_generation)
            return aggregate(per_token, mask, args.loss_type, mean_tokens, args.max_completion_length) / parts

        loss = policy_loss
        if args.entropy_coef:
            loss = loss - args.entropy_coef * reduced(None, scores.entropies)
        if args.use_kl_loss:
            ref_logps = batch["ref_per_token_logps"]
            kl = kl_loss(scores.logps, old_logps, ref_logps, args.kl_loss_type, args.use_bias_correction_kl)
            loss = loss + args.kl_loss_coef * reduced("kl_loss", kl)
        if supervised is not None:
            self._means.add("sft_loss", supervised.item())
            loss = loss + args.sft_coef * supervised / parts
        if not trains_policy:
            loss = loss * 0  # and not dropped: DDP waits for a gradient of every weight
        if scores.values is not None:
            errors = value_loss(scores.values, batch["values"], batch["returns"], args.cliprange_value)
            loss = loss + args.vf_coef * reduced("value_loss", errors)
        return loss

    def _track_drift(self, drift: Tensor, mask: Tensor) -> None:
        self._drift_and_tokens += torch.stack([masked(drift, mask).sum(), mask.sum()])
        if self._accelerator.sync_gradients:
            total, tokens = self._accelerator.reduce(self._drift_and_tokens, "sum").tolist()
            self._drift_and_tokens.zero_()
            self._means.add("approx_kl", total, tokens)
            self.has_drifted = total / max(tokens, 1) > (self._args.max_policy_drift or torch.inf)
