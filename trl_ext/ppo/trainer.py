"""`PPOTrainer`: setting a run up, saving it and resuming it. `rollouts` and `updates` hold the loop's two halves."""

import logging
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device
from datasets import Dataset, IterableDataset
from peft import PeftConfig
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerBase, TrainerCallback, TrainerState, TrainingArguments
from transformers.trainer_utils import TrainOutput

from trl_ext.data.stored import read_json, write_json
from trl_ext.errors import UsageError, as_usage_error
from trl_ext.evaluation.examiner import Examiner
from trl_ext.models.critic import CRITIC_FILE
from trl_ext.models.frozen import FrozenPolicy
from trl_ext.models.loading import Policy
from trl_ext.models.scoring import without_adapter_wrapper
from trl_ext.ppo.config import PPOConfig
from trl_ext.ppo.credit import CreditAssigner
from trl_ext.ppo.environment import Environment
from trl_ext.ppo.episodes import EpisodePlayer
from trl_ext.ppo.inputs import as_episode_rows, blank_rows, build_rewards, check_arguments, check_train_dataset
from trl_ext.ppo.logs import log_samples
from trl_ext.ppo.models import PPOModels, check_policy, without_critic
from trl_ext.ppo.multi_turn import MultiTurnTrainer
from trl_ext.training.options import overridden, read_options
from trl_ext.training.text_inputs import build_prompt_encoder, load_model_and_tokenizer

logger = logging.getLogger(__name__)

_STATE_FILE = "ppo_state.json"
_STATE_VERSION = 1
# A stored rollout is shaped by these, and fits no run in which one differs.
_LAYOUT = (
    *("world_size", "per_device_train_batch_size", "gradient_accumulation_steps", "steps_per_generation"),
    *("num_iterations", "num_generations", "adv_estimator", "uses_reference", "freeze_encoder"),
    "keep_history",
)
# A rollout in use outlives a change of these, and of Trainer's own options. Any other may have gone into its making.
_AFTER_THE_ROLLOUT = (
    "eval_",
    "critic_",
    "log_",
    "num_logged_",
    "num_completions_to_",
    "reward_workers",
    "vllm_server_",
)


