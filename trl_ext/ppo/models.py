"""The models of a PPO run, together: policy, critic, reference and NLPO's copy."""

import shutil
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from peft import PeftConfig, PeftModel
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainerCallback, TrainerState
from trl.models import prepare_deepspeed

from trl_ext.errors import UsageError, as_usage_error, warn_once
from trl_ext.functional.masked import spread
from trl_ext.models.critic import CRITIC_FILE, CRITIC_PREFIX, Critic, build_critic
from trl_ext.models.families import adapt
from trl_ext.models.fast.layers import faster_products
from trl_ext.models.fast.shortcuts import Shortcut, switched_off, uses
from trl_ext.models.frozen import FrozenPolicy
from trl_ext.models.internals import set_unsaved_keys, unsaved_keys
from trl_ext.models.loading import Policy, disable_dropout, load_tokenizer
from trl_ext.models.positions import rope_threshold
from trl_ext.models.scoring import Batch, Scores, score, written_tokens
from trl_ext.models.weights import is_partitioned, read_weight, shard_frozen
from trl_ext.options.run import read_options
from trl_ext.ppo.batches import by_prompt_length, split_turns, take_rows, trim
from trl_ext.ppo.config import PPOConfig
from trl_ext.ppo.experience import Experience, with_width
from trl_ext.ppo.nlpo import TopPMask

_ROUNDING = 2e-4  # between float32 log-probabilities from sampling and from one pass
_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_LEAST_CRITIC_RATE = {"value_head": 1e-4, "model": 1e-5, "reward_model": 1e-5}


