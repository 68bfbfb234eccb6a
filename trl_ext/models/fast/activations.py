"""GPT-2 and Flan-T5 spell GELU out in eight operations; PyTorch's one takes less time and memory."""

from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from trl_ext.models.fast.shortcuts import Shortcut, SwitchedOff, switched_off


class FusedGELU(NewGELUActivation):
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
