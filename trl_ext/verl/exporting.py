"""From our options to a verl command."""

import math
import re
import shlex
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Any

from trl import ModelConfig

from trl_ext.errors import UsageError
from trl_ext.functional.estimators import get_estimator
from trl_ext.ppo import PPOConfig
from trl_ext.rewards.named import is_reward_model
from trl_ext.verl import names
from trl_ext.verl.names import ACTOR, CORRECTION, FILTER, MANAGER, MODEL, OVERLONG, REWARD_MODEL, ROLLOUT, SCORER
from trl_ext.verl.values import write_value

_DEFAULTS = {
    spec.name: spec.default for each in (ModelConfig, PPOConfig) for spec in fields(each) if spec.default is not MISSING
}
_DEFAULT_GROUP_SIZE = 8
_SHARDS = "verl shards with FSDP, and has no DDP or DeepSpeed."
_REASONS = {
    "sft_steps": "verl's PPO has no supervised stage. Train one first.",
    "critic_uses_group": "verl's values come from the critic alone.",
    "word_credit": "verl credits no single words.",
    "sft_coef": "verl's PPO has no supervised loss.",
    "critic_lam": "verl has one lambda, for the advantages and for the critic's targets.",
    "keep_sampling_mask": "verl takes probabilities over the whole vocabulary.",
    "vf_coef": "verl's critic has an optimizer of its own, and its loss has no weight.",
    **dict.fromkeys(("deepspeed", "fsdp", "fsdp_config"), _SHARDS),
    **dict.fromkeys(("bf16", "fp16"), "verl will compute in bf16."),
}


@dataclass(frozen=True)
class VerlCommand:
    arguments: list[str]
    """`python3 -m verl.trainer.main_ppo` and its overrides, not yet quoted for a shell."""
    not_carried_over: list[str]

    def __str__(self) -> str:
        """The command for bash."""
        return shlex.join(self.arguments)


class _Source:
    """Our options. Each is noted as it is read, so that those that remain can be listed."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._values, self._read = _DEFAULTS | dict(options), set[str]()
        self.notes: list[str] = []
        if self["adv_estimator"] == "sentence_rloo":
            self.leave("adv_estimator", "verl pays a completion at its end, which makes this rloo.")
            self._values["adv_estimator"] = "rloo"
        if self["max_completion_length"] is None:
            self._values["max_completion_length"] = length = _DEFAULTS["max_completion_length"]
            self.notes.append(f"max_completion_length: verl does not take it from the data. It will be {length}.")
        if self["beta"]:
            self._values |= {"use_kl_loss": True, "kl_loss_coef": self["beta"]}
        if self["gradient_checkpointing"] is not None:
            self._values["activation_checkpointing"] = self["gradient_checkpointing"]
        if self["num_generations"] is None:
            needs_group = get_estimator(self["adv_estimator"]).needs_group
            self._values["num_generations"] = _DEFAULT_GROUP_SIZE if needs_group else 1

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        return self._values.get(name)

    def carries(self, name: str, value: Any) -> None:
        """verl does what this value of the option asks for. Any other is left to be listed."""
        if self._values.get(name) == value:
            self._read.add(name)

    def leave(self, name: str, reason: str) -> None:
        self.notes.append(f"{name}={self[name]}: {reason}")

    def unread(self) -> list[str]:
        return [name for name, value in self._values.items() if name not in self._read and value != _DEFAULTS.get(name)]


def to_verl(options: Mapping[str, Any], num_processes: int = 1, *, accelerate_config: str | None = None) -> VerlCommand:
    """Convert the options of `trl-ext ppo` to the nearest verl command.

    Args:
        options: Values by option name. Those left out have the defaults of `PPOConfig` and TRL's `ModelConfig`.
        num_processes: The number of GPUs that the options' batch sizes are meant for.
        accelerate_config: The name of the shipped accelerate config that would launch it, such as `"deepspeed_zero3"`.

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
    tables = [names.SAME, *(table for (switch, values), table in names.SAME_WHEN.items() if source[switch] in values)]
    overrides: dict[str, Any] = {}
    for key, (name, _, default) in (pair for table in tables for pair in table.items()):
        is_unset = name == "project" and source[name] == _DEFAULTS[name]
        overrides[key] = None if is_unset or source[name] == default else source[name]
    if (source["max_grad_norm"] or 0) <= 0:  # no clipping here; verl would clip every gradient to nothing
        del overrides[f"{ACTOR}.optim.clip_grad"]
        source.leave("max_grad_norm", "verl always clips gradients. Its limit will be 1.")
    batches, steps_per_rollout = _batches(source, num_processes)
    overrides |= batches | _data(source) | _lora(source) | _loss(source) | _rewards(source) | _sampling(source)
    overrides |= _schedule(source, steps_per_rollout) | _optimizer(source, steps_per_rollout)
    overrides |= _trainer(source, num_processes) | _sharding(source, accelerate_config)
    overrides |= _dynamic_sampling(source, overrides) | _critic(source, overrides)
    if source["adv_estimator"] == "remax":
        # Only verl's older trainer samples the greedy baselines, and it needs workers that share the prompts evenly.
        workers = math.gcd(8, batches["data.train_batch_size"] * (source["num_generations"] + 1))
        overrides |= {"trainer.use_v1": False, f"{ROLLOUT}.agent.num_workers": workers}
    source.carries("bf16", True)
    for name in source.unread():
        source.leave(name, _REASONS.get(name, "it has no equivalent."))
    words = [
        f"{'+' * key.startswith(names.ADDED)}{key}={write_value(value)}"
        for key, value in sorted(overrides.items())
        if value is not None
    ]
    return VerlCommand(["python3", "-m", "verl.trainer.main_ppo", *words], source.notes)


