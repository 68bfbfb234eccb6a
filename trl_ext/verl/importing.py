"""From a verl command to our options."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from trl_ext.errors import UsageError
from trl_ext.functional.estimators import get_estimator
from trl_ext.rewards.managers import MANAGERS
from trl_ext.verl import names
from trl_ext.verl.names import ACTOR, CORRECTION, FILTER, MODEL, OVERLONG, REWARD_MODEL, ROLLOUT, SCORER
from trl_ext.verl.script import read_overrides
from trl_ext.verl.values import kind_of, read_value

_ROUNDS_WITHOUT_LIMIT = 10
_REASONS = {
    r"\.lora\.": "Megatron's adapters are not converted. Set use_peft, lora_r and lora_alpha.",
    r"fsdp|megatron|offload|strategy|ulysses": "sharding and offload are chosen by the accelerate config.",
    r"micro_batch|dynamic_bsz|max_token_len|mini_batch": "one set of batch sizes serves policy, reference and critic.",
    r"^critic\.": "the critic shares the policy's settings here.",
    r"": "it has no equivalent.",
}


@dataclass(frozen=True)
class Conversion:
    options: dict[str, Any]
    num_processes: int
    not_carried_over: list[str]
    accelerate_config: str


class _Source:
    """verl's overrides. Each is taken once, so that those that remain can be listed."""

    def __init__(self, command: str) -> None:
        overrides = read_overrides(command)
        self.notes = overrides.unread
        self._spelled: dict[str, str] = {}
        self.remaining: dict[str, str] = {}
        for spelled, text in overrides.values.items():
            key = _current_spelling(spelled)
            if key == spelled or key not in overrides.values:
                self._spelled[key], self.remaining[key] = f"{spelled}={text}", text
            elif text != overrides.values[key]:
                self.notes.append(f"{spelled}={text}: {key} is given too, and verl reads that.")
        for own, shared in names.SHARED_WITH_CRITIC.items():
            if own in self.remaining and self.remaining[own] == self.remaining.get(shared):
                del self.remaining[own]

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

    def expect(self, key: str, value: Any, reason: str) -> None:
        """Only this value of the key carries over."""
        if self.take(key, type(value), value) != value:
            self.leave(key, reason)

    def take_same(self, table: names.Table) -> dict[str, Any]:
        among = {"adv_estimator": names.ESTIMATORS, "reward_manager": MANAGERS}
        return {name: self.take(key, kind, default, among.get(name)) for key, (name, kind, default) in table.items()}

    def leave(self, key: str, reason: str) -> None:
        self.remaining.pop(key, None)
        self.notes.append(f"{self._spelled.get(key, key)}: {reason}")


def _current_spelling(key: str) -> str:
    earlier = next((start for start in names.EARLIER if f"{key}.".startswith(f"{start}.")), None)
    return names.EARLIER[earlier] + key.removeprefix(earlier) if earlier else key


