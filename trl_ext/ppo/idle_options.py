"""The options of `PPOConfig` that do nothing, given the others."""

import copy
import re
import warnings
from typing import TYPE_CHECKING

from trl_ext.functional.kl import is_unbiased_as_loss, is_unbiased_in_reward
from trl_ext.options.rules import Rule, idle_warnings, warn_of_idle
from trl_ext.ppo.defaults import OF_TOTALS, TO_SUMMARIZE, UNDISCOUNTED

if TYPE_CHECKING:
    from trl_ext.ppo.config import PPOConfig

_UNCLIPPED = ("cispo", "sapo", "vespo")
_OF_THE_SERVER = ("vllm_server_", "vllm_group_port")
_OF_THE_ENGINE = (
    *("vllm_model_impl", "vllm_enable_sleep_mode", "vllm_gpu_memory_utilization"),
    *("vllm_max_model_length", "vllm_tensor_parallel_size"),
)
_OF_THE_CORRECTION = ("vllm_importance_sampling_mode", "vllm_importance_sampling_clip_", "vllm_importance_sampling_cap")
_MAY_BECOME = {"use_kl_in_reward": True, "use_kl_loss": True} | {
    name: TO_SUMMARIZE[name] for name in ("top_k", "steps_per_generation", "sft_steps")
}
_REUSE = "a rollout that lasts several optimizer steps (raise num_iterations or steps_per_generation)"


def _takes_bias_correction(kind: str) -> bool:
    return is_unbiased_as_loss(kind, True) != is_unbiased_as_loss(kind, False)


ERRORS = [
    Rule("an estimator with a critic", lambda c: c.estimator.needs_critic, ("critic_model_", "critic_warmup")),
    Rule("use_kl_in_reward or use_kl_loss", lambda c: c.uses_reference, ("sync_ref_model",)),
]
_OF_SWITCHES = [
    Rule("use_kl_in_reward", lambda c: c.use_kl_in_reward, ("kl_penalty", "kl_coef", "kl_ctrl")),
    Rule('kl_ctrl="adaptive"', lambda c: c.use_kl_in_reward and c.kl_ctrl == "adaptive", ("target_kl", "kl_horizon")),
    Rule("use_kl_loss", lambda c: c.use_kl_loss, ("kl_loss_", "use_bias_correction_kl")),
    Rule('kl_loss_type "k1" or "k3"', lambda c: _takes_bias_correction(c.kl_loss_type), ("use_bias_correction_kl",)),
    Rule(
        "an estimator with a critic",
        lambda c: c.estimator.needs_critic,
        ("lam", "critic_lam", "vf_coef", "cliprange_value", "critic_learning_rate", "critic_uses_group"),
    ),
    Rule("an estimator that discounts", lambda c: c.adv_estimator not in UNDISCOUNTED, ("gamma", "sentence_gamma")),
    Rule("an estimator that credits each token", lambda c: c.adv_estimator not in OF_TOTALS, ("sentence_credit",)),
    Rule("sentence_credit", lambda c: c.sentence_credit, ("sentence_gamma",)),
    Rule('adv_estimator="grpo"', lambda c: c.adv_estimator == "grpo", ("scale_rewards",)),
    Rule('reward_manager="prime"', lambda c: c.reward_manager == "prime", ("reward_workers", "reward_timeout")),
    Rule('reward_manager="dapo"', lambda c: c.reward_manager == "dapo", ("overlong_",)),
    Rule("top_k, with use_vllm off", lambda c: c.top_k and not c.use_vllm, ("keep_sampling_mask",)),
    Rule("sft_steps above 0", lambda c: c.sft_steps != 0, ("sft_learning_rate",)),
    Rule("nlpo_top_p", lambda c: c.nlpo_top_p, ("nlpo_",)),
    Rule("sync_ref_model", lambda c: c.sync_ref_model and c.uses_reference, ("ref_model_",)),
    Rule("shuffle_dataset", lambda c: c.shuffle_dataset, ("data_seed",)),
    Rule("use_vllm off", lambda c: not c.use_vllm, ("per_device_sampling_batch_size",)),
    Rule("use_vllm", lambda c: c.use_vllm, ("vllm_",)),
    Rule('vllm_mode="server"', lambda c: c.vllm_mode == "server", _OF_THE_SERVER),
    Rule('vllm_mode="colocate"', lambda c: c.vllm_mode == "colocate", _OF_THE_ENGINE),
    Rule("vllm_server_base_url unset", lambda c: not c.vllm_server_base_url, ("vllm_server_host", "vllm_server_port")),
    Rule("vllm_importance_sampling_correction", lambda c: c.vllm_importance_sampling_correction, _OF_THE_CORRECTION),
    Rule("a loss_type other than cispo, sapo and vespo", lambda c: c.loss_type not in _UNCLIPPED, ("epsilon", "delta")),
    Rule("a loss_type other than sapo and vespo", lambda c: c.loss_type not in ("sapo", "vespo"), ("epsilon_high",)),
    Rule("a loss_type other than vespo", lambda c: c.loss_type != "vespo", ("importance_sampling_level",)),
    Rule('loss_type="sapo"', lambda c: c.loss_type == "sapo", ("sapo_",)),
    Rule('loss_type="vespo"', lambda c: c.loss_type == "vespo", ("vespo_",)),
    Rule("log_completions", lambda c: c.log_completions, ("num_completions_to_print", "log_unique_prompts")),
]


