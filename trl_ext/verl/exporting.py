"""From our options to a verl command."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Any

from trl import ModelConfig

from trl_ext.errors import UsageError
from trl_ext.functional.estimators import get_estimator
from trl_ext.ppo import PPOConfig
from trl_ext.rewards.named import dotted_name
from trl_ext.verl import names
from trl_ext.verl.names import ACTOR, MODEL, OVERLONG, ROLLOUT
from trl_ext.verl.values import write_value

_DEFAULTS = {
    spec.name: spec.default for each in (ModelConfig, PPOConfig) for spec in fields(each) if spec.default is not MISSING
}
_DEFAULT_GROUP_SIZE = 8
_BUILT_IN_REWARD = re.compile(r"rouge\w*|final_answer|entailment(:.*)?|(judge|remote|classifier):.*|.+:[^/\\]+")


@dataclass(frozen=True)
class VerlCommand:
    arguments: list[str]
    """`python3 -m verl.trainer.main_ppo` and its overrides, not yet quoted for a shell."""
    not_carried_over: list[str]
    """Each thing that verl would do otherwise, with the reason."""

    def __str__(self) -> str:
        """The command for bash."""
        return shlex.join(self.arguments)


class _Source:
    """Our options. Each is noted as it is read, so that those that remain can be listed."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._values, self._read = _DEFAULTS | dict(options), set[str]()
        self.notes: list[str] = []
        if self["beta"]:
            self._values |= {"use_kl_loss": True, "kl_loss_coef": self["beta"]}
        if self["num_generations"] is None:
            needs_group = get_estimator(self["adv_estimator"]).needs_group
            self._values["num_generations"] = _DEFAULT_GROUP_SIZE if needs_group else 1

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        return self._values.get(name)

    def leave(self, name: str, reason: str) -> None:
        self.notes.append(f"{name}={self[name]}: {reason}")

    def unread(self) -> list[str]:
        return [name for name, value in self._values.items() if name not in self._read and value != _DEFAULTS.get(name)]


def to_verl(options: Mapping[str, Any], num_processes: int = 1) -> VerlCommand:
    """Convert the options of `trl-ext ppo` to the nearest verl command.

    Args:
        options: Values by option name. Those left out have the defaults of `PPOConfig` and TRL's `ModelConfig`.
        num_processes: The number of GPUs that the options' batch sizes are meant for.

    Returns:
        An object whose `str` is the command for bash, and whose `not_carried_over` lists what verl would do differently
        and why.

    Raises:
        UsageError: If verl has no equivalent run.
    """
    source = _Source(options)
    if source["adv_estimator"] not in names.ESTIMATORS:
        raise UsageError(
            f'verl has no adv_estimator="{source["adv_estimator"]}". Choose one of: {", ".join(names.ESTIMATORS)}.'
        )
    if source["freeze_encoder"]:
        raise UsageError("verl trains no encoder-decoder models. Choose a causal model.")
    tables = [names.SAME, *(table for switch, values, table in names.SAME_WHEN if source[switch] in values)]
    overrides: dict[str, Any] = {}
    for key, (name, _, default) in (pair for table in tables for pair in table.items()):
        is_unset = name == "project" and source[name] == _DEFAULTS[name]
        overrides[key] = None if is_unset or source[name] == default else source[name]
    if (source["max_grad_norm"] or 0) <= 0:  # no clipping here; verl would clip every gradient to nothing
        del overrides[f"{ACTOR}.grad_clip"]
        source.leave("max_grad_norm", "verl always clips gradients. Its limit will be 1.")
    if source["adv_estimator"] == "gae" and source["cliprange_value"] is None:
        source.leave("cliprange_value", "verl always clips values. Its limit will be 0.5.")
    batches, steps_per_rollout = _batches(source, num_processes)
    overrides |= batches | _data(source) | _models(source) | _loss(source) | _rewards(source)
    overrides |= _sampling(source) | _schedule(source, steps_per_rollout) | _trainer(source, num_processes)
    for name in source.unread():
        source.leave(name, "it has no equivalent.")
    words = [
        f"{'+' * key.startswith(OVERLONG)}{key}={write_value(value)}"
        for key, value in sorted(overrides.items())
        if value is not None
    ]
    return VerlCommand(["python3", "-m", "verl.trainer.main_ppo", *words], source.notes)