def from_verl(command: str) -> Conversion:
    """Convert a verl command to the options of `trl-ext ppo`. Nothing is executed.

    Args:
        command: `python3 -m verl.trainer.main_ppo key=value ...`, alone or inside a bash script, whose variables and
            conditions are followed as far as the text decides them.

    Returns:
        An object with `options` for a `--config` file, the `num_processes` that their batch sizes assume, the
        `accelerate_config` to launch them with, and `not_carried_over`, a list of what was left out and why. Where the
        command is silent, the options hold verl's defaults.

    Raises:
        UsageError: If the text holds no PPO command of verl's or several, or batch sizes that cannot work.
    """
    source = _Source(command)
    options = source.take_same(names.SAME)
    for name, key in (("max_prompt_length", "prompt_length"), ("max_completion_length", "response_length")):
        options[name] = source.take(f"{ROLLOUT}.{key}", int, options[name])  # by default, the one under `data`
    options["use_vllm"] = bool(source.take(f"{ROLLOUT}.name", str, among=("vllm", "hf")) == "vllm")
    for (switch, values), table in names.SAME_WHEN.items():
        if options.get(switch) in values:
            options |= source.take_same(table)
        for key in [key for key in table if key in source.remaining]:
            source.leave(key, f"it has no effect unless {switch} is {' or '.join(map(str, values))}.")
    machines = source.count("trainer.nnodes", 1)
    batches, processes, steps_per_rollout = _batches(source, options, machines)
    # verl always shards over its GPUs.
    launcher = "multi_node" if machines > 1 else "fsdp2" if processes > 1 else "single_gpu"
    for key in [key for key in source.remaining if key.endswith(".strategy") and launcher == "fsdp2"]:
        source.take(key, str, among=("fsdp", "fsdp2"))
    options |= batches | _data(source) | _lora(source) | _loss(source, options) | _rewards(source, options)
    options |= _sampling(source, options) | _dynamic_sampling(source) | _betas(source)
    options |= _schedule(source, options, steps_per_rollout) | _trainer(source)
    for key in list(source.remaining):
        source.leave(key, next(reason for pattern, reason in _REASONS.items() if re.search(pattern, key)))
    for name, key in (("model_name_or_path", f"{MODEL}.path"), ("train_file", "data.train_files")):
        if not options[name]:
            source.notes.append(f"{key} is not given. Set {name}.")
    if options["num_generations"] == 1 and get_estimator(options["adv_estimator"]).needs_group:
        source.notes.append(f"{ROLLOUT}.n is 1, which leaves nothing to compare. Set num_generations to 2 or more.")
    for name in ("model_name_or_path", "critic_model_name_or_path"):
        if (options.get(name) or "").startswith("~"):
            source.notes.append(f"{name} starts with ~, which is not expanded in a model's path. Write it in full.")
    # verl keeps every checkpoint. Left unsaid, the recipe's own limit would delete some.
    said = {name: value for name, value in options.items() if value is not None or name == "save_total_limit"}
    return Conversion(said, processes, source.notes, launcher)


