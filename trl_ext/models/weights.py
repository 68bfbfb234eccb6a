"""Reading, writing and copying weights that may be sharded by ZeRO-3 or FSDP2. Every rank must take part."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
from accelerate import Accelerator
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel
from trl.models import prepare_fsdp
from trl.models.utils import add_hooks, remove_hooks

from trl_ext.errors import UsageError
from trl_ext.models.internals import block_names, built_from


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
def gathered_for_many_passes(engine: nn.Module, parameters: Iterable[Tensor]) -> Iterator[None]:
    """Inside, ZeRO-3's `engine` neither gathers nor frees weights: `parameters` stay whole."""
    with gathered(parameters):
        remove_hooks(engine)
        try:
            yield
        finally:
            add_hooks(engine)


@contextmanager
def kept_gathered(model: PreTrainedModel, accelerator: Accelerator) -> Iterator[None]:
    """Inside, FSDP2 gathers each block once for all passes, if the whole model takes a quarter of a card or less."""
    size = model.num_parameters() * (4 if accelerator.mixed_precision == "no" else 2)
    fits = accelerator.device.type == "cpu" or 4 * size <= torch.accelerator.get_memory_info(accelerator.device)[1]
    reshards = accelerator.state.fsdp_plugin.reshard_after_forward
    names = {f"FSDP{name}" for module in model.modules() for name in block_names(module)}
    blocks = [each for each in model.modules() if type(each).__name__ in names and fits and reshards is True]
    for block in blocks:
        block.set_reshard_after_forward(False, recurse=False)
    try:
        yield
    finally:
        for block in blocks:
            block.set_reshard_after_forward(True, recurse=False)
            block.reshard()


def shard_frozen(model: nn.Module, accelerator: Accelerator) -> nn.Module:
    with embeddings_hidden(model):
        return prepare_fsdp(model, accelerator)


def embeddings_hidden(model: PreTrainedModel) -> AbstractContextManager[object]:
    """While accelerate applies FSDP2, so that it leaves the embeddings in the root group.

    It would shard an encoder-decoder's shared embeddings apart from their ties in both halves, which FSDP2 refuses.
    """
    if not model.config.is_encoder_decoder:
        return nullcontext()
    return patch.multiple(model, get_input_embeddings=lambda: None, get_output_embeddings=lambda: None)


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


def whole_shape(parameter: Tensor) -> torch.Size:
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))


def find_misfit(parameters: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> str | None:
    """Why saved `values` would not fill `parameters` exactly, or None."""
    missing, spare = parameters.keys() - values.keys(), values.keys() - parameters.keys()
    for words, names in (("it lacks", missing), ("the model has no place for", spare)):
        if names:
            return f"{words} {min(names)}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")
    for name, parameter in parameters.items():
        if values[name].shape != whole_shape(parameter):
            return f"its {name} has the shape {list(values[name].shape)}, and not {list(whole_shape(parameter))}"
    return None


def fill_from_file(parameters: Mapping[str, Tensor], path: Path) -> None:
    values = load_file(path)
    if problem := find_misfit(parameters, values):
        raise UsageError(f"{path} does not fit this run: {problem}. Pass the models and options that it was made with.")
    for name, parameter in parameters.items():
        write_weight(parameter, values[name])


def copy_model(model: PreTrainedModel, share_frozen: bool = False, for_sharding: bool = False) -> PreTrainedModel:
    """A frozen copy of a model as it is in memory. With `share_frozen`, weights that never change are not doubled.

    A copy `for_sharding` shares all memory with the model, until FSDP gives it shards of its own.
    """
    if is_partitioned(model):
        twin = built_from(type(model), copy.deepcopy(model.config), dtype=model.dtype)
        for name, parameter in twin.named_parameters():
            write_weight(parameter, read_weight(model.get_parameter(name)))
        for name, buffer in twin.named_buffers():  # such as a router's bias, which a checkpoint sets
            buffer.copy_(model.get_buffer(name))
        twin.generation_config = getattr(model, "generation_config", None)
    else:
        frozen = {id(parameter): parameter for parameter in model.parameters() if not parameter.requires_grad}
        views = {id(each): nn.Parameter(each.data, False) for each in model.parameters() if for_sharding}
        twin = copy.deepcopy(model, frozen if share_frozen else views)
        for module in twin.modules():
            # An earlier trainer's patched `forward` is a closure over the original, and would run its weights.
            if isinstance(module, PreTrainedModel) and not hasattr(module, "_hf_hook"):
                vars(module).pop("forward", None)
    return twin.requires_grad_(False).eval()
