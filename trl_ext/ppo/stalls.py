"""Warning of a run whose policy cannot move: by its options, or by what its rollouts turn out to be."""

import logging
import math
from statistics import median
from typing import Any

from accelerate import Accelerator
from transformers import TrainerCallback, TrainerState

from trl_ext.errors import warn_once
from trl_ext.models.ranks import on_any_rank
from trl_ext.ppo.config import PPOConfig
from trl_ext.ppo.experience import Experience

logger = logging.getLogger(__name__)

_PATIENCE = 3
_FEWEST_STEPS = 40  # a shorter run says little about either
_LEAST_KL, _LEAST_DRIFT, _LEAST_EXPLAINED = 0.01, 1e-5, 0.02


class StallWatch(TrainerCallback):
    def __init__(self, args: PPOConfig, accelerator: Accelerator) -> None:
        self._args, self._accelerator, self._idle_rollouts = args, accelerator, 0
        self._has_judged = False

    def on_train_begin(self, args: PPOConfig, state: TrainerState, *_: Any, **kwargs: Any) -> None:
        rates = [group.get("initial_lr") for group in kwargs["optimizer"].param_groups if not group.get("is_critic")]
        causes = {
            "its learning rate is 0. Raise learning_rate": all(rate == 0 for rate in rates),
            f"critic_warmup lasts all {state.max_steps} steps. Lower it": args.critic_warmup >= state.max_steps,
            "top_k=1 draws the same completion every time. Raise top_k": args.top_k == 1,
            "every reward has the weight 0. Change reward_weights": args.reward_weights
            and not any(args.reward_weights),
        }
        for cause in filter(causes.get, causes):
            logger.warning("The policy cannot learn from its rewards, since %s.", cause)

    def on_log(self, args: PPOConfig, state: TrainerState, *_: Any, **__: Any) -> None:
        """Once, halfway through the run, from its second quarter."""
        if self._has_judged or state.global_step < max(state.max_steps / 2, _FEWEST_STEPS):
            return
        self._has_judged = True
        logs = [log for log in state.log_history if log["step"] > state.global_step / 2]
        kl, drift, explained = (_median(logs, name) for name in ("kl", "approx_kl", "explained_variance"))
        if abs(kl) < _LEAST_KL or (math.isnan(kl) and 0 < drift < _LEAST_DRIFT):
            logger.warning(
                "The policy has hardly moved in %d steps: its %s is %.1g. Try ten times the learning_rate of %g.",
                *(state.global_step, *(("approx_kl", drift) if math.isnan(kl) else ("kl", kl)), args.learning_rate),
            )
        if explained < _LEAST_EXPLAINED:
            logger.warning(
                "The critic explains nothing after %d steps: explained_variance is %.2f. %s",
                *(state.global_step, explained),
                "Lower critic_learning_rate."
                if args.critic_uses_group and args.group_size > 1
                else "Set critic_uses_group, with num_generations of 4 or more.",
            )

    def see(self, experience: Experience) -> None:
        assert experience.advantages is not None and experience.trained_mask is not None
        if not experience.trained_tokens and on_any_rank(self._accelerator, experience.mask.any()):
            warn_once(
                "Every completion of a rollout was cut off, and mask_truncated_completions leaves nothing to learn "
                "from. Raise max_completion_length, or set missing_eos_penalty in its place."
            )
        has_signal = on_any_rank(self._accelerator, (experience.advantages * experience.trained_mask).any())
        self._idle_rollouts = 0 if has_signal else self._idle_rollouts + 1
        if self._idle_rollouts == _PATIENCE:
            logger.warning(
                "In %d rollouts in a row, no completion did better than another, so the policy has not learned from "
                "them. Raise temperature or num_generations, or look at the rewards with `trl-ext check`.",
                _PATIENCE,
            )


def _median(logs: list[dict[str, Any]], name: str) -> float:
    values = [log[name] for log in logs if log.get(name) is not None]
    return float(median(values)) if values else math.nan
