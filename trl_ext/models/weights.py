"""Reading, writing and copying weights that may be sharded by ZeRO-3 or FSDP2. Every rank must take part."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel
from transformers.integrations import deepspeed as deepspeed_integration


def is_partitioned(module: nn.Module) -> bool:
    """Whether ZeRO-3 has split this module's weights over the ranks."""
    return any(hasattr(parameter, "ds_id") for parameter in module.parameters())


@contextmanager
def gathered(parameters: Iterable[Tensor], write: bool = False) -> Iterator[None]:
    """Make ZeRO-3's parameters whole. With `write`, what rank 0 puts into them is kept."""
    partitioned = [parameter for parameter in parameters if hasattr(parameter, "ds_id")]
    if not partitioned:
        yield
        return
    import deepspeed

    with deepspeed.zero.GatheredParameters(partitioned, modifier_rank=0 if write else None):
        yield


@contextmanager
def unpartitioned_loading() -> Iterator[None]:
    """Models built inside are whole on every rank, even under ZeRO-3."""
    config = deepspeed_integration._hf_deepspeed_config_weak_ref
    deepspeed_integration.unset_hf_deepspeed_config()
    try:
        yield
    finally:
        deepspeed_integration._hf_deepspeed_config_weak_ref = config


def read_weight(parameter: Tensor) -> Tensor:
    """A whole, detached copy."""
    with gathered([parameter]):
        value = parameter.detach()
        return value.full_tensor() if isinstance(value, DTensor) else value.clone()


@torch.no_grad()
def write_weight(parameter: Tensor, value: Tensor) -> None:
    if isinstance(parameter, DTensor):
        value = distribute_tensor(value.to(parameter.device), parameter.device_mesh, parameter.placements)
    with gathered([parameter], write=True):
        parameter.copy_(value)


def write_weights(parameters: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    for name, parameter in parameters.items():
        write_weight(parameter, values[name])


def copy_model(model: PreTrainedModel, share_frozen: bool = False) -> PreTrainedModel:
    """A frozen copy of a model as it is in memory. With `share_frozen`, weights that never change are not doubled."""
    if is_partitioned(model):
        twin = type(model)._from_config(copy.deepcopy(model.config), dtype=model.dtype)
        for name, parameter in twin.named_parameters():
            write_weight(parameter, read_weight(model.get_parameter(name)))
    else:
        frozen = {id(parameter): parameter for parameter in model.parameters() if not parameter.requires_grad}
        twin = copy.deepcopy(model, frozen if share_frozen else {})
        for module in twin.modules():
            # An earlier trainer's patched `forward` is a closure over the original, and would run its weights.
            if isinstance(module, PreTrainedModel) and not hasattr(module, "_hf_hook"):
                vars(module).pop("forward", None)
    return twin.requires_grad_(False).eval()