def _batches(source: _Source, options: dict[str, Any], machines: int) -> tuple[dict[str, Any], int, int]:
    """verl counts prompts, and we completions. Also gives the processes, and the optimizer steps of one rollout."""
    group, mini_key = options["num_generations"], f"{ACTOR}.ppo_mini_batch_size"
    if source.remaining.get("data.train_batch_size") == "0" and "data.gen_batch_size" in source.remaining:
        source.leave("data.train_batch_size", "there is no stream of samples here, so a rollout is one mini-batch.")
        prompts = mini = source.count(mini_key, 256)
    else:
        prompts = source.count("data.train_batch_size", 1024)
        mini = source.count(mini_key, min(256, prompts))
    if min(group, options["num_iterations"]) < 1:
        raise UsageError(f"{ROLLOUT}.n and {ACTOR}.ppo_epochs must be 1 or more. Raise them.")
    if prompts % mini:
        raise UsageError(
            f"A mini-batch of {mini} prompts must divide data.train_batch_size={prompts}. Change {mini_key}."
        )
    processes = _processes(source, mini * group, machines)
    share, key = mini * group // processes, f"{ACTOR}.ppo_micro_batch_size_per_gpu"
    over_all = source.take(f"{ACTOR}.ppo_micro_batch_size", int, 0)
    wanted = source.count(key, max(over_all // processes, 1))
    micro = _largest_divisor(share, wanted)
    if micro != wanted:
        source.leave(key, f"it does not divide a GPU's {share} completions a step, so {micro} is used.")
    sizes = {
        "generation_batch_size": prompts * group,
        "per_device_train_batch_size": micro,
        "gradient_accumulation_steps": share // micro,
    }
    return sizes, processes, prompts // mini * options["num_iterations"]


def _processes(source: _Source, step: int, machines: int) -> int:
    gpus = source.count("trainer.n_gpus_per_node", 8) * machines
    if machines > 1:
        source.leave("trainer.nnodes", f"num_processes counts all {gpus} GPUs. Launch with multi_node.yaml.")
    if (processes := _largest_divisor(step, gpus)) != gpus:  # as where Megatron splits one model over several
        source.leave("trainer.n_gpus_per_node", f"{gpus} GPUs cannot share {step} completions evenly. {processes} do.")
    return processes


def _largest_divisor(number: int, most: int) -> int:
    return next(size for size in range(min(most, number, 2**16), 0, -1) if number % size == 0)


def _data(source: _Source) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for split, theirs in (("train", "train"), ("eval", "val")):
        files = source.take(f"data.{theirs}_files", list, [])
        if files[1:]:
            source.leave(f"data.{theirs}_files", "only the first file is used. Join them into one.")
        options[f"{split}_file"] = files[0] if files else None
        options[f"max_{split}_samples"] = max(source.take(f"data.{theirs}_max_samples", int, 0), 0) or None
    template = {}
    for key in [key for key in source.remaining if key.startswith(f"{names.TEMPLATE}.")]:
        if (value := source.take(key, kind_of(source.remaining[key]))) is not None:
            template[key.removeprefix(f"{names.TEMPLATE}.")] = value
    options["chat_template_kwargs"] = template or None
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
    mean = source.take(f"{ACTOR}.loss_agg_mode", str, among=names.LOSS_TYPES)
    mode = source.take(f"{ACTOR}.policy_loss.loss_mode", str, "vanilla", among=("vanilla", "gspo", *names.LOSS_MODES))
    dual_clip = source.take(f"{ACTOR}.clip_ratio_c", float, 3.0)
    loss = {"epsilon": low, "epsilon_high": None if high == low else high}
    if mode == "vanilla":
        loss |= {"loss_type": names.LOSS_TYPES[mean or "token-mean"], "delta": dual_clip}
    elif mode == "gspo":
        loss |= {"loss_type": "grpo", "importance_sampling_level": "sequence"}
    elif mode == "cispo":
        loss = {"loss_type": mode, "epsilon_high": round(1 + high, 12)}
        if low < 1:
            source.leave(f"{ACTOR}.clip_ratio_low", "cispo puts no floor under the ratio here.")
    else:
        loss = {"loss_type": mode, "sapo_temperature_pos": source.take(f"{ACTOR}.tau_pos", float, 1.0)}
        loss["sapo_temperature_neg"] = source.take(f"{ACTOR}.tau_neg", float, 1.05)
    if mode != "vanilla" and mean not in (None, fixed := names.LOSS_MODES.get(mode, "seq-mean-token-mean")):
        source.leave(f"{ACTOR}.loss_agg_mode", f"with {mode}, it is {fixed} here.")
    if loss["loss_type"] == "dr_grpo":
        source.expect(
            f"{ACTOR}.loss_scale_factor", options["max_completion_length"], "it is max_completion_length here."
        )
    if options["use_kl_loss"]:
        loss["use_bias_correction_kl"] = False  # verl's gradient
    if options["adv_estimator"] == "grpo" and not source.take("algorithm.norm_adv_by_std_in_grpo", bool, True):
        loss["scale_rewards"] = "none"
    return loss


def _sampling(source: _Source, options: dict[str, Any]) -> dict[str, Any]:
    sampling = {"top_k": max(source.take(f"{ROLLOUT}.top_k", int, 0), 0)}
    source.expect(f"{ROLLOUT}.seed", 42 if options["seed"] is None else options["seed"], "one seed serves all here.")
    if temperature := source.take(f"{ROLLOUT}.val_kwargs.temperature", float):
        source.expect(f"{ROLLOUT}.val_kwargs.do_sample", True, "verl samples at val_kwargs.temperature even so.")
        sampling["eval_temperature"] = temperature
        sampling["eval_top_p"] = source.take(f"{ROLLOUT}.val_kwargs.top_p", float, 1.0)
        sampling["eval_top_k"] = max(source.take(f"{ROLLOUT}.val_kwargs.top_k", int, 0), 0)
    if options["use_vllm"]:
        level = source.take(CORRECTION, str, among=("token", "sequence"))
        sampling["vllm_importance_sampling_correction"] = bool(level)
        if level:
            sampling["vllm_importance_sampling_mode"] = f"{level}_truncate"
            sampling["vllm_importance_sampling_clip_max"] = source.take(f"{CORRECTION}_threshold", float, 2.0)
    return sampling


def _dynamic_sampling(source: _Source) -> dict[str, Any]:
    if not source.take(f"{FILTER}.enable", bool):
        return {}
    source.expect(f"{FILTER}.metric", "acc", "groups are compared by their whole reward here.")
    if (most := source.take(f"{FILTER}.max_num_gen_batches", int, 0)) > 0:
        return {"dynamic_sampling_rounds": most - 1}
    source.leave(f"{FILTER}.enable", f"there is a limit here, of {_ROUNDS_WITHOUT_LIMIT} dynamic_sampling_rounds.")
    return {"dynamic_sampling_rounds": _ROUNDS_WITHOUT_LIMIT}


def _betas(source: _Source) -> dict[str, Any]:
    key = f"{ACTOR}.optim.betas"
    try:
        first, second = (read_value(text, float) for text in source.take(key, list, ["0.9", "0.999"]))
    except ValueError:
        source.leave(key, "it is not two numbers.")
        return {}
    return {} if (first, second) == (0.9, 0.999) else {"adam_beta1": first, "adam_beta2": second}


def _rewards(source: _Source, options: dict[str, Any]) -> dict[str, Any]:
    rewards: dict[str, Any] = {"reward_funcs": []}
    if path := source.take(f"{SCORER}.path", str):
        rewards["reward_funcs"].append(f"{path}:{source.take(f'{SCORER}.name', str, 'compute_score')}")
    if source.take(f"{REWARD_MODEL}.enable", bool) and (model := source.take(f"{REWARD_MODEL}.model_path", str)):
        rewards["reward_funcs"].append(model)
        if path:
            source.leave(
                f"{REWARD_MODEL}.model_path", "its score is added here; verl hands it to the function to call."
            )
    if not rewards["reward_funcs"]:
        source.notes.append(
            "verl's built-in scorers are not included. Set reward_funcs to file.py:compute_score, which is called as "
            "verl calls it."
        )
    if options["reward_manager"] == "dapo":
        is_on = source.take(f"{OVERLONG}.enable", bool)
        rewards["overlong_penalty_factor"] = source.take(f"{OVERLONG}.penalty_factor", float, 1.0) if is_on else 0.0
        rewards["overlong_buffer_length"] = source.take(f"{OVERLONG}.len", int) if is_on else None
        source.expect(names.OVERLONG_LIMIT, options["max_completion_length"], "it is max_completion_length here.")
    return rewards


def _schedule(source: _Source, options: dict[str, Any], per_rollout: int) -> dict[str, Any]:
    """verl counts rollouts, and we optimizer steps."""

    def steps(key: str) -> int:
        return int(max(source.take(key, int, 0), 0) * per_rollout)

    total, epochs = steps("trainer.total_training_steps"), source.take("trainer.total_epochs", float, 30.0)
    if epochs * per_rollout < total:
        source.leave(
            "trainer.total_epochs", f"max_steps alone ends the run here; verl also stops after {epochs:g} epochs."
        )
    schedule: dict[str, Any] = {"max_steps": total} if total else {"num_train_epochs": epochs}
    schedule["logging_steps"] = per_rollout
    for name, key in (("save", "trainer.save_freq"), ("eval", "trainer.test_freq")):
        every = steps(key)
        schedule |= {f"{name}_strategy": "steps" if every else "no", f"{name}_steps": every or None}
    warm_up = max(steps("trainer.critic_warmup") - per_rollout, 0)  # verl trains the policy from that rollout on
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
    source.expect("trainer.val_before_train", True, "a recipe always evaluates before it trains.")
    mode = source.take("trainer.resume_mode", str, among=("auto", "disable", "resume_path"))
    if mode == "resume_path":
        source.leave("trainer.resume_mode", "verl's checkpoints cannot be resumed here. Start from the merged model.")
    trackers = [name for name in loggers if name in names.TRACKERS]
    return {"report_to": trackers or ["none"], "resume_from_checkpoint": "auto" if mode == "auto" else None}
