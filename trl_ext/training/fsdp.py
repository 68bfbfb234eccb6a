"""What a run needs of accelerate's FSDP."""

from dataclasses import replace

from accelerate import Accelerator

from trl_ext.errors import UsageError


def set_up_fsdp(accelerator: Accelerator, is_enabled: bool, is_asked_for: bool) -> None:
    if not is_enabled:
        if is_asked_for:
            raise UsageError("FSDP needs GPUs; accelerate would run without it here. Use multi_gpu.yaml or DeepSpeed.")
        return
    if not accelerator.is_fsdp2:
        raise UsageError("FSDP version 1 is not supported. Set fsdp_version: 2, as in fsdp2.yaml.")
    plugin = accelerator.state.fsdp_plugin
    if plugin.mixed_precision_policy:  # it would round log-probabilities and values as they leave the model
        plugin.mixed_precision_policy = replace(plugin.mixed_precision_policy, output_dtype=None)
