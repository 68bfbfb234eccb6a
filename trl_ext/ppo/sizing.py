"""Fitting a run's batches and activation checkpointing to a GPU's memory."""

from collections.abc import Callable
from typing import Any

import torch
from peft import PeftModel
from torch import nn

from trl_ext.models.internals import uses_sdpa
from trl_ext.models.loading import Policy
from trl_ext.ppo.config import PPOConfig
from trl_ext.runs.resuming import options_at_start

_MICRO_BATCHES = (64, 32, 16)
_LEAST_ROLLOUTS_AN_EPOCH = 10
# In bytes: a trained weight with its gradient, Adam's moments and its cast; and what the backward pass keeps for each
# number that enters or leaves a matrix, and for each attention score, under mixed precision.
_TRAINED, _BY_FEATURE, _BY_SCORE = 18, 6, 10
_SHARE = 0.5  # of the memory that the weights leave. The rest is for logits, sampling and reward models.


def fit_to_gpu(
    args: PPOConfig, policy: Policy, has_adapter: bool, rows: int, longest_prompt: Callable[[], int | None]
) -> None:
    """Choose what the user has not set. `rows` is 0 where there is no table of prompts."""
    set_by_user, size = args.given.keys() - args.chosen.keys(), args.per_device_train_batch_size
    is_free = "steps_per_generation" in args.chosen and "per_device_train_batch_size" not in set_by_user
    began = options_at_start(args).get("per_device_train_batch_size") if is_free else None
    is_sharded = args.deepspeed_plugin or args.asks_for_fsdp
    if args.device.type == "cuda" and not is_sharded and (prompt := longest_prompt()):
        fitting = rows_that_fit(args, policy, has_adapter, prompt + args.max_completion_length)
        completions = rows * args.group_size // _LEAST_ROLLOUTS_AN_EPOCH
        most = min(fitting, completions // (args.steps_per_generation * args.world_size))
        size = began or next((each for each in _MICRO_BATCHES if is_free and each <= most), size)
        if args.leaves_checkpointing_open:
            args.choose(activation_checkpointing=size > fitting)
            args.__dict__.update(gradient_checkpointing=size > fitting)  # TRL reads the earlier name
    if (size := began or size) != args.per_device_train_batch_size:
        rollout = size * args.steps_per_generation * args.world_size
        args.choose(per_device_train_batch_size=size, generation_batch_size=rollout)


def rows_that_fit(args: PPOConfig, policy: Policy, has_adapter: bool, tokens: int) -> int:
    """In a micro-batch without checkpointing. It goes by the card's whole memory, on which all ranks agree."""
    memory = torch.accelerator.get_memory_info(args.device)[1]
    if args.use_vllm and args.vllm_mode == "colocate":
        memory *= 1 - args.vllm_gpu_memory_utilization
    held = sum(each.numel() * each.itemsize for each in policy.parameters())
    count, is_adapted = policy.num_parameters(), has_adapter or isinstance(policy, PeftModel)
    copies = args.uses_reference + bool(args.nlpo_top_p)
    weights = held + 2 * count if is_adapted else _TRAINED * count + copies * held
    has_critic = bool(args.critic_model_name_or_path)  # taken to be as large as the policy
    passes = (1 + has_critic + bool(args.sft_coef)) * (2 if args.mixed_precision == "no" else 1)
    return int(_SHARE * (memory - weights - has_critic * _TRAINED * count) // (passes * row_bytes(policy, tokens)))


def row_bytes(model: Policy, tokens: int) -> int:
    """At most what a backward pass keeps for one row, under mixed precision. All experts count as active."""
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    tables.add(model.get_output_embeddings().weight)
    matrices = [each.shape for each in model.parameters() if each.ndim > 1 and each not in tables]
    size = _BY_FEATURE * sum(shape[:-2].numel() * (shape[-2] + shape[-1]) for shape in matrices)
    config: Any = model.config.get_text_config()
    if model.config.is_encoder_decoder or not uses_sdpa(config):
        size += _BY_SCORE * tokens * getattr(config, "num_attention_heads", 0) * getattr(config, "num_hidden_layers", 0)
    return int(size * tokens)