class PPOModels:
    def __init__(
        self,
        policy: Policy,
        tokenizer: PreTrainedTokenizerBase,
        args: PPOConfig,
        accelerator: Accelerator,
        *,
        loaded_from: str,
        new_adapter: PeftConfig | None,
    ) -> None:
        self.policy, self._args, self._accelerator = policy, args, accelerator
        earlier_critic = policy._modules.pop("critic", None)
        self.freeze_encoder()
        self.reference = self._freeze("reference", _changes_nothing(new_adapter)) if args.uses_reference else None
        self.nlpo = None
        if args.nlpo_top_p:
            special_ids = tokenizer.all_special_ids
            self.nlpo = TopPMask(self._freeze("nlpo"), args.nlpo_top_p, args.nlpo_min_tokens, special_ids)
        self.critic: Critic | None = None
        if args.estimator.needs_critic:
            name = args.critic_model_name_or_path
            if earlier_critic is None or name:
                earlier_critic = build_critic(policy, loaded_from, name, args.trust_remote_code)
            self._attach(earlier_critic, tokenizer)
        if args.disable_dropout:
            disable_dropout(policy)

    def freeze_encoder(self) -> None:
        if self._args.freeze_encoder:
            self.policy.get_encoder().requires_grad_(False)
            self.policy.get_input_embeddings().requires_grad_(False)

    def _freeze(self, name: str, is_base_model: bool = False) -> FrozenPolicy:
        accelerator = self._accelerator
        is_deepspeed, is_fsdp = self._args.deepspeed_plugin is not None, accelerator.distributed_type == "FSDP"
        frozen = FrozenPolicy(
            self.policy,
            name,
            is_base_model=is_base_model and not (self._args.sync_ref_model or self._args.sft_steps),
            share_frozen=not is_deepspeed and not is_fsdp,
            for_sharding=is_fsdp,
        )
        if is_deepspeed or is_fsdp:
            frozen.prepare(lambda model: (prepare_deepspeed if is_deepspeed else shard_frozen)(model, accelerator))
            if is_fsdp and frozen.is_separate and self._args.sync_ref_model:
                frozen.model.float()
        elif accelerator.mixed_precision in _HALVES and not self._args.sync_ref_model:  # whose small steps need float32
            frozen.hold_in(_HALVES[accelerator.mixed_precision])
        return frozen

    def _attach(self, critic: Critic, tokenizer: PreTrainedTokenizerBase) -> None:
        """As a child of the policy, the critic is wrapped, sharded and stepped along with it."""
        if name := self._args.critic_model_name_or_path:
            _check_vocabulary(critic.backbone, tokenizer, self.policy.get_input_embeddings().num_embeddings, name)
        if not is_partitioned(self.policy):
            critic.to(self.policy.get_output_embeddings().weight.device)
        if critic.backbone is not None:
            adapt(critic.backbone, switched_off(self.policy))
            if self._args.activation_checkpointing:  # Trainer's call does not reach it beside an adapter
                _checkpoint_activations(critic.backbone, self._args.activation_checkpointing_kwargs or {})
        self.critic = self.policy.critic = critic
        if not isinstance(self.policy, PeftModel):  # which saves its adapter alone
            own_keys = {CRITIC_PREFIX + key for key in critic.state_dict()}
            set_unsaved_keys(self.policy, own_keys | unsaved_keys(self.policy))

    @property
    def frozen_copies(self) -> list[FrozenPolicy]:
        return [copy for copy in (self.reference, self.nlpo and self.nlpo.copy) if copy]

    def after_rollouts(self, count: int) -> None:
        """Call it before each rollout, with the number made so far."""
        if self.nlpo and count and count % self._args.nlpo_refresh_rollouts == 0:
            self.nlpo.copy.follow()

    # Scoring

    def score_policy(self, runner: nn.Module, batch: Batch, with_aux_loss: bool, trains_policy: bool) -> Scores:
        """With gradients, through the wrapped model `runner`."""
        if self.critic:
            self.critic.trains_policy = trains_policy
        rows, restore = self._as_read(batch)
        scores = self._score(runner, rows, self._allowed(rows), with_aux_loss)
        values = None if scores.values is None else restore(scores.values)
        aux_loss = scores.aux_loss
        if with_aux_loss and aux_loss is None:  # Llama 4 computes none, nor does a Granite without experts
            aux_loss = scores.logps.new_zeros(())
            if self._args.router_aux_loss_coef:
                warn_once("router_aux_loss_coef has no effect: this model computes no load-balancing loss.")
        return Scores(restore(scores.logps), restore(scores.entropies), values, aux_loss)

    def cross_entropy(self, runner: nn.Module, batch: Batch) -> Tensor:
        """Per token of `batch`'s completions, over the whole vocabulary."""
        with self._accelerator.autocast():
            return -score(runner, self.policy, batch, temperature=1.0).logps.sum() / batch["completion_mask"].sum()

    def _as_read(self, batch: Batch) -> tuple[Batch, Callable[[Tensor], Tensor]]:
        """The rows that the policy read while sampling, and what gives their results `batch`'s shape."""
        if self._args.keep_history or "policy_mask" not in batch:
            return batch, lambda result: result
        turns, written = split_turns(batch), written_tokens(batch)
        return turns, lambda each: spread(each[written_tokens(turns)], written)

    def _score(self, runner: nn.Module, batch: Batch, allowed: Tensor | None, with_aux_loss: bool = False) -> Scores:
        with self._accelerator.autocast():
            how: dict[str, Any] = {"allowed": allowed, "critic": self.critic, "with_aux_loss": with_aux_loss}
            return score(runner, self.policy, batch, self._args.temperature, **how)

    def _needs_scores(self, rows: int) -> bool:
        """Not when one optimizer step learns from a whole rollout, and computes the same log-probabilities itself."""
        uses = -(-rows // self._args.per_device_train_batch_size) * self._args.num_iterations
        is_on_policy = self._args.gradient_accumulation_steps % uses == 0
        return not is_on_policy or bool(self.critic or self.reference)

    def sampling_options(self, rows: int, has_environment: bool) -> dict[str, Any]:
        """The arguments of `sample` for a rollout."""
        options: dict[str, Any] = {"restrict": self.nlpo and self.nlpo.reader}
        options["with_candidates"] = bool(self._args.keep_sampling_mask and self._args.top_k)
        return options | self._scores_from_sampling() if self._needs_scores(rows) and not has_environment else options

    def _scores_from_sampling(self) -> dict[str, Any]:
        """Arguments that have `sample` score what it writes, where that can stand in for a pass of the policy.

        In half precision, reading token by token rounds otherwise than the update does, and the first ratio would not
        be 1; nor would it for a row that outgrows LongRoPE's threshold. A sharded critic can only run inside the
        policy's own pass.
        """
        if not uses(self.policy, Shortcut.SAMPLED_SCORES) or rope_threshold(self.policy.config):
            return {}
        accelerator, critic = self._accelerator, self.critic
        is_exact = accelerator.mixed_precision == "no" and self.policy.dtype == torch.float32
        is_rounded = self._args.tf32 or getattr(self.policy, "is_quantized", False)
        if not is_exact or is_rounded or accelerator.distributed_type in ("DEEPSPEED", "FSDP"):
            return {}
        return {"with_logps": True, "value_head": critic.head if critic and critic.backbone is None else None}

    @torch.no_grad()
    def score(self, experience: Experience) -> Experience:
        """Add the log-probabilities and values that the run needs, and that sampling did not give."""
        if not self._needs_scores(len(experience.mask)):
            return experience
        args, batch, width = self._args, experience.as_batch(), experience.mask.shape[1]
        known = {
            name: getattr(experience, name) for name in ("logps", "values") if getattr(experience, name) is not None
        }
        parts = by_prompt_length(batch, args.per_device_train_batch_size)
        scored = [self._score_part(trim(take_rows(batch, rows), args.pad_to_multiple_of), known) for rows in parts]
        in_order = torch.cat(parts).argsort()
        scores = known | {
            name: torch.cat([with_width(part[name], width) for part in scored])[in_order] for name in scored[0]
        }
        if self.reference and torch.allclose(scores["logps"], scores["ref_logps"], atol=_ROUNDING, rtol=0):
            scores["logps"] = scores["ref_logps"]  # or, while nothing is rewarded, Adam would follow the rounding
        return replace(experience, **scores)

    def _score_part(self, batch: Batch, known: Collection[str]) -> dict[str, Tensor]:
        batch, restore = self._as_read(batch)
        allowed = self._allowed(batch) if self.reference or "logps" not in known else None
        result = {}
        if "logps" not in known:
            scores = self._score(self.policy, batch, allowed)
            result = {"logps": scores.logps} | ({} if scores.values is None else {"values": scores.values})
        elif self.critic and "values" not in known:
            result["values"] = spread(self.critic(None, batch), written_tokens(batch))
        if reference := self.reference:
            with reference.active(), self._accelerator.autocast(), faster_products(reference.model):
                scored = score(reference.runner, reference.model, batch, self._args.temperature, allowed=allowed)
            result["ref_logps"] = scored.logps
        return {name: restore(per_token) for name, per_token in result.items()}

    @torch.no_grad()
    def _allowed(self, batch: Batch) -> Tensor | None:
        """The tokens that NLPO allowed at each position. A sampling mask holds none but those already."""
        if not self.nlpo or "sampling_mask" in batch:
            return None
        with self._accelerator.autocast():
            return self.nlpo.for_batch(batch)

    # Saving

    def check_resumable(self, checkpoint: Path) -> None:
        args, then, has_critic = self._args, read_options(checkpoint), (checkpoint / CRITIC_FILE).exists()
        way_out = "Resume with that, or start a new run with the checkpoint as the model."
        if has_critic != bool(self.critic):
            raise UsageError(
                f"{checkpoint} has {'a' if has_critic else 'no'} {CRITIC_FILE}, unlike a run with adv_estimator="
                f'"{args.adv_estimator}": it was trained with "{then["adv_estimator"]}". {way_out}'
            )
        if then["freeze_encoder"] != args.freeze_encoder:
            raise UsageError(f"{checkpoint} trained other weights: freeze_encoder={then['freeze_encoder']}. {way_out}")
        if self.critic:
            self.critic.check(checkpoint)

    def frozen_adapter_weights(self) -> dict[str, Tensor]:
        """A frozen encoder's part of the adapter, which ZeRO-3 leaves out of the weights that it gathers."""
        if not (isinstance(self.policy, PeftModel) and is_partitioned(self.policy)):
            return {}
        return {
            name: read_weight(parameter).cpu()
            for name, parameter in self.policy.named_parameters()
            if self.policy.active_adapter in name.split(".") and not parameter.requires_grad
        }

    def save_beside_policy(self, folder: Path, should_write: bool) -> None:
        if self.critic:
            weights = {name: read_weight(parameter).cpu() for name, parameter in self.critic.named_parameters()}
            if should_write:
                self.critic.save(folder, weights)
        if should_write:
            for copy in self.frozen_copies:
                if copy.adapter:  # PEFT writes every adapter; only a checkpoint needs these, and has them
                    shutil.rmtree(folder / copy.adapter, ignore_errors=True)


class SyncReference(TrainerCallback):
    """TRL's `sync_ref_model`, for a policy with a critic or an adapter."""

    def __init__(self, reference: FrozenPolicy) -> None:
        self._reference = reference

    def on_step_end(self, args: PPOConfig, state: TrainerState, *_: Any, **__: Any) -> None:
        if state.global_step % args.ref_model_sync_steps == 0:
            self._reference.follow(args.ref_model_mixup_alpha)


def without_critic(named_weights: Iterator[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    return (pair for pair in named_weights if not pair[0].startswith(CRITIC_PREFIX))


def _checkpoint_activations(model: PreTrainedModel, settings: Any) -> None:
    of_layers = {name: value for name, value in settings.items() if name in ("every_n_layers", "offload")}
    of_torch = {name: value for name, value in settings.items() if name not in of_layers}
    with as_usage_error():
        model.activation_checkpointing_enable(of_torch or None, **of_layers)


def _changes_nothing(adapter: PeftConfig | None) -> bool:
    """Whether a new adapter starts as the identity, and leaves the base weights alone for good."""
    return getattr(adapter, "init_lora_weights", None) in (True, "gaussian") and getattr(adapter, "bias", "") == "none"


def _check_vocabulary(
    backbone: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, policy_size: int, name: str
) -> None:
    ours = tokenizer.get_vocab()
    has_tokenizer = not Path(name).is_dir() or (Path(name) / "tokenizer_config.json").exists()
    theirs = load_tokenizer(name).get_vocab() if has_tokenizer else {}
    is_too_small = backbone.get_input_embeddings().num_embeddings < min(len(ours), policy_size)
    if is_too_small or any(ours.get(token, id_) != id_ for token, id_ in theirs.items()):
        raise UsageError(
            f'The critic "{name}" has another vocabulary than the policy, whose tokens it must read. '
            "Pass a model of the policy's family, or use the value head.",
            option="critic_model_name_or_path",
        )


def check_optimizer(critic: Critic | None, given_scheduler: LRScheduler | None, args: PPOConfig) -> None:
    plugin = args.deepspeed_plugin
    if critic and plugin and {"optimizer", "scheduler"} & plugin.deepspeed_config.keys():
        raise UsageError(
            'The "optimizer" and "scheduler" of a DeepSpeed config cannot give the critic its own learning rate. '
            "Remove them, and use the options optim and lr_scheduler_type."
        )
    if critic and given_scheduler is not None:
        raise UsageError(
            "A scheduler passed in `optimizers` was built before the critic, and cannot set its learning rate. "
            "Pass (optimizer, None), and set lr_scheduler_type."
        )


def give_critic_its_group(optimizer: Optimizer, critic: Critic | None, args: PPOConfig) -> Optimizer:
    if critic is None or any(group.get("is_critic") for group in optimizer.param_groups):
        return optimizer
    own = [parameter for parameter in critic.parameters() if parameter.requires_grad]
    own_ids = set(map(id, own))
    for group in optimizer.param_groups:
        group["params"] = [parameter for parameter in group["params"] if id(parameter) not in own_ids]
    optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
    rate = args.critic_learning_rate
    if rate is None:
        rate = max(args.learning_rate, _LEAST_CRITIC_RATE[critic.kind])
    optimizer.add_param_group({"params": own, "lr": rate, "weight_decay": 0.0, "is_critic": True})
    return optimizer
