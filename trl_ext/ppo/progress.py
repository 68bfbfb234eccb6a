"""Where a PPO run stands, beside its weights and its optimizer; and that in a checkpoint."""

import logging
from dataclasses import dataclass, fields
from pathlib import Path

import torch
from accelerate.utils import send_to_device
from transformers import TrainingArguments

from trl_ext.data.stored import read_json, write_json
from trl_ext.ppo.batches import Buffer
from trl_ext.ppo.config import PPOConfig
from trl_ext.ppo.credit import CreditAssigner
from trl_ext.ppo.loss import PPOLoss
from trl_ext.runs.resuming import changes_since

logger = logging.getLogger(__name__)

_STATE_FILE = "ppo_state.json"
_STATE_VERSION = 1
# A stored rollout is shaped by these, and fits no run in which one differs.
_LAYOUT = (
    *("world_size", "per_device_train_batch_size", "gradient_accumulation_steps", "steps_per_generation"),
    *("num_iterations", "num_generations", "adv_estimator", "uses_reference", "freeze_encoder", "keep_history"),
)
# A rollout in use outlives a change of these, and of Trainer's own options. Any other may have gone into its making.
_AFTER_THE_ROLLOUT = (
    *("eval_", "critic_", "log_", "num_logged_", "num_completions_", "reward_workers", "vllm_server_"),
    "per_device_sampling_batch_size",
)


@dataclass
class Progress:
    args: PPOConfig
    buffer: Buffer
    credit: CreditAssigner
    loss: PPOLoss
    num_rollouts: int = 0

    def save(self, folder: Path, rewards: list[str]) -> None:
        if self.buffer.remaining:
            torch.save(self.buffer.batches, self._rollout_file(folder))
        if self.args.should_save:
            state = {"micro_step": self.buffer.position, "rollouts": self.num_rollouts}
            state |= {"has_drifted": self.loss.has_drifted, **self.credit.state_dict()}
            layout = {name: getattr(self.args, name) for name in _LAYOUT}
            write_json(folder / _STATE_FILE, state | {"layout": layout, "rewards": rewards}, _STATE_VERSION)

    def load(self, folder: Path, global_step: int, rewards: list[str]) -> None:
        args, path = self.args, self._rollout_file(folder)
        state, changed = read_json(folder / _STATE_FILE, _STATE_VERSION), changes_since(folder, args)
        self.credit.load_state_dict(state | {"kl_coef": args.kl_coef} if "kl_coef" in changed else state)
        self.num_rollouts = state["rollouts"]
        reasons = [
            f"{name.replace('world_size', 'the world size')} was {then}, now {getattr(args, name)}"
            for name, then in state["layout"].items()
            if getattr(args, name) != then
        ]
        kept = {spec.name for spec in fields(TrainingArguments)} | {*_LAYOUT}
        reasons += [
            f"the rollout in use was made before the change of {words}"
            for name, words in changed.items()
            if path.exists() and name not in kept and not name.startswith(_AFTER_THE_ROLLOUT)
        ]
        if state.get("rewards", rewards) != rewards:
            logger.warning("Resuming with other rewards: %s, where they were %s.", rewards, state["rewards"])
            reasons += ["the rollout in use was paid by other rewards"] * path.exists()
        if reasons or args.ignore_data_skip:
            said = "; ".join(reasons) or "ignore_data_skip is set"
            logger.warning("Resuming from a fresh rollout, so not bit for bit: %s.", said)
            # Where Trainer puts the loader, which repeats a rollout's rows once for each micro-batch.
            self.buffer.position = 0 if args.ignore_data_skip else global_step * args.gradient_accumulation_steps
            return
        self.buffer.position, self.loss.has_drifted = state["micro_step"], state["has_drifted"]
        if path.exists():
            self.buffer.restore(send_to_device(torch.load(path, "cpu", weights_only=True), args.device))

    def _rollout_file(self, folder: Path) -> Path:
        return folder / f"rollout_{self.args.process_index}.pt"