def _batches(source: _Source, processes: int) -> tuple[dict[str, Any], int]:
    micro, group = source["per_device_train_batch_size"], source["num_generations"]
    accumulation = source["gradient_accumulation_steps"]
    micro_batches = source["steps_per_generation"] or accumulation
    rollout, step = (
        source["generation_batch_size"] or micro * processes * micro_batches,
        micro * processes * accumulation,
    )
    if min(step, group) < 1 or step % group or rollout % step:
        raise UsageError(
            f"verl steps on whole groups, within one rollout. Here a step has {step} completions, a group {group} and "
            f"a rollout {rollout}. Change gradient_accumulation_steps, so that each divides the next larger one."
        )
    scored = [f"{ACTOR}.ppo", f"{ROLLOUT}.log_prob"]
    scored += ["actor_rollout_ref.ref.log_prob"] * (source["use_kl_loss"] or source["use_kl_in_reward"])
    scored += ["critic.ppo"] * (source["adv_estimator"] == "gae")
    sizes = {"data.train_batch_size": rollout // group, f"{ACTOR}.ppo_mini_batch_size": step // group}
    micro_sizes = {f"{each}_micro_batch_size_per_gpu": micro for each in scored}
    return sizes | micro_sizes, rollout // step * source["num_iterations"]


def _data(source: _Source) -> dict[str, Any]:
    overrides: dict[str, Any] = {}
    for split, theirs in (("train", "train"), ("eval", "val")):
        path = source[f"{split}_file"]
        overrides |= {f"data.{theirs}_files": path, f"data.{theirs}_max_samples": source[f"max_{split}_samples"]}
        if not (path or "").endswith(".parquet"):
            source.notes.append(f"verl needs data.{theirs}_files: Parquet rows with a chat in the prompt column.")
    if source["max_prompt_length"] is None:
        source.notes.append("max_prompt_length is not set, and verl's limit is 512 tokens.")
    if source["truncation"] == "drop":
        return overrides | {"data.filter_overlong_prompts": True}
    return overrides | {"data.truncation": source["truncation"]}


def _models(source: _Source) -> dict[str, Any]:
    overrides: dict[str, Any] = {}
    if source["adv_estimator"] == "gae" and not source["critic_model_name_or_path"]:
        overrides["critic.model.path"] = source["model_name_or_path"]
        source.notes.append("verl has no value head on the policy, so its critic is a second copy of the model.")
    if source["use_peft"]:
        layers = source["lora_target_modules"]
        overrides |= {f"{MODEL}.lora_rank": source["lora_r"], f"{MODEL}.lora_alpha": source["lora_alpha"]}
        overrides[f"{MODEL}.target_modules"] = None if layers == ["all-linear"] else layers
        if not layers:
            source.notes.append("lora_target_modules is not set, and verl adapts every linear layer.")
        if source["lora_dropout"] and not source["disable_dropout"]:
            source.leave("lora_dropout", "verl's adapters have no dropout.")
    return overrides


def _loss(source: _Source) -> dict[str, Any]:
    modes = {ours: theirs for theirs, ours in names.LOSS_TYPES.items()}
    if source["loss_type"] not in modes:
        raise UsageError(f'verl has no loss_type="{source["loss_type"]}". Choose one of: {", ".join(modes)}.')
    is_gspo = source["importance_sampling_level"] == "sequence"
    if source["delta"] is None and not is_gspo:
        source.notes.append("delta is not set, and verl always has a dual clip (clip_ratio_c=3).")
    if source["use_kl_loss"] and source["use_bias_correction_kl"]:
        source.leave("use_bias_correction_kl", "verl's KL loss has no such correction.")
    if source["scale_rewards"] == "batch":
        source.leave("scale_rewards", "verl scales by the group, or not at all.")
    return {
        f"{ACTOR}.clip_ratio_low": source["epsilon"],
        f"{ACTOR}.clip_ratio_high": source["epsilon"] if source["epsilon_high"] is None else source["epsilon_high"],
        f"{ACTOR}.clip_ratio_c": source["delta"],
        f"{ACTOR}.loss_agg_mode": modes[source["loss_type"]],
        f"{ACTOR}.policy_loss.loss_mode": "gspo" if is_gspo else None,
        "algorithm.norm_adv_by_std_in_grpo": False if source["scale_rewards"] == "none" else None,
    }


def _sampling(source: _Source) -> dict[str, Any]:
    overrides = {f"{ROLLOUT}.name": "vllm", f"{ROLLOUT}.top_k": source["top_k"] or None}
    overrides[f"{ROLLOUT}.tensor_model_parallel_size"] = source["vllm_tensor_parallel_size"]
    if source["eval_temperature"]:
        sampling = {"do_sample": True, "temperature": source["eval_temperature"], "top_p": source["eval_top_p"]}
        sampling["top_k"] = source["eval_top_k"] or None
        overrides |= {f"{ROLLOUT}.val_kwargs.{key}": value for key, value in sampling.items()}
    return overrides


def _rewards(source: _Source) -> dict[str, Any]:
    overrides: dict[str, Any] = {}
    for reward in source["reward_funcs"] or []:
        if (in_file := re.fullmatch(r"(.+\.py)(?::(\w+))?", reward)) and "custom_reward_function.path" not in overrides:
            overrides |= {"custom_reward_function.path": in_file[1], "custom_reward_function.name": in_file[2]}
        elif not (
            in_file or dotted_name(reward) or _BUILT_IN_REWARD.fullmatch(reward) or "reward_model.enable" in overrides
        ):
            overrides |= {"reward_model.enable": True, "reward_model.model.path": reward}
        else:
            source.notes.append(f"The reward {reward}: verl takes one compute_score function and one reward model.")
    if source["reward_manager"] == "dapo" and source["overlong_penalty_factor"]:
        limit = source["max_completion_length"]
        overrides |= {
            f"{OVERLONG}.enable": True,
            f"{OVERLONG}.len": source["overlong_buffer_length"] or max(limit // 5, 1),
            f"{OVERLONG}.penalty_factor": source["overlong_penalty_factor"],
            f"{OVERLONG}.log": False,
            "+reward_model.reward_kwargs.max_resp_len": limit,
        }
    return overrides


def _schedule(source: _Source, per_rollout: int) -> dict[str, Any]:
    def rollouts(name: str) -> int | None:
        steps = source[name] or 0
        if 0 < steps < 1 and source["max_steps"] < 1:
            source.leave(name, "verl counts rollouts, and the length of this run depends on its data.")
            return None
        steps = steps * source["max_steps"] if 0 < steps < 1 else steps
        count = int(-(-steps // per_rollout))
        if steps > 0 and steps % per_rollout:
            source.leave(name, f"verl counts whole rollouts of {per_rollout} steps, so it becomes {count}.")
        return count if steps > 0 else None

    overrides: dict[str, Any] = {"trainer.total_training_steps": rollouts("max_steps")}
    # verl stops at whichever limit comes first, and an epoch has at least one rollout.
    overrides["trainer.total_epochs"] = overrides["trainer.total_training_steps"] or int(
        -(-source["num_train_epochs"] // 1)
    )
    if source["max_steps"] < 1 and source["num_train_epochs"] % 1:
        source.leave("num_train_epochs", "verl runs whole epochs, so it is rounded up.")
    overrides["trainer.critic_warmup"] = rollouts("critic_warmup")
    for name, key in (("save", "trainer.save_freq"), ("eval", "trainer.test_freq")):
        strategy, _ = source[f"{name}_strategy"], source[f"{name}_steps"]
        if strategy == "steps":
            overrides[key] = rollouts(f"{name}_steps")
        elif strategy != "no":
            source.leave(f"{name}_strategy", "verl counts rollouts alone.")
    if source["logging_steps"] != per_rollout:
        source.leave("logging_steps", "verl logs every rollout.")
    style = source["lr_scheduler_type"].removesuffix("_with_warmup")
    if style not in ("constant", "cosine"):
        source.leave("lr_scheduler_type", "verl's schedule is constant or cosine. It will be constant.")
    overrides[f"{ACTOR}.optim.lr_scheduler_type"] = "cosine" if style == "cosine" else None
    if 0 < source["warmup_steps"] < 1:
        return overrides | {f"{ACTOR}.optim.lr_warmup_steps_ratio": source["warmup_steps"]}
    return overrides | {f"{ACTOR}.optim.lr_warmup_steps": rollouts("warmup_steps")}


def _trainer(source: _Source, processes: int) -> dict[str, Any]:
    given = source["report_to"] or []
    trackers = [name for name in ([given] if isinstance(given, str) else given) if name != "none"]
    if not set(trackers) <= set(names.TRACKERS):
        source.leave("report_to", f"verl's trackers include {', '.join(names.TRACKERS)}.")
    resumes = source["resume_from_checkpoint"]
    if resumes and resumes != "auto":
        source.leave("resume_from_checkpoint", "verl cannot read our checkpoints.")
    machines = processes // 8 if processes % 8 == 0 else 1
    return {
        "trainer.logger": ["console", *(name for name in trackers if name in names.TRACKERS)],
        "trainer.resume_mode": "auto" if resumes == "auto" else "disable",
        "trainer.n_gpus_per_node": processes // machines,
        "trainer.nnodes": machines,
    }
