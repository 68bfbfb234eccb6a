"""No option is silently ignored: each works, is refused by name, or says what it is waiting for."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

from trl_ext.errors import UsageError
from trl_ext.functional.kl import is_unbiased_as_loss, is_unbiased_in_reward
from trl_ext.models.decoding import check_constraints
from trl_ext.training.options import changed_options

if TYPE_CHECKING:
    from trl_ext.ppo.config import PPOConfig

_EXAMINER = "the Examiner evaluates whole outputs, once a row, in the training precision"
_ADAPTIVE_ENTROPY = "the entropy bonus is a token mean with a fixed weight; set entropy_coef"
_OWN_SAMPLER = "sampling uses this package's own loop; for a faster engine, set use_vllm"

REFUSED = {
    "multi_objective_aggregation": "rewards are summed token by token; balance them with reward_weights",
    "num_generations_eval": _EXAMINER,
    "cast_lm_head_to_fp32": "log-probabilities are already computed in float32 from the head's output",
    "max_tool_calling_iterations": "tools are not supported",
    "log_multimodal": "images are not supported",
    "remove_unused_columns": "rewards read the data's other columns",
    "label_smoothing_factor": "there are no labels",
    "label_names": "there are no labels",
    "neftune_noise_alpha": "noise on the embeddings would distort the probability ratio",
    "train_sampling_strategy": "prompts are drawn in groups; set shuffle_dataset",
    "length_column_name": "prompts are drawn in groups; set shuffle_dataset",
    "average_tokens_across_devices": "token means are always over all ranks; see loss_type",
    "auto_find_batch_size": "a smaller batch may split a group; lower per_device_train_batch_size",
    "parallelism_config": "use DDP, DeepSpeed or FSDP2 through an accelerate config",
    **dict.fromkeys(
        ("torch_compile", "torch_compile_backend", "torch_compile_mode", "use_liger_kernel", "liger_kernel_config"),
        "scoring hooks into the model's own forward pass, which this would replace",
    ),
    **dict.fromkeys(
        ("use_adaptive_entropy", "entropy_coef_min", "entropy_coef_max", "entropy_coef_delta", "entropy_target"),
        _ADAPTIVE_ENTROPY,
    ),
    **dict.fromkeys(("cache_implementation", "use_transformers_paged"), _OWN_SAMPLER),
    **dict.fromkeys(("use_transformers_continuous_batching", "transformers_continuous_batching_config"), _OWN_SAMPLER),
    **dict.fromkeys(("prediction_loss_only", "batch_eval_metrics", "include_for_metrics"), _EXAMINER),
    **dict.fromkeys(("eval_accumulation_steps", "eval_do_concat_batches", "eval_use_gather_object"), _EXAMINER),
    **dict.fromkeys(("bf16_full_eval", "fp16_full_eval"), _EXAMINER),
    "enable_jit_checkpoint": "SIGTERM already saves a checkpoint",
}

_UNDISCOUNTED = ("grpo", "rloo", "reinforce_plus_plus_baseline", "remax")

# What must hold, in words and as a test, for the options after it to do anything. A name that ends in _ is a prefix.
CONDITIONS: list[tuple[str, Callable[["PPOConfig"], object], tuple[str, ...]]] = [
    ("use_kl_in_reward", lambda c: c.use_kl_in_reward, ("kl_penalty", "kl_coef", "kl_ctrl")),
    ('kl_ctrl="adaptive"', lambda c: c.use_kl_in_reward and c.kl_ctrl == "adaptive", ("target_kl", "kl_horizon")),
    ("use_kl_loss", lambda c: c.use_kl_loss, ("kl_loss_", "use_bias_correction_kl")),
    (
        "an estimator with a critic",
        lambda c: c.estimator.needs_critic,
        ("lam", "vf_coef", "cliprange_value", "critic_learning_rate"),
    ),
    ("an estimator that discounts", lambda c: c.adv_estimator not in _UNDISCOUNTED, ("gamma", "sentence_gamma")),
    ("sentence_credit", lambda c: c.sentence_credit, ("sentence_gamma",)),
    ('adv_estimator="grpo"', lambda c: c.adv_estimator == "grpo", ("scale_rewards",)),
    ('reward_manager="prime"', lambda c: c.reward_manager == "prime", ("reward_workers", "reward_timeout")),
    ('reward_manager="dapo"', lambda c: c.reward_manager == "dapo", ("overlong_",)),
    ("top_k, with use_vllm off", lambda c: c.top_k and not c.use_vllm, ("keep_sampling_mask",)),
    ("nlpo_top_p", lambda c: c.nlpo_top_p, ("nlpo_",)),
    ("sync_ref_model", lambda c: c.sync_ref_model, ("ref_model_",)),
    ("use_vllm", lambda c: c.use_vllm, ("vllm_",)),
    ('loss_type="sapo"', lambda c: c.loss_type == "sapo", ("sapo_",)),
    ('loss_type="vespo"', lambda c: c.loss_type == "vespo", ("vespo_",)),
    ("log_completions", lambda c: c.log_completions, ("num_completions_to_print", "log_unique_prompts")),
]

TRL_CHOICES = {
    "loss_type": ("dapo", "grpo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"),
    "scale_rewards": ("group", "batch", "none"),
    "importance_sampling_level": ("token", "sequence"),
}


def refuse_unsupported(config: "PPOConfig") -> None:
    if refused := sorted(changed_options(config) & REFUSED.keys()):
        raise UsageError(f"{refused[0]} is not supported by PPOTrainer: {REFUSED[refused[0]]}. Leave it unset.")


def check_combinations(config: "PPOConfig") -> None:
    for name, choices in TRL_CHOICES.items():
        if getattr(config, name) not in choices:
            raise UsageError(f"{name}={getattr(config, name)!r} is not one of: {', '.join(choices)}.")
    if not config.use_vllm:
        check_constraints(config.generation_kwargs, "generation_kwargs")
    estimator, named = config.estimator, f'adv_estimator="{config.adv_estimator}"'
    steps_per_rollout = config._micro_steps_per_rollout / config.gradient_accumulation_steps
    is_adaptive = config.use_kl_in_reward and config.kl_ctrl == "adaptive"
    conflicts = [
        (
            not config.temperature > 0 or not 0 < config.top_p <= 1,
            "Training samples its completions. Set temperature above 0, and top_p above 0 and at most 1.",
        ),
        (
            not 0 <= (config.min_p or 0) <= 1 or not config.repetition_penalty > 0 or (config.top_k or 0) < 0,
            "Set min_p from 0 to 1, repetition_penalty above 0, and top_k to 0 or more.",
        ),
        (
            min(config.epsilon, config.epsilon_high or 0) < 0,
            "epsilon and epsilon_high are distances from a ratio of 1. Set them to 0 or more.",
        ),
        (
            estimator.needs_group and config.num_generations == 1,
            f"{named} compares a prompt's completions. Set num_generations to 2 or more.",
        ),
        (
            not estimator.needs_critic and (config.critic_model_name_or_path or config.critic_warmup),
            f'{named} has no critic. Unset critic_model_name_or_path and critic_warmup, or use "gae".',
        ),
        (
            config.critic_warmup and config.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy"),
            "critic_warmup needs a learning-rate schedule that is set by the step. Choose another lr_scheduler_type.",
        ),
        (
            config.sync_ref_model and not config.uses_reference,
            "sync_ref_model has no reference to move. Set use_kl_in_reward or use_kl_loss.",
        ),
        (
            is_adaptive and config.kl_coef == 0,
            'kl_ctrl="adaptive" multiplies kl_coef, so it would stay 0. Start it above 0.',
        ),
        (
            is_adaptive and config.kl_horizon < config.generation_batch_size,
            f"kl_horizon={config.kl_horizon} is less than one rollout. Raise it to generation_batch_size or more.",
        ),
        (
            config.max_policy_drift and (steps_per_rollout < 3 or steps_per_rollout % 1),
            "max_policy_drift needs a whole number, 3 or more, of optimizer steps for each rollout: the first has no "
            f"drift, the second measures it. Now there are {steps_per_rollout:g}. Raise num_iterations.",
        ),
        (
            (config.overlong_buffer_length or 0) > config.max_completion_length,
            "overlong_buffer_length is more than max_completion_length. Lower it.",
        ),
        (
            config.use_vllm and config.nlpo_top_p,
            "use_vllm cannot apply NLPO's mask, which needs a second model at each token. Unset it or nlpo_top_p.",
        ),
    ]
    for is_conflict, message in conflicts:
        if is_conflict:
            raise UsageError(message)


def warn_of_idle_options(config: "PPOConfig") -> None:
    """These warn and do not refuse, so that one flag can switch a feature off in a config that tunes it."""
    changed = sorted(changed_options(config))
    notices = []
    for condition, holds, names in CONDITIONS:
        prefixes = tuple(name for name in names if name.endswith("_"))
        idle = [name for name in changed if name in names or name.startswith(prefixes)]
        if idle and not holds(config):
            notices.append(f"{', '.join(idle)}: no effect without {condition}.")
    if config.use_kl_in_reward and config.use_kl_loss:
        notices.append("use_kl_in_reward and use_kl_loss are both on, so KL is charged in the reward and in the loss.")
    if config.use_kl_in_reward and not is_unbiased_in_reward(config.kl_penalty):
        notices.append(f'kl_penalty="{config.kl_penalty}" does not give KL\'s gradient in the reward; "k1" does.')
    if config.use_kl_loss and not is_unbiased_as_loss(config.kl_loss_type, config.use_bias_correction_kl):
        notices.append(
            f'kl_loss_type="{config.kl_loss_type}" does not give KL\'s gradient as set; "k2" does, and so does "k3" '
            "with use_bias_correction_kl."
        )
    for notice in notices:
        warnings.warn(notice, stacklevel=4)
