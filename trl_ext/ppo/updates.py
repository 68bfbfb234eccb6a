"""The half of `PPOTrainer` that learns from a rollout: the loss, the optimizer, and the steps that are held back."""

from typing import Any

import torch
from torch import Tensor, nn

from trl_ext.errors import UsageError
from trl_ext.functional.kl import kl_estimate, kl_loss
from trl_ext.functional.losses import aggregate, value_loss
from trl_ext.functional.masked import masked
from trl_ext.models.scoring import Scores, written_tokens
from trl_ext.ppo.logs import Throughput
from trl_ext.ppo.rollouts import RolloutTrainer

_LEAST_CRITIC_RATE = {"value_head": 1e-4, "model": 1e-5, "reward_model": 1e-5}


class UpdateTrainer(RolloutTrainer):
    """TRL computes the policy loss, under any `loss_type`; the value loss, KL and the entropy bonus are added here."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # TRL's bonus is a mean of means, and its test for a cut-off differs from ours.
        self._entropy_bonus_enabled = self.mask_truncated_completions = False
        self._scores: Scores | None = None
        self._drift_and_tokens = torch.zeros(2, device=self.accelerator.device)
        self._has_drifted = False
        self._is_skipping = False
        self._throughput = Throughput(self._means)
        self.add_callback(self._throughput)

    # The loss

    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> tuple[Tensor | None, ...]:
        """Hand TRL the scores that `_compute_loss` has just made. A rollout gets none: we score it afterwards."""
        scores = self._scores
        return (scores.logps, scores.entropies, scores.aux_loss) if scores else (None, None, None)

    def _compute_loss(self, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
        args, mask = self.args, inputs["completion_mask"] * inputs["tool_mask"]
        self._learn_on_batch(inputs)
        if self._models.critic:
            self._models.critic.trains_policy = not self._is_warming_up
        scores = self._scores = self._models.score_policy(model, inputs, self.aux_loss_enabled)
        try:
            loss = super()._compute_loss(model, inputs)
        finally:
            self._scores = None
        self._means.add("policy_loss", loss.item() * self.current_gradient_accumulation_steps)
        old_logps = inputs.get("old_per_token_logps", scores.logps.detach())
        self._track_drift(kl_estimate(old_logps, scores.logps.detach(), "k3"), mask)

        def reduced(name: str | None, per_token: Tensor) -> Tensor:
            if name:
                self._means.add(name, masked(per_token.detach(), mask).sum().item(), int(mask.sum()))
            mean_tokens = inputs["num_items_in_batch"].clamp(min=1) / (args.world_size * args.steps_per_generation)
            mean = aggregate(per_token, mask, args.loss_type, mean_tokens, args.max_completion_length)
            return mean / self.current_gradient_accumulation_steps

        if args.entropy_coef:
            loss = loss - args.entropy_coef * reduced(None, scores.entropies)
        if args.use_kl_loss:
            ref_logps = inputs["ref_per_token_logps"]
            kl = kl_loss(scores.logps, old_logps, ref_logps, args.kl_loss_type, args.use_bias_correction_kl)
            loss = loss + args.kl_loss_coef * reduced("kl_loss", kl)
        if self._is_warming_up:
            loss = loss * 0  # and not dropped: DDP waits for a gradient of every weight
        if scores.values is not None:
            errors = value_loss(scores.values, inputs["values"], inputs["returns"], args.cliprange_value)
            loss = loss + args.vf_coef * reduced("value_loss", errors)
        return self._require_finite(loss)

    # Steps that are held back

    @property
    def _is_warming_up(self) -> bool:
        return bool(self.state.global_step < self.args.critic_warmup)

    def _track_drift(self, drift: Tensor, mask: Tensor) -> None:
        self._drift_and_tokens += torch.stack([masked(drift, mask).sum(), mask.sum()])
        if self.accelerator.sync_gradients:
            total, tokens = self.accelerator.reduce(self._drift_and_tokens, "sum").tolist()
            self._drift_and_tokens.zero_()
            self._means.add("approx_kl", total, tokens)
            self._has_drifted = total / max(tokens, 1) > (self.args.max_policy_drift or torch.inf)

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        starts_rollout = self._step % self.args._micro_steps_per_rollout == 0
        self._is_skipping = self._has_drifted = self._has_drifted and not starts_rollout
        if self.args.max_policy_drift:
            self._means.add("skipped_updates", self._is_skipping)
        if self._is_warming_up:  # zero gradients alone would leave weight decay at work
            for group in self.optimizer.param_groups:
                if not group.get("is_critic"):
                    group["lr"] = 0.0
        if self._is_skipping:
            self._step += 1
            self.accelerator.sync_gradients = False  # the optimizer does not step without it
            loss = torch.zeros((), device=self.args.device)
        else:
            loss = super().training_step(model, inputs, num_items_in_batch)
        used = self._buffered_inputs[(self._step - 1) % self.args.steps_per_generation]
        self._throughput.add_tokens(int(written_tokens(used).sum()) / self.num_iterations)
        return loss

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        return 0.0 if self._is_skipping else super()._clip_grad_norm(model)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        return None if self._is_skipping else super()._get_grad_norm(model, grad_norm)

    # The optimizer

    def _check_optimizer(self) -> None:
        plugin = self.accelerator.state.deepspeed_plugin
        if self._models.critic and plugin and {"optimizer", "scheduler"} & plugin.deepspeed_config.keys():
            raise UsageError(
                'The "optimizer" and "scheduler" of a DeepSpeed config cannot give the critic its own learning rate. '
                "Remove them, and use the options optim and lr_scheduler_type."
            )
        if self._models.critic and self.lr_scheduler is not None:
            raise UsageError(
                "A scheduler passed in `optimizers` was built before the critic, and cannot set its learning rate. "
                "Pass (optimizer, None), and set lr_scheduler_type."
            )

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        """Trainer's optimizer, with the critic's weights moved to a group of their own."""
        optimizer, critic = super().create_optimizer(model), self._models.critic
        if critic is None or any(group.get("is_critic") for group in optimizer.param_groups):
            return optimizer
        own = [parameter for parameter in critic.parameters() if parameter.requires_grad]
        own_ids = set(map(id, own))
        for group in optimizer.param_groups:
            group["params"] = [parameter for parameter in group["params"] if id(parameter) not in own_ids]
        optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
        rate = self.args.critic_learning_rate
        if rate is None:
            rate = max(self.args.learning_rate, _LEAST_CRITIC_RATE[critic.kind])
        optimizer.add_param_group({"params": own, "lr": rate, "weight_decay": 0.0, "is_critic": True})
        return optimizer
