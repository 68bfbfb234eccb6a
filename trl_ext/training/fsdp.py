"""What a run needs of accelerate's FSDP."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

from accelerate import Accelerator
from accelerate.utils import fsdp2_prepare_model

from trl_ext.errors import UsageError


def set_up_fsdp(accelerator: Accelerator, is_enabled: bool, is_asked_for: bool) -> None:
    if not is_enabled:
        if is_asked_for:
            raise UsageError("FSDP needs GPUs; accelerate would run without it here. Use multi_gpu.yaml or DeepSpeed.")
        return
    if not accelerator.is_fsdp2:
        raise UsageError("FSDP version 1 is not supported. Set fsdp_version: 2, as in fsdp2.yaml.")
    plugin = accelerator.state.fsdp_plugin
    if plugin.cpu_ram_efficient_loading:
        raise UsageError(
            "fsdp_cpu_ram_efficient_loading would leave the reference and reward models wrong on all ranks but the "
            "first. Set it to false, as in fsdp2.yaml: weights in bfloat16 are read shard by shard without it."
        )
    if plugin.mixed_precision_policy:  # it would round log-probabilities and values as they leave the model
        plugin.mixed_precision_policy = replace(plugin.mixed_precision_policy, output_dtype=None)


def upcasting_shards() -> AbstractContextManager[object]:
    """Inside, a model is sharded as it is stored, and becomes float32 only then. accelerate would upcast it whole."""
    return patch("accelerate.accelerator.fsdp2_prepare_model", _shard_then_upcast)


def _shard_then_upcast(accelerator: Accelerator, model: Any) -> Any:
    trained = {name for name, weight in model.named_parameters() if weight.requires_grad}
    model = fsdp2_prepare_model(accelerator, model.requires_grad_(False))
    for name, weight in model.named_parameters():
        weight.requires_grad = name in trained
    return model.float()
