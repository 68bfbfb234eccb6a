"""The options, values and combinations that `PPOConfig` refuses."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from trl_ext.errors import UsageError
from trl_ext.generation.decoding import check_constraints
from trl_ext.options.fields import Limits, check_choice, check_options, checked_number
from trl_ext.ppo.vllm_options import check_for_vllm
from trl_ext.rewards.steps import Steps

if TYPE_CHECKING:
    from trl_ext.ppo.config import PPOConfig

UNSUPPORTED = {
    "rewards are summed token by token; balance them with reward_weights": ("multi_objective_aggregation",),
    "log-probabilities are already computed in float32 from the head's output": ("cast_lm_head_to_fp32",),
    "images are not supported": ("log_multimodal",),
    "rewards read the data's other columns": ("remove_unused_columns",),
    "there are no labels": ("label_smoothing_factor", "label_names"),
    "noise on the embeddings would distort the probability ratio": ("neftune_noise_alpha",),
    "prompts are drawn in groups; set shuffle_dataset": ("train_sampling_strategy", "length_column_name"),
    "token means are always over all ranks; see loss_type": ("average_tokens_across_devices",),
    "a smaller batch may split a group; lower per_device_train_batch_size": ("auto_find_batch_size",),
    "use DDP, DeepSpeed or FSDP2 through an accelerate config": ("parallelism_config",),
    "SIGTERM already saves a checkpoint": ("enable_jit_checkpoint",),
    "scoring hooks into the model's own forward pass, which this would replace": (
        *("torch_compile", "torch_compile_backend", "torch_compile_mode", "use_liger_kernel", "liger_kernel_config"),
    ),
    "the entropy bonus is a token mean with a fixed weight; set entropy_coef": (
        *("use_adaptive_entropy", "entropy_coef_min", "entropy_coef_max", "entropy_coef_delta", "entropy_target"),
    ),
    "sampling uses this package's own loop; for a faster engine, set use_vllm": (
        *("cache_implementation", "use_transformers_paged"),
        *("use_transformers_continuous_batching", "transformers_continuous_batching_config"),
    ),
    "the Examiner evaluates whole outputs, in the training precision": (
        *("prediction_loss_only", "batch_eval_metrics", "include_for_metrics"),
        *("eval_accumulation_steps", "eval_do_concat_batches", "eval_use_gather_object"),
        *("bf16_full_eval", "fp16_full_eval"),
    ),
}

_TRL_LIMITS = {
    **dict.fromkeys(("max_completion_length", "num_iterations", "ref_model_sync_steps"), Limits(low=1)),
    **dict.fromkeys(("generation_batch_size", "steps_per_generation"), Limits(low=1)),
    **dict.fromkeys(("temperature", "repetition_penalty"), Limits(above=0)),
    **dict.fromkeys(("top_k", "beta", "router_aux_loss_coef", "num_completions_to_print"), Limits(low=0)),
    **dict.fromkeys(("top_p", "ref_model_mixup_alpha", "vllm_gpu_memory_utilization"), Limits(above=0, high=1)),
    **dict.fromkeys(("min_p", "top_entropy_quantile"), Limits(low=0, high=1)),
    **dict.fromkeys(("epsilon", "epsilon_high", "off_policy_mask_threshold"), Limits(low=0, high=math.inf)),
    "delta": Limits(low=1, high=math.inf),  # a cap on a ratio that starts at 1
    "entropy_coef": Limits(),
    **dict.fromkeys(("sapo_temperature_pos", "sapo_temperature_neg"), Limits(above=0)),
    **dict.fromkeys(("vespo_k_pos", "vespo_k_neg", "vespo_lambda_pos", "vespo_lambda_neg"), Limits(low=0)),
    **dict.fromkeys(("vllm_server_port", "vllm_group_port"), Limits(low=1, high=65535)),
    **dict.fromkeys(("vllm_max_model_length", "vllm_tensor_parallel_size"), Limits(low=1)),
    **dict.fromkeys(("vllm_server_timeout", "vllm_importance_sampling_clip_min"), Limits(low=0)),
    "vllm_importance_sampling_clip_max": Limits(above=0, high=math.inf),
    "vllm_importance_sampling_cap": Limits(above=0, high=math.inf),
}

TRL_CHOICES = {
    "loss_type": ("dapo", "grpo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"),
    "scale_rewards": ("group", "batch", "none"),
    "importance_sampling_level": ("token", "sequence"),
    "vllm_mode": ("colocate", "server"),
    "vllm_model_impl": ("vllm", "transformers", "auto"),
}


def check_values(config: "PPOConfig") -> None:
    """Before TRL computes with them."""
    check_options(config, _TRL_LIMITS)
    Steps(config.step_unit, config.step_separator)  # refuses a pair that does not fit
    multiple = config.pad_to_multiple_of
    if str(multiple).lower() not in ("auto", "none", "null"):
        number = int(multiple) if str(multiple).isdecimal() else multiple  # a flag gives text
        config.pad_to_multiple_of = checked_number("pad_to_multiple_of", number, Limits(low=1), is_whole=True)
    weights = config.reward_weights
    if weights is not None and not (isinstance(weights, Iterable) and all(map(Limits().allow, weights))):
        raise UsageError(
            f"reward_weights={weights!r} is out of range. Pass a list with a number for each reward.",
            option="reward_weights",
        )


def check_combinations(config: "PPOConfig") -> None:
    for name, choices in TRL_CHOICES.items():
        check_choice(name, getattr(config, name), choices)
    if config.use_vllm:
        check_for_vllm(config)
    else:
        check_constraints(config.generation_kwargs, "generation_kwargs")
    if config.loss_type == "cispo" and config.epsilon_high < 1:
        raise UsageError(
            f'Under loss_type="cispo", epsilon_high caps the ratio itself, so {config.epsilon_high} would clip nearly '
            "every token. Set it to 1 or more, or unset it.",
            option="epsilon_high",
        )
    if config.estimator.needs_group and config.num_generations == 1:
        named = f'adv_estimator="{config.adv_estimator}"'
        raise UsageError(
            f'{named} compares samples. Set num_generations to 2 or more, or adv_estimator to "gae".',
            option="num_generations",
        )
    if (config.num_generations_eval or 1) > 1 and not config.eval_temperature:
        raise UsageError(
            "num_generations_eval asks for several samples, and greedy or beam search gives the same one each time. "
            "Set eval_temperature above 0, and eval_num_beams to 1.",
            option="num_generations_eval",
        )
    if config.max_tool_calling_iterations is not None and config.max_turns != type(config).max_turns:
        raise UsageError(
            "max_tool_calling_iterations and max_turns both limit an episode's turns. Set one of them.",
            option="max_tool_calling_iterations",
        )
    if config.critic_warmup and config.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy"):
        raise UsageError(
            "critic_warmup needs a learning-rate schedule that is set by the step. Choose another lr_scheduler_type.",
            option="critic_warmup",
        )
    share_of_a_rank = config.generation_batch_size // config.world_size
    if config.dynamic_sampling_rounds and (config.group_size == 1 or share_of_a_rank % config.group_size):
        raise UsageError(
            "dynamic_sampling_rounds swaps whole groups. Set num_generations to 2 or more, and so that it divides one "
            "rank's share of a rollout.",
            option="dynamic_sampling_rounds",
        )
    is_adaptive = config.use_kl_in_reward and config.kl_ctrl == "adaptive"
    if is_adaptive and config.kl_coef == 0:
        raise UsageError(
            'kl_ctrl="adaptive" multiplies kl_coef, so it would stay 0. Start it above 0.', option="kl_coef"
        )
    if is_adaptive and config.kl_horizon < config.generation_batch_size:
        raise UsageError(
            f"kl_horizon={config.kl_horizon} is less than one rollout. Raise it to generation_batch_size or more.",
            option="kl_horizon",
        )
    steps_per_rollout = config._micro_steps_per_rollout / config.gradient_accumulation_steps
    if config.max_policy_drift and (steps_per_rollout < 3 or steps_per_rollout % 1):
        raise UsageError(
            "max_policy_drift needs a whole number, 3 or more, of optimizer steps for each rollout: the first has no "
            f"drift, the second measures it. Now there are {steps_per_rollout:g}. Raise num_iterations.",
            option="max_policy_drift",
        )
    if (config.overlong_buffer_length or 0) > (config.max_completion_length or math.inf):
        raise UsageError(
            "overlong_buffer_length is more than max_completion_length. Lower it.", option="overlong_buffer_length"
        )
    if config.use_vllm and config.nlpo_top_p:
        raise UsageError(
            "use_vllm cannot apply NLPO's mask, which needs a second model at each token. Unset it or nlpo_top_p.",
            option="nlpo_top_p",
        )
