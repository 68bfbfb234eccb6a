"""From a verl command to our options."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from trl_ext.errors import UsageError
from trl_ext.rewards.managers import MANAGERS
from trl_ext.verl import names
from trl_ext.verl.names import ACTOR, MODEL, OVERLONG, ROLLOUT
from trl_ext.verl.script import read_overrides
from trl_ext.verl.values import read_value

_REASONS = {
    r"fsdp|megatron|offload|strategy|ulysses": "sharding and offload are chosen by the accelerate config.",
    r"micro_batch|dynamic_bsz|max_token_len|mini_batch": "one set of batch sizes serves policy, reference and critic.",
    r"^critic\.": "the critic shares the policy's settings here.",
    r"": "it has no equivalent.",
}


@dataclass(frozen=True)
class Conversion:
    options: dict[str, Any]
    """Options of `trl-ext ppo`, ready for a `--config` file. Where the command is silent, they hold verl's defaults."""
    num_processes: int
    """For `accelerate launch`. The batch sizes are worked out for this many."""
    not_carried_over: list[str]
    """Each thing that was left behind or is still to be set, with the reason."""


class _Source:
    """verl's overrides. Each is taken once, so that those that remain can be listed."""

    def __init__(self, command: str) -> None:
        overrides = read_overrides(command)
        self.notes = overrides.unread
        self._spelled = {names.ALIASES.get(key, key): f"{key}={text}" for key, text in overrides.values.items()}
        self.remaining = {names.ALIASES.get(key, key): text for key, text in overrides.values.items()}

    def take(self, key: str, kind: type, default: Any = None, among: Collection[str] | None = None) -> Any:
        try:
            value = read_value(self.remaining.pop(key, ""), kind)
            if among and value is not None and value not in among:
                raise ValueError(f"only {', '.join(among)} can be converted.")
        except ValueError as error:
            self.leave(key, str(error))
            return default
        return default if value is None else value

    def count(self, key: str, default: int) -> int:
        if (value := self.take(key, int, default)) < 1:
            raise UsageError(f"{key}={value} is impossible. Write 1 or more.")
        return int(value)

    def take_same(self, table: Mapping[str, tuple[str, type, Any]]) -> dict[str, Any]:
        among = {"adv_estimator": names.ESTIMATORS, "reward_manager": MANAGERS}
        return {name: self.take(key, kind, default, among.get(name)) for key, (name, kind, default) in table.items()}

    def leave(self, key: str, reason: str) -> None:
        self.remaining.pop(key, None)
        self.notes.append(f"{self._spelled.get(key, key)}: {reason}")


def from_verl(command: str) -> Conversion:
    """Convert a verl command to the options of `trl-ext ppo`. Nothing is executed.

    Args:
        command: `python3 -m verl.trainer.main_ppo key=value ...`, alone or inside a shell script.

    Returns:
        An object with `options` for a `--config` file, the `num_processes` that their batch sizes assume, and
        `not_carried_over`, a list of what was left out and why. Where the command is silent, the options hold verl's
        defaults.
    """
    source = _Source(command)
    options = source.take_same(names.SAME)
    options["use_vllm"] = bool(source.take(f"{ROLLOUT}.name", str, among=("vllm", "hf")) == "vllm")
    for switch, values, table in names.SAME_WHEN:
        if options.get(switch) in values:
            options |= source.take_same(table)
        for key in [key for key in table if key in source.remaining]:
            source.leave(key, f"it has no effect unless {switch} is {' or '.join(map(str, values))}.")
    machines = source.count("trainer.nnodes", 1)
    processes = source.count("trainer.n_gpus_per_node", 8) * machines
    if machines > 1:
        source.leave("trainer.nnodes", f"num_processes counts all {processes} GPUs. Launch with multi_node.yaml.")
    batches, steps_per_rollout = _batches(source, options, processes)
    options |= batches | _data(source) | _lora(source) | _loss(source, options) | _rewards(source, options)
    options |= _sampling(source) | _schedule(source, options, steps_per_rollout) | _trainer(source)
    for key in list(source.remaining):
        source.leave(key, next(reason for pattern, reason in _REASONS.items() if re.search(pattern, key)))
    for name, key in (("model_name_or_path", f"{MODEL}.path"), ("train_file", "data.train_files")):
        if not options[name]:
            source.notes.append(f"{key} is not given. Set {name}.")
    for name in ("model_name_or_path", "critic_model_name_or_path"):
        if (options.get(name) or "").startswith("~"):
            source.notes.append(f"{name} starts with ~, which is not expanded in a model's path. Write it in full.")
    # verl keeps every checkpoint. Left unsaid, the recipe's own limit would delete some.
    said = {name: value for name, value in options.items() if value is not None or name == "save_total_limit"}
    return Conversion(said, processes, source.notes)


