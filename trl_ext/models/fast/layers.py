"""Single layers in a faster form: GELU, T5's under autocast, and float32 linear layers on a CPU."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.models.t5.modeling_t5 import T5DenseActDense, T5LayerSelfAttention, T5Stack
from transformers.pytorch_utils import Conv1D

from trl_ext.models.fast.shortcuts import Shortcut, SwitchedOff, switched_off
from trl_ext.models.internals import onednn_linear

# At these sizes MKL computes `weight @ rows.T` up to twice as fast as `rows @ weight.T`. At others it is no faster.
_ROWS = range(16, 64)
_LEAST_WEIGHTS = 2**18


class FusedGELU(NewGELUActivation):
    """GPT-2 and Flan-T5 spell GELU out in eight operations; PyTorch's one takes less time and memory."""

    def __init__(self, switches: SwitchedOff) -> None:
        super().__init__()
        self._off = switches

    def forward(self, input: Tensor) -> Tensor:
        if Shortcut.FUSED_GELU in self._off:
            return super().forward(input)
        return nn.functional.gelu(input, approximate="tanh")


def fuse_gelu(model: nn.Module) -> None:
    for module in list(model.modules()):
        for name, child in module.named_children():
            if type(child) is NewGELUActivation:
                setattr(module, name, FusedGELU(switched_off(model)))


class _T5FeedForward(T5DenseActDense):
    """Under autocast, T5's own casts its widest activations up to the type of `wo`, and autocast casts them back."""

    def forward(self, states: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(states.device.type):
            return super().forward(states)
        return self.wo(self.dropout(self.act(self.wi(states))))


def spare_t5s_casts(model: Any) -> None:
    for module in model.modules():
        if type(module) is T5DenseActDense:
            module.__class__ = _T5FeedForward
        elif type(module) is T5LayerSelfAttention:
            module.layer_norm.register_forward_hook(_as_multiplied)  # once for queries, keys and values
        elif type(module) is T5Stack and not module.is_decoder:
            module.final_layer_norm.register_forward_hook(_as_multiplied)  # once for all layers of the decoder


def _as_multiplied(module: nn.Module, args: Any, output: Tensor) -> Tensor:
    kind = output.device.type
    return output.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else output


@contextmanager
def faster_products(model: nn.Module) -> Iterator[None]:
    """For passes without gradients: large float32 linear layers multiply in the way that is fastest on this CPU."""
    uses_mkl = torch.backends.mkl.is_available() and not torch.is_autocast_enabled("cpu")
    with ExitStack() as patches:
        for layer in model.modules() if uses_mkl else ():
            if _is_plain_and_large(layer):
                patches.enter_context(patch.object(layer, "forward", partial(_forward, switched_off(model), layer)))
        yield


@cache
def _prefers_onednn() -> bool:
    """MKL leaves the AVX-512 of AMD's processors unused, and is then half as fast."""
    cpu = torch.cpu.get_capabilities()
    return "AMD" in cpu["cpu_name"] and bool(cpu.get("avx512_f")) and torch.backends.mkldnn.is_available()


def is_wrapped(layer: nn.Module) -> bool:
    """Whether another library has replaced its `forward`."""
    return "forward" in vars(layer) and getattr(layer.forward, "func", None) is not _forward


def _is_plain_and_large(module: nn.Module) -> bool:
    is_linear = type(module) in (nn.Linear, Conv1D) and not is_wrapped(module)
    if not is_linear or type(module.weight) is not nn.Parameter:
        return False
    return module.weight.is_cpu and module.weight.dtype == torch.float32 and module.weight.numel() >= _LEAST_WEIGHTS


def _forward(off: SwitchedOff, layer: Any, input: Tensor) -> Tensor:
    rows, is_linear = input.shape[:-1].numel(), type(layer) is nn.Linear
    if Shortcut.FASTER_PRODUCTS in off or not rows or torch.is_autocast_enabled("cpu"):
        return type(layer).forward(layer, input)
    if _prefers_onednn():
        return onednn_linear(input, layer.weight if is_linear else layer.weight.T, layer.bias)
    if rows not in _ROWS or not is_linear:
        return type(layer).forward(layer, input)
    output = (layer.weight @ input.flatten(0, -2).T).T.contiguous().view(*input.shape[:-1], -1)
    return output if layer.bias is None else output.add_(layer.bias)
