"""From a rollout's scores to its token rewards and advantages.

Every rank does this for the whole rollout, so all statistics are global and the state here is the same on each.
"""

from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from trl_ext.functional.advantages import gae
from trl_ext.functional.estimators import AdvantageInputs, estimate_advantages, values_in_group
from trl_ext.functional.kl import kl_estimate
from trl_ext.functional.masked import explained_variance, masked, masked_mean, on_last_token
from trl_ext.models.ranks import gather_rows, own_rows
from trl_ext.ppo.config import PPOConfig
from trl_ext.ppo.experience import Experience, ScoredRollout
from trl_ext.ppo.word_credit import lean_toward_words

_MAX_KL_ERROR = 0.2


@dataclass
class _Moments:
    """The running mean and variance of all totals so far."""

    count: int = 0
    mean: float = 0.0
    squared_deviations: float = 0.0

    def update(self, values: list[float]) -> None:
        for value in values:
            self.count += 1
            deviation = value - self.mean
            self.mean += deviation / self.count
            self.squared_deviations += deviation * (value - self.mean)

    @property
    def std(self) -> float:
        """1 while all totals are equal: dividing sentence scores by almost nothing would blow them up."""
        std = float((self.squared_deviations / max(self.count - 1, 1)) ** 0.5)
        return std if std > 1e-6 else 1.0


class CreditAssigner:
    def __init__(self, args: PPOConfig, accelerator: Accelerator) -> None:
        self._args, self._accelerator = args, accelerator
        self._moments = _Moments()
        self.kl_coef = args.kl_coef

    def state_dict(self) -> dict[str, Any]:
        return {"kl_coef": self.kl_coef, "reward_moments": asdict(self._moments)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._moments = _Moments(**state["reward_moments"])
        if self._args.kl_ctrl == "adaptive":  # a fixed coefficient is the user's to change between runs
            self.kl_coef = state["kl_coef"]

    def assign(self, experience: Experience) -> tuple[Experience, dict[str, float]]:
        """Add the token rewards, the advantages, a critic's returns and the tokens to train on. Gives metrics too."""
        own = {spec.name: getattr(experience, spec.name) for spec in fields(ScoredRollout)}
        whole = ScoredRollout(
            **{name: gather_rows(self._accelerator, own[name]) for name in own if own[name] is not None}
        )
        credit, metrics = self._assign_over_all_ranks(whole)
        trained = whole.mask * (whole.cut_off == 0) if self._args.mask_truncated_completions else whole.mask
        count, width = experience.mask.shape
        rows = own_rows(self._accelerator, count)
        added = {name: tensor[rows, :width] for name, tensor in (credit | {"trained_mask": trained}).items()}
        return replace(experience, trained_tokens=trained.sum(), **added), metrics

    def _assign_over_all_ranks(self, rollout: ScoredRollout) -> tuple[dict[str, Tensor], dict[str, float]]:
        args, mask = self._args, rollout.mask
        if args.standardize_rewards:
            self._moments.update(masked(rollout.scores, mask).sum(1)[mask.any(1)].tolist())
        rewards = self.shape(rollout.scores, mask, rollout.cut_off)
        metrics: dict[str, float] = {}
        if rollout.logps is not None and rollout.ref_logps is not None:
            metrics["kl"] = masked_mean(kl_estimate(rollout.logps, rollout.ref_logps, "k1"), mask).item()
            if args.use_kl_in_reward:
                kl = masked(kl_estimate(rollout.logps, rollout.ref_logps, args.kl_penalty), mask)
                rewards = rewards - self.kl_coef * kl
                metrics |= {"kl_coef": self.kl_coef, "kl_penalty": self.kl_coef * kl.sum(1).mean().item()}
                self._adapt_kl_coef(kl, mask)
        greedy_rewards = None
        if rollout.greedy_scores is not None and rollout.greedy_cut_off is not None:
            greedy_rewards = self.shape(rollout.greedy_scores, torch.ones_like(mask[:, :1]), rollout.greedy_cut_off)
        inputs = AdvantageInputs(
            rewards=rewards,
            mask=mask,
            group_size=args.group_size,
            gamma=args.gamma,
            sentence_gamma=args.sentence_gamma,
            lam=args.lam,
            scale_rewards=args.scale_rewards,
            values=rollout.values,
            greedy_rewards=None if greedy_rewards is None else greedy_rewards[:, 0],
            sentence_ends=rollout.sentence_ends,
        )
        if rollout.values is not None and args.critic_uses_group:
            inputs = replace(inputs, values=values_in_group(inputs))
        credit = {"token_rewards": rewards, "advantages": estimate_advantages(args.adv_estimator, inputs)}
        if rollout.word_scores is not None:
            credit["advantages"] = lean_toward_words(credit["advantages"], rollout.word_scores, mask, args.word_credit)
        if rollout.values is not None and inputs.values is not None:
            _, credit["returns"] = gae(rewards, rollout.values, mask, inputs.discounts, args.lam_of_returns)
            metrics["value_mean"] = masked_mean(rollout.values, mask).item()
            metrics["explained_variance"] = explained_variance(inputs.values, credit["returns"], mask).item()
        return credit, metrics

    def shape(self, scores: Tensor, mask: Tensor, cut_off: Tensor) -> Tensor:
        """Standardize, clip and penalize each completion's total, keeping its sentences in proportion."""
        args, scores = self._args, masked(scores, mask)
        if args.standardize_rewards:
            # Discounted by sentence, a shift on the last token would be a price on stopping.
            mean = self._moments.mean if args.sentence_gamma == 1 else 0.0
            scores = (scores - on_last_token(torch.full_like(scores[:, 0], mean), mask)) / self._moments.std
        if args.reward_clip:
            scores = scores * (args.reward_clip / scores.sum(1, keepdim=True).abs()).clamp(max=1)
        if args.missing_eos_penalty:
            scores = scores - on_last_token(args.missing_eos_penalty * cut_off[:, 0], mask)
        return scores

    def _adapt_kl_coef(self, kl: Tensor, mask: Tensor) -> None:
        if self._args.kl_ctrl == "adaptive":
            mean_kl = masked_mean(masked_mean(kl, mask, dim=1), mask.any(1)).item()
            error = min(max(mean_kl / self._args.target_kl - 1, -_MAX_KL_ERROR), _MAX_KL_ERROR)
            self.kl_coef *= 1 + error * int(mask.any(1).sum()) / self._args.kl_horizon