def _batches(source: _Source, processes: int) -> tuple[dict[str, Any], int]:
    micro, group = source["per_device_train_batch_size"], source["num_generations"]
    accumulation = source["gradient_accumulation_steps"]
    micro_batches = source["steps_per_generation"] or accumulation
    rollout = source["generation_batch_size"] or micro * processes * micro_batches
    step = micro * processes * accumulation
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
        overrides["data.filter_overlong_prompts"] = True
    else:  # its data.truncation has no effect
        source.leave("truncation", "verl cuts the start off a long prompt, template and all.")
    if source["data_seed"] is not None:
        overrides["data.seed"] = source["data_seed"]
    given = source["chat_template_kwargs"] or {}
    if isinstance(given, Mapping) and all(
        re.fullmatch(r"\w+", name, re.ASCII) and isinstance(value, str | int | float) for name, value in given.items()
    ):
        return overrides | {f"{names.TEMPLATE}.{name}": value for name, value in given.items()}
    source.leave("chat_template_kwargs", f"only plain values are converted. Set {names.TEMPLATE}.")
    return overrides


def _critic(source: _Source, policy: Mapping[str, Any]) -> dict[str, Any]:
    if source["adv_estimator"] != "gae":
        return {}
    overrides = {own: policy.get(shared) for own, shared in names.SHARED_WITH_CRITIC.items()}
    overrides["critic.optim.weight_decay"] = 0.0
    if source["critic_learning_rate"] is None:
        overrides["critic.optim.lr"] = max(source["learning_rate"], 1e-5)
    if not source["critic_model_name_or_path"]:
        overrides["critic.model.path"] = source["model_name_or_path"]
        source.notes.append("verl has no value head on the policy, so its critic is a second copy of the model.")
    if source["cliprange_value"] is None:
        source.leave("cliprange_value", "verl always clips values. Its limit will be 0.5.")
    source.carries("critic_lam", source["lam"])
    return overrides