class PPOTrainer(MultiTurnTrainer):
    """PPO and its critic-free relatives, for causal and encoder-decoder models.

    The arguments are `trl.GRPOTrainer`'s, but for `tools`. Among `reward_funcs`, an `Instructor` is paid sentence by
    sentence, and a verl `compute_score` function is called as verl calls it. `environment_factory` makes an
    `Environment`, for episodes of several turns; then `reward_funcs` and the data's prompts are optional.
    `examiner` chooses what evaluation measures beside the reward.
    """

    _tag_names = ["trl", "trl_ext", "ppo"]  # noqa: RUF012
    _name = "PPO"
    _paper = {"title": "Proximal Policy Optimization Algorithms", "id": "1707.06347"}  # noqa: RUF012

    def __init__(
        self,
        model: str | Policy,
        reward_funcs: Any = None,
        args: PPOConfig | None = None,
        train_dataset: Dataset | IterableDataset | None = None,
        eval_dataset: Dataset | dict[str, Dataset] | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        reward_processing_classes: Any = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: PeftConfig | None = None,
        tools: Any = None,
        rollout_func: Any = None,
        environment_factory: Callable[[], Environment] | None = None,
        *,
        examiner: Examiner | None = None,
    ) -> None:
        args = PPOConfig() if args is None else args
        check_arguments(args, tools, rollout_func, environment_factory)
        self._rewards = build_rewards(reward_funcs, reward_processing_classes, args, environment_factory is not None)
        loaded_from = str(model) if isinstance(model, str | Path) else ""
        policy, tokenizer = load_model_and_tokenizer(loaded_from or model, processing_class, quantization_config, args)
        check_policy(policy, args, peft_config)
        self._prompt_encoder = build_prompt_encoder(args, policy, tokenizer)
        player, self._has_own_rows = None, train_dataset is not None
        if environment_factory is not None:
            if args.keep_history and policy.config.is_encoder_decoder:
                raise UsageError("An encoder-decoder model reads one observation a turn. Set keep_history to false.")
            self._prompt_encoder = replace(self._prompt_encoder, may_be_empty=True)
            player = EpisodePlayer(environment_factory, self._prompt_encoder, args.max_turns, args.keep_history)
            train_dataset = (
                blank_rows(args) if train_dataset is None else as_episode_rows(train_dataset, "train_dataset")
            )
        train_dataset = check_train_dataset(train_dataset, self._prompt_encoder, args)

        base = without_adapter_wrapper(policy)
        own_forward = {"forward": vars(base)["forward"]} if "forward" in vars(base) else {}
        # We have applied these, or will: TRL would warn of the first, and refuse the others.
        ours = {"model_init_kwargs": None, "reward_weights": self._rewards.weights, "sync_ref_model": False}
        with overridden(args, **ours), as_usage_error():
            super().__init__(
                model=policy,
                reward_funcs=[reward.function for reward in self._rewards.rewards],
                args=args,
                train_dataset=train_dataset,
                eval_dataset=eval_dataset,
                processing_class=tokenizer,
                callbacks=callbacks,
                optimizers=optimizers,
                peft_config=peft_config,
                rollout_func=rollout_func,
            )
        del base.forward  # TRL's fused head, which serves causal models alone
        vars(base).update(own_forward)

        self._loaded_from += [loaded_from, args.critic_model_name_or_path]
        self.reward_func_names = self._rewards.names
        self.examiner = examiner or Examiner()
        self._stop_ids = [token for token in self.eos_token_ids if token is not None]
        self._stop_ids = self.eos_token_ids[:] = self._sampling().stop_ids  # the user's `eos_token_id`, if any
        self._credit = CreditAssigner(args)
        self._models = PPOModels(
            self.model, tokenizer, args, self.accelerator, loaded_from=loaded_from, new_adapter=peft_config
        )
        reference = self._models.reference
        self.ref_model = reference.runner if reference and reference.is_separate else None
        if reference and args.sync_ref_model:
            self.add_callback(_SyncReference(reference))
        if args.use_vllm:
            all_weights = self.vllm_generation._iter_named_params
            self.vllm_generation._iter_named_params = lambda: without_critic(all_weights())
        self._check_optimizer()
        by_function = [f"rewards/{name}" for name in self._rewards.names] if len(self._rewards.names) > 1 else []
        if player:
            self._use_environment(player)
        self._check_evaluation(None if player else ["reward", *by_function])

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        """Train. `resume_from_checkpoint` defaults to the config's option of that name."""
        self._step, self._has_drifted = 0, False
        self._buffered_inputs: list[dict[str, Tensor]] | None = None
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._rewards.close()

    def get_train_dataloader(self) -> DataLoader[Any]:
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        with overridden(self.args, seed=seed):  # TRL shuffles a stream by `seed` alone
            return super().get_train_dataloader()

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().evaluate(*args, **kwargs)
        finally:
            if not self.is_in_train:
                self._rewards.close()

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self._samples and self.model.training and self.is_world_process_zero():
            log_samples(self.args, self.state.global_step, self._samples)
            self._samples = []
        super().log(logs, start_time)

    # Saving and resuming

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Tensor] | None = None) -> None:
        frozen_adapter = self._models.frozen_adapter_weights()
        super()._save(output_dir, state_dict and state_dict | frozen_adapter)
        self._models.save_beside_policy(Path(output_dir or self.args.output_dir), self.args.should_save)

    def _train_fingerprint(self) -> str | None:
        return super()._train_fingerprint() if self._has_own_rows else None

    def _layout(self) -> dict[str, Any]:
        return {name: getattr(self.args, name) for name in _LAYOUT}

    def _rollout_file(self, folder: Path) -> Path:
        return folder / f"rollout_{self.args.process_index}.pt"

    def _save_run_state(self, folder: Path) -> None:
        super()._save_run_state(folder)
        for copy in self._models.frozen_copies:
            copy.save(folder, self.args.should_save)
        if self._step % self.args._micro_steps_per_rollout:
            torch.save(self._buffered_inputs, self._rollout_file(folder))
        if self.args.should_save:
            progress = {"micro_step": self._step, "rollouts": self._num_rollouts, "has_drifted": self._has_drifted}
            state = progress | self._credit.state_dict() | {"layout": self._layout()}
            write_json(folder / _STATE_FILE, state, _STATE_VERSION)

    def _check_resumable(self, checkpoint: Path) -> None:
        then, has_critic = read_options(checkpoint), (checkpoint / CRITIC_FILE).exists()
        way_out = "Resume with that, or start a new run with the checkpoint as the model."
        if has_critic != bool(self._models.critic):
            raise UsageError(
                f"{checkpoint} has {'a' if has_critic else 'no'} {CRITIC_FILE}, unlike a run with adv_estimator="
                f'"{self.args.adv_estimator}": it was trained with "{then["adv_estimator"]}". {way_out}'
            )
        if then["freeze_encoder"] != self.args.freeze_encoder:
            raise UsageError(f"{checkpoint} trained other weights: freeze_encoder={then['freeze_encoder']}. {way_out}")
        if self._models.critic:
            self._models.critic.check(checkpoint)
        super()._check_resumable(checkpoint)

    def _load_run_state(self, folder: Path, same_world_size: bool) -> None:
        super()._load_run_state(folder, same_world_size)
        state = read_json(folder / _STATE_FILE, _STATE_VERSION)
        changed = self._changes_since(folder)
        self._credit.load_state_dict(state | {"kl_coef": self.args.kl_coef} if "kl_coef" in changed else state)
        self._num_rollouts = state["rollouts"]
        for copy in self._models.frozen_copies:
            copy.load(folder)
        layout = self._layout()
        changes = [
            f"{name} was {then}, now {layout[name]}" for name, then in state["layout"].items() if layout[name] != then
        ]
        path = self._rollout_file(folder)
        if path.exists():
            kept = {spec.name for spec in fields(TrainingArguments)} | layout.keys()
            changes += [
                f"the rollout in use was made before the change of {words}"
                for name, words in changed.items()
                if name not in kept and not name.startswith(_AFTER_THE_ROLLOUT)
            ]
        if changes or self.args.ignore_data_skip:
            reasons = "; ".join(changes).replace("world_size", "the world size") or "ignore_data_skip is set"
            logger.warning("Resuming from a fresh rollout, so not bit for bit: %s.", reasons)
            return
        self._step, self._has_drifted = state["micro_step"], state["has_drifted"]
        # Between rollouts the list is empty, and not None, which would make TRL guess the step.
        stored = torch.load(path, "cpu", weights_only=True) if path.exists() else []
        self._buffered_inputs = send_to_device(stored, self.accelerator.device)

    def _load_weights(self, folder: Path) -> None:
        super()._load_weights(folder)
        if self._models.critic:
            self._models.critic.load(folder)


class _SyncReference(TrainerCallback):
    """TRL's `sync_ref_model`, for a policy with a critic or an adapter."""

    def __init__(self, reference: FrozenPolicy) -> None:
        self._reference = reference

    def on_step_end(self, args: PPOConfig, state: TrainerState, *_: Any, **__: Any) -> None:
        if state.global_step % args.ref_model_sync_steps == 0:
            self._reference.follow(args.ref_model_mixup_alpha)
