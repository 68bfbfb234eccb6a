"""Single layers in a faster form: GELU, and linear layers for the few rows of a decoding step on a CPU."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from trl_ext.models.fast.shortcuts import Shortcut, SwitchedOff, switched_off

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


@contextmanager
def weights_first(model: nn.Module, off: SwitchedOff) -> Iterator[None]:
    """Inside, the model's large float32 linear layers multiply few rows in the faster order."""
    uses_mkl = torch.backends.mkl.is_available() and not torch.is_autocast_enabled("cpu")
    with ExitStack() as patches:
        for layer in model.modules():
            if uses_mkl and _is_plain_and_large(layer):
                patches.enter_context(patch.object(layer, "forward", partial(_forward, off, layer)))
        yield


def _is_plain_and_large(module: nn.Module) -> bool:
    if type(module) is not nn.Linear or "forward" in vars(module) or type(module.weight) is not nn.Parameter:
        return False
    return module.weight.is_cpu and module.weight.dtype == torch.float32 and module.weight.numel() >= _LEAST_WEIGHTS


def _forward(off: SwitchedOff, layer: Any, input: Tensor) -> Tensor:
    if input.shape[:-1].numel() not in _ROWS or Shortcut.WEIGHTS_FIRST in off:
        return nn.functional.linear(input, layer.weight, layer.bias)
    output = (layer.weight @ input.flatten(0, -2).T).T.contiguous().view(*input.shape[:-1], -1)
    return output if layer.bias is None else output.add_(layer.bias)
