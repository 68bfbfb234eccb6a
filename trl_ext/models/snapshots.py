"""A model as it is now, apart from whatever goes on training it."""

import torch
from peft import PeftModel
from transformers import PreTrainedModel

from trl_ext.models.critic import CRITIC_PREFIX
from trl_ext.models.loading import Policy
from trl_ext.models.weights import copy_model


def snapshot(model: Policy, in_place: bool = False) -> PreTrainedModel:
    """A frozen copy in float32, with any adapter merged and without a critic. `in_place` is for a model of our own."""
    twin = (model if in_place else copy_model(model)).float()  # first, or a small adapter would round away
    if isinstance(twin, PeftModel):
        twin = twin.merge_and_unload()
    if hasattr(twin, critic := CRITIC_PREFIX.removesuffix(".")):
        delattr(twin, critic)
    for module in twin.modules():
        if isinstance(module, PreTrainedModel):
            module.config.dtype = torch.float32  # it is rebuilt by this
    return twin.requires_grad_(False).eval()
