"""A model as it is now, apart from whatever goes on training it."""

import torch
from peft.tuners.lora import LoraLayer
from transformers import PreTrainedModel

from trl_ext.models.adapters import merge_adapter
from trl_ext.models.critic import CRITIC_PREFIX
from trl_ext.models.loading import Policy
from trl_ext.models.weights import copy_model


def snapshot(model: Policy, in_place: bool = False) -> PreTrainedModel:
    """A frozen copy in float32, with any adapter merged and without a critic. `in_place` is for a model of our own."""
    for module in model.modules():
        if isinstance(module, LoraLayer):
            module.kwargs.pop("tied_adapter", None)  # left over from `ensure_weight_tying`, and cannot be copied
    twin = (model if in_place else copy_model(model)).float()  # first, or a small adapter would round away
    twin = merge_adapter(twin)
    if hasattr(twin, critic := CRITIC_PREFIX.removesuffix(".")):
        delattr(twin, critic)
    for module in twin.modules():
        if isinstance(module, PreTrainedModel):
            module.config.dtype = torch.float32  # it is rebuilt by this
    return twin.requires_grad_(False).eval()