def _lora(source: _Source) -> dict[str, Any]:
    overrides: dict[str, Any] = {}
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
    means = {ours: theirs for theirs, ours in names.LOSS_TYPES.items()} | names.LOSS_MODES
    kind, high = source["loss_type"], source["epsilon_high"]
    if kind not in means:
        raise UsageError(f'verl has no loss_type="{kind}". Choose one of: {", ".join(means)}.')
    loss: dict[str, Any] = {"loss_agg_mode": means[kind]}
    if kind == "sapo":
        loss |= {"tau_pos": source["sapo_temperature_pos"], "tau_neg": source["sapo_temperature_neg"]}
    elif kind == "cispo":  # here the cap is the ratio itself, and there is no floor
        loss |= {"clip_ratio_low": 1.0, "clip_ratio_high": round((5.0 if high is None else high) - 1, 12)}
    else:
        loss |= {"clip_ratio_low": source["epsilon"], "clip_ratio_high": source["epsilon"] if high is None else high}
    if kind in names.LOSS_MODES:
        loss["policy_loss.loss_mode"] = kind
    elif source["importance_sampling_level"] == "sequence":
        loss["policy_loss.loss_mode"] = "gspo"
        if kind != "grpo":
            source.leave("loss_type", "verl's gspo takes the mean over each completion first, as grpo does here.")
    elif 1 < (source["delta"] or 0) < math.inf:
        loss["clip_ratio_c"] = source["delta"]
    else:
        source.leave("delta", "verl always has a dual clip, above 1. It will be 3.")
    if kind == "dr_grpo":  # or verl divides by the longest completion of each batch
        loss["loss_scale_factor"] = source["max_completion_length"]
    if source["use_kl_loss"] and source["use_bias_correction_kl"]:
        source.leave("use_bias_correction_kl", "verl's KL loss has no such correction.")
    overrides = {f"{ACTOR}.{key}": value for key, value in loss.items()}
    if source["adv_estimator"] == "grpo" and source["scale_rewards"] == "batch":
        source.leave("scale_rewards", "verl scales by the group, or not at all.")
    elif source["adv_estimator"] == "grpo" and source["scale_rewards"] == "none":
        overrides["algorithm.norm_adv_by_std_in_grpo"] = False
    return overrides


def _sampling(source: _Source) -> dict[str, Any]:
    overrides = {f"{ROLLOUT}.name": "vllm", f"{ROLLOUT}.top_k": source["top_k"] or None}
    overrides[f"{ROLLOUT}.tensor_model_parallel_size"] = source["vllm_tensor_parallel_size"]
    overrides[f"{ROLLOUT}.seed"] = source["seed"]
    if not source["use_vllm"]:
        source.leave("use_vllm", "verl cannot sample with transformers. It will use vLLM.")
    elif source["vllm_importance_sampling_correction"]:
        level, _, remedy = source["vllm_importance_sampling_mode"].partition("_")
        if remedy == "truncate" and (cap := source["vllm_importance_sampling_clip_max"]):
            overrides |= {CORRECTION: level, f"{CORRECTION}_threshold": cap}
        else:
            reason = "only truncation at a maximum is converted. verl will not correct for vLLM's probabilities."
            source.leave("vllm_importance_sampling_mode", reason)
    if source["eval_temperature"]:
        sampling = {"do_sample": True, "temperature": source["eval_temperature"], "top_p": source["eval_top_p"]}
        sampling["top_k"] = source["eval_top_k"] or None
        overrides |= {f"{ROLLOUT}.val_kwargs.{key}": value for key, value in sampling.items()}
    return overrides