def _batches(source: _Source, options: dict[str, Any], processes: int) -> tuple[dict[str, Any], int]:
    """verl counts prompts, and we completions. Also gives the optimizer steps that one rollout makes."""
    group, prompts = options["num_generations"], source.count("data.train_batch_size", 1024)
    mini = source.count(f"{ACTOR}.ppo_mini_batch_size", min(256, prompts))
    if min(group, options["num_iterations"]) < 1:
        raise UsageError(f"{ROLLOUT}.n and {ACTOR}.ppo_epochs must be 1 or more. Raise them.")
    if prompts % mini or mini * group % processes:
        raise UsageError(
            f"A mini-batch of {mini} prompts × {group} completions must divide data.train_batch_size={prompts} and be "
            f"shared evenly by {processes} GPUs. Change {ACTOR}.ppo_mini_batch_size or trainer.n_gpus_per_node."
        )
    share, key = mini * group // processes, f"{ACTOR}.ppo_micro_batch_size_per_gpu"
    over_all = source.take(f"{ACTOR}.ppo_micro_batch_size", int, 0)
    wanted = source.count(key, max(over_all // processes, 1))
    micro = next(size for size in range(min(wanted, share, 2**16), 0, -1) if share % size == 0)
    if micro != wanted:
        source.leave(key, f"it does not divide a GPU's {share} completions a step, so {micro} is used.")
    sizes = {
        "generation_batch_size": prompts * group,
        "per_device_train_batch_size": micro,
        "gradient_accumulation_steps": share // micro,
    }
    return sizes, prompts // mini * options["num_iterations"]


def _data(source: _Source) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for split, theirs in (("train", "train"), ("eval", "val")):
        files = source.take(f"data.{theirs}_files", list, [])
        if files[1:]:
            source.leave(f"data.{theirs}_files", "only the first file is used. Join them into one.")
        options[f"{split}_file"] = files[0] if files else None
        options[f"max_{split}_samples"] = max(source.take(f"data.{theirs}_max_samples", int, 0), 0) or None
    cut = source.take("data.truncation", str, "error", among=("error", "left", "right", "middle"))
    return options | {"truncation": "drop" if source.take("data.filter_overlong_prompts", bool) else cut}


def _lora(source: _Source) -> dict[str, Any]:
    if not (rank := source.take(f"{MODEL}.lora_rank", int)):
        return {}
    alpha, layers = source.take(f"{MODEL}.lora_alpha", int, 16), source.take(f"{MODEL}.target_modules", list)
    adapter = {"lora_r": rank, "lora_alpha": alpha, "lora_target_modules": layers or ["all-linear"]}
    return {"use_peft": True, "lora_dropout": 0.0} | adapter


def _loss(source: _Source, options: dict[str, Any]) -> dict[str, Any]:
    if (clip := source.take(f"{ACTOR}.clip_ratio", float, 0.2)) != 0.2:
        source.notes.append(f"{ACTOR}.clip_ratio={clip} sets both bounds here; verl reads clip_ratio_low and _high.")
    low, high = (source.take(f"{ACTOR}.clip_ratio_{side}", float, clip) for side in ("low", "high"))
    mode = source.take(f"{ACTOR}.loss_agg_mode", str, "token-mean", among=names.LOSS_TYPES)
    loss = {"epsilon": low, "epsilon_high": None if high == low else high, "loss_type": names.LOSS_TYPES[mode]}
    loss["delta"] = source.take(f"{ACTOR}.clip_ratio_c", float, 3.0)
    if source.take(f"{ACTOR}.policy_loss.loss_mode", str, among=("vanilla", "gspo")) == "gspo":
        loss |= {"importance_sampling_level": "sequence", "delta": None}
    if options["use_kl_loss"]:
        loss["use_bias_correction_kl"] = False  # verl's gradient
    if options["adv_estimator"] == "grpo" and not source.take("algorithm.norm_adv_by_std_in_grpo", bool, True):
        loss["scale_rewards"] = "none"
    return loss


def _sampling(source: _Source) -> dict[str, Any]:
    options = {"top_k": max(source.take(f"{ROLLOUT}.top_k", int, 0), 0)}
    if source.take(f"{ROLLOUT}.val_kwargs.do_sample", bool):
        options["eval_temperature"] = source.take(f"{ROLLOUT}.val_kwargs.temperature", float, 0.0)
        options["eval_top_p"] = source.take(f"{ROLLOUT}.val_kwargs.top_p", float, 1.0)
        options["eval_top_k"] = max(source.take(f"{ROLLOUT}.val_kwargs.top_k", int, 0), 0)
    return options


def _rewards(source: _Source, options: dict[str, Any]) -> dict[str, Any]:
    rewards: dict[str, Any] = {"reward_funcs": []}
    if path := source.take("custom_reward_function.path", str):
        rewards["reward_funcs"].append(f"{path}:{source.take('custom_reward_function.name', str, 'compute_score')}")
    if source.take("reward_model.enable", bool) and (model := source.take("reward_model.model.path", str)):
        rewards["reward_funcs"].append(model)
    if not rewards["reward_funcs"]:
        source.notes.append(
            "verl's built-in scorers are not included. Set reward_funcs to file.py:compute_score, which is called as "
            "verl calls it."
        )
    if options["reward_manager"] == "dapo":
        is_on = source.take(f"{OVERLONG}.enable", bool)
        rewards["overlong_penalty_factor"] = source.take(f"{OVERLONG}.penalty_factor", float, 1.0) if is_on else 0.0
        rewards["overlong_buffer_length"] = source.take(f"{OVERLONG}.len", int) if is_on else None
    return rewards


def _schedule(source: _Source, options: dict[str, Any], per_rollout: int) -> dict[str, Any]:
    """verl counts rollouts, and we optimizer steps."""

    def steps(key: str) -> int:
        return int(max(source.take(key, int, 0), 0) * per_rollout)

    total, epochs = steps("trainer.total_training_steps"), source.take("trainer.total_epochs", float, 30.0)
    schedule: dict[str, Any] = {"max_steps": total} if total else {"num_train_epochs": epochs}
    schedule["logging_steps"] = per_rollout
    for name, key in (("save", "trainer.save_freq"), ("eval", "trainer.test_freq")):
        every = steps(key)
        schedule |= {f"{name}_strategy": "steps" if every else "no", f"{name}_steps": every or None}
    warm_up = steps("trainer.critic_warmup")
    if options["adv_estimator"] == "gae":
        schedule["critic_warmup"] = warm_up
    elif warm_up:
        source.leave("trainer.critic_warmup", f"{options['adv_estimator']} has no critic.")
    share = source.take(f"{ACTOR}.optim.lr_warmup_steps_ratio", float, 0.0)
    schedule["warmup_steps"] = steps(f"{ACTOR}.optim.lr_warmup_steps") or share
    style = source.take(f"{ACTOR}.optim.lr_scheduler_type", str, "constant", among=("constant", "cosine"))
    schedule["lr_scheduler_type"] = style + "_with_warmup" * (style == "constant" and schedule["warmup_steps"] > 0)
    return schedule


def _trainer(source: _Source) -> dict[str, Any]:
    loggers = [name for name in source.take("trainer.logger", list, ["wandb"]) if name != "console"]
    if unknown := [name for name in loggers if name not in names.TRACKERS]:
        source.leave("trainer.logger", f"{', '.join(unknown)} is no tracker here.")
    if source.take("trainer.val_before_train", bool) is False:
        source.leave("trainer.val_before_train", "a recipe always evaluates before it trains.")
    mode = source.take("trainer.resume_mode", str, among=("auto", "disable", "resume_path"))
    if mode == "resume_path":
        source.leave("trainer.resume_mode", "verl's checkpoints cannot be resumed here. Start from the merged model.")
    trackers = [name for name in loggers if name in names.TRACKERS]
    return {"report_to": trackers or ["none"], "resume_from_checkpoint": "auto" if mode == "auto" else None}