def _ratio_moves(config: "PPOConfig") -> bool:
    """Whether an update can see other probabilities than the rollout did. If not, every ratio is 1."""
    is_reused = config.gradient_accumulation_steps % config._micro_steps_per_rollout != 0
    is_scored_twice = config.estimator.needs_critic or config.uses_reference
    return is_reused or (is_scored_twice and not config.disable_dropout)


def _level_matters(config: "PPOConfig") -> bool:
    """Even at 1, a sequence's ratio spreads the gradient evenly over tokens that the loss weighs differently."""
    weights_differ = config.adv_estimator not in OF_TOTALS or config.top_entropy_quantile < 1 or config.use_vllm
    return _ratio_moves(config) or (weights_differ and config.loss_type != "cispo")


def _reward_scale_matters(config: "PPOConfig") -> bool:
    is_normalized = {
        "grpo": config.scale_rewards != "none",
        "reinforce_plus_plus": config.gamma == 1,  # a discount gives each token another share of the shift
        "reinforce_plus_plus_baseline": True,
    }.get(config.adv_estimator)
    return not is_normalized or bool(config.use_kl_in_reward or config.reward_clip or config.missing_eos_penalty)


# These rest on several numbers, some derived from the launch, so the form shows their options and the warning.
_OF_NUMBERS = [
    Rule(_REUSE, _ratio_moves, ("epsilon", "delta", "sapo_", "cliprange_value")),
    # TRL sets it itself under cispo.
    Rule(_REUSE, lambda c: _ratio_moves(c) or (c.loss_type, c.epsilon_high) == ("cispo", 5), ("epsilon_high",)),
    Rule(_REUSE, lambda c: _ratio_moves(c) or c.use_vllm, ("vespo_", "off_policy_mask_threshold")),
    Rule(_REUSE, _level_matters, ("importance_sampling_level",)),
    Rule("an estimator that keeps the rewards' scale", _reward_scale_matters, ("standardize_rewards",)),
    Rule("kl_coef above 0", lambda c: c.kl_coef, ("kl_penalty",)),
    Rule("kl_loss_coef above 0", lambda c: c.kl_loss_coef, ("kl_loss_type", "use_bias_correction_kl")),
    Rule("vf_coef above 0", lambda c: c.vf_coef, ("cliprange_value", "critic_learning_rate", "critic_warmup")),
    Rule("overlong_penalty_factor above 0", lambda c: c.overlong_penalty_factor, ("overlong_buffer_length",)),
    Rule(
        "max_steps above ref_model_sync_steps",
        lambda c: not 0 < c.max_steps <= c.ref_model_sync_steps,
        ("sync_ref_model",),
    ),
    Rule("wandb or trackio in report_to", lambda c: {"wandb", "trackio"} & set(c.report_to), ("log_unique_prompts",)),
]
WARNINGS = [*_OF_SWITCHES, *(rule._replace(hides=False) for rule in _OF_NUMBERS)]


def warn_of_idle_options(config: "PPOConfig") -> None:
    """An option may wait for one that the trainer will yet turn on. Then the trainer warns, if need be."""
    resolved = copy.copy(config)
    resolved.__dict__.update({name: value for name, value in _MAY_BECOME.items() if name not in config.given})
    warn_of_idle(config, idle_warnings(resolved))
    config.warned_of = idle_warnings(config).keys() & idle_warnings(resolved).keys()
    notices = []
    if config.use_kl_in_reward and config.use_kl_loss:
        notices.append("use_kl_in_reward and use_kl_loss are both on, so KL is charged in the reward and in the loss.")
    if config.use_kl_in_reward and not is_unbiased_in_reward(config.kl_penalty):
        notices.append(f'kl_penalty="{config.kl_penalty}" does not give KL\'s gradient in the reward; "k1" does.')
    if config.use_kl_loss and not is_unbiased_as_loss(config.kl_loss_type, config.use_bias_correction_kl):
        notices.append(
            f'kl_loss_type="{config.kl_loss_type}" does not give KL\'s gradient as set; "k2" does, and so does "k3" '
            "with use_bias_correction_kl."
        )
    if re.search(r"\\n(?![a-z])", config.step_separator or ""):
        notices.append("step_separator has a backslash and an n, which is no line break. In bash, write $'\\n'.")
    for notice in notices:
        warnings.warn(notice, stacklevel=4)
