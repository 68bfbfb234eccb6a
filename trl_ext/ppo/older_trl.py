"""What TRL does by itself from 1.20 on. This is the only file that asks for a library's version."""

import os
import re
from typing import Any

import trl
from accelerate.utils import gather_object
from packaging.version import Version
from torch import Tensor
from trl import GRPOConfig
from trl.trainer import utils

from trl_ext.models.scoring import Batch

IS_OLDER = Version(trl.__version__).release < (1, 20)
_CREDENTIALS = {"TOKEN", "KEY", "SECRET", "PASSWORD"}
_SHORTEST_CREDENTIAL = 8


def with_sampler_correction(batch: Batch, logps: Tensor, args: GRPOConfig) -> Batch:
    """With the weights that make up for vLLM's probabilities differing from ours. The older loss only applies them."""
    if not (IS_OLDER and args.use_vllm and args.vllm_importance_sampling_correction):
        return batch
    level, _, remedy = args.vllm_importance_sampling_mode.partition("_")
    gaps = batch.get("old_per_token_logps", logps.detach()) - batch["sampling_per_token_logps"]
    gaps = gaps.nan_to_num() * batch["completion_mask"] * batch["tool_mask"]
    ratios = (gaps.sum(1, keepdim=True) if level == "sequence" else gaps).exp()
    bounded = ratios.clamp(args.vllm_importance_sampling_clip_min or 0, args.vllm_importance_sampling_clip_max)
    return {**batch, "importance_sampling_ratio": bounded if remedy == "truncate" else bounded * (bounded == ratios)}


def filled_up(prompts: list[list[int]]) -> list[list[int]]:
    """As many prompts as any rank has: the older code shares vLLM's replies out evenly."""
    return prompts + prompts[:1] * (max(gather_object([len(prompts)])) - len(prompts)) if IS_OLDER else prompts


def redact_secrets(value: Any) -> Any:
    """Texts, at any depth, without the credentials of this process's environment, which a tool may have printed."""
    if not IS_OLDER:
        return utils.redact_secrets(value)
    if isinstance(value, dict):
        return dict(zip(value, redact_secrets(list(value.values())), strict=True))
    if isinstance(value, list):
        return [redact_secrets(each) for each in value]
    named = [text for name, text in os.environ.items() if _CREDENTIALS & set(name.upper().split("_"))]
    secrets = sorted((text for text in named if len(text) >= _SHORTEST_CREDENTIAL), key=len, reverse=True)
    if not (secrets and isinstance(value, str)):
        return value
    return re.sub("|".join(map(re.escape, secrets)), "<REDACTED>", value)