def _rewards(source: _Source) -> dict[str, Any]:
    rewards = source["reward_funcs"] or []
    scorers = [found for name in rewards if (found := re.fullmatch(r"(.+\.py)(?::(\w+))?", name))]
    models = [name for name in rewards if is_reward_model(name)]
    overrides: dict[str, Any] = {}
    left = list(rewards)
    if scorers:  # given both, verl would hand the model to the function, and not add the two
        left.remove(scorers[0][0])
        overrides |= {f"{SCORER}.path": scorers[0][1], f"{SCORER}.name": scorers[0][2] or "compute_score"}
        source.notes.append(f"verl calls {scorers[0][0]} with data_source, solution_str, ground_truth and extra_info.")
    elif models:
        left.remove(models[0])
        model = {"enable": True, "model_path": models[0], "rollout.name": "vllm"}
        model["rollout.tensor_model_parallel_size"] = 1
        overrides |= {f"{REWARD_MODEL}.{key}": value for key, value in model.items()}
    for name in left:
        source.notes.append(f"The reward {name}: verl takes one compute_score function in a file, or one reward model.")
    if source["reward_manager"] in ("prime", "batch"):
        source.leave("reward_manager", "verl no longer has it. Its naive manager calls the function once a row.")
        overrides[MANAGER] = None
    elif source["reward_manager"] == "dapo" and source["overlong_penalty_factor"]:
        if models and not scorers:
            source.leave("overlong_penalty_factor", "verl takes no penalty off a reward model's score.")
        limit = source["max_completion_length"]
        overrides |= {
            f"{OVERLONG}.enable": True,
            f"{OVERLONG}.len": source["overlong_buffer_length"] or max(limit // 5, 1),
            f"{OVERLONG}.penalty_factor": source["overlong_penalty_factor"],
            f"{OVERLONG}.log": False,
            names.OVERLONG_LIMIT: limit,
        }
    return overrides


def _dynamic_sampling(source: _Source, overrides: Mapping[str, Any]) -> dict[str, Any]:
    if not source["dynamic_sampling_rounds"]:
        return {}
    if f"{REWARD_MODEL}.enable" in overrides or source["adv_estimator"] == "remax":
        source.leave("dynamic_sampling_rounds", "verl replaces no groups with remax, or with a reward model alone.")
        return {}
    source.leave(
        "dynamic_sampling_rounds",
        'verl samples until the rollout is full, with no limit. It compares the score, or "acc" of a dict.',
    )
    return {f"{FILTER}.enable": True, f"{FILTER}.metric": "acc"}


def _rollouts(source: _Source, name: str, per_rollout: int) -> int | None:
    """An option that counts optimizer steps, or is a share of them."""
    steps = source[name] or 0
    if 0 < steps < 1 and source["max_steps"] < 1:
        source.leave(name, "verl counts rollouts, and the length of this run depends on its data.")
        return None
    steps = steps * source["max_steps"] if 0 < steps < 1 else steps
    count = int(-(-steps // per_rollout))
    if steps > 0 and steps % per_rollout:
        source.leave(name, f"verl counts whole rollouts of {per_rollout} steps, so it becomes {count}.")
    return count if steps > 0 else None


def _schedule(source: _Source, per_rollout: int) -> dict[str, Any]:
    total, epochs = _rollouts(source, "max_steps", per_rollout), source["num_train_epochs"]
    # verl stops at whichever limit comes first, and an epoch has at least one rollout.
    overrides = {"trainer.total_training_steps": total, "trainer.total_epochs": total or math.ceil(epochs)}
    if not total and epochs % 1:
        source.leave("num_train_epochs", "verl runs whole epochs, so it is rounded up.")
    if warm_up := _rollouts(source, "critic_warmup", per_rollout):
        overrides["trainer.critic_warmup"] = warm_up + 1  # the number of the first rollout that trains the policy
    for name, key in (("save", "trainer.save_freq"), ("eval", "trainer.test_freq")):
        strategy, _ = source[f"{name}_strategy"], source[f"{name}_steps"]
        if strategy == "steps":
            overrides[key] = _rollouts(source, f"{name}_steps", per_rollout)
        elif strategy != "no":
            source.leave(f"{name}_strategy", "verl counts rollouts alone.")
    if source["logging_steps"] != per_rollout:
        source.leave("logging_steps", "verl logs every rollout.")
    return overrides


def _optimizer(source: _Source, per_rollout: int) -> dict[str, Any]:
    optim: dict[str, Any] = {}
    if (betas := [source["adam_beta1"], source["adam_beta2"]]) != [0.9, 0.999]:
        optim["betas"] = betas
    style = source["lr_scheduler_type"]
    if style == "cosine":
        optim["lr_scheduler_type"] = "cosine"
    elif style not in ("constant", "constant_with_warmup"):
        source.leave("lr_scheduler_type", "verl's schedule is constant or cosine. It will be constant.")
    if source["warmup_steps"] and style != "constant":  # which has no warm-up here
        if source["warmup_steps"] < 1:
            optim["lr_warmup_steps_ratio"] = source["warmup_steps"]
        else:
            optim["lr_warmup_steps"] = _rollouts(source, "warmup_steps", per_rollout)
    return {f"{ACTOR}.optim.{key}": value for key, value in optim.items()}


def _sharding(source: _Source, accelerate_config: str | None) -> dict[str, Any]:
    if accelerate_config not in (None, "single_gpu", "fsdp2"):
        offload = " It will not offload to the CPU." * ("offload" in accelerate_config)
        source.notes.append(f"accelerate_config={accelerate_config}: {_SHARDS}{offload}")
    return {f"{ACTOR}.strategy": "fsdp2"} if accelerate_config == "fsdp2" else {}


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
