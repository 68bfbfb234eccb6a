"""Which numbers are held in which precision."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from peft import PeftModel
from torch import nn
from transformers import TrainingArguments
from transformers.pytorch_utils import Conv1D

from trl_ext.models.loading import Policy
from trl_ext.models.weights import is_partitioned

logger = logging.getLogger(__name__)


def bf16_is_fast(on_cpu: bool) -> bool:
    """Whether the hardware multiplies bf16 natively. Emulated, it can be 200 times slower than fp32."""
    if not on_cpu:
        return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def keep_master_weights(model: Policy, args: TrainingArguments) -> None:
    """Make the trained weights float32: in half precision, most of Adam's steps would round away.

    Frozen weights under an adapter stay as small as they are, wherever the model can compute with both kinds.
    """
    is_mixed = args.mixed_precision in ("bf16", "fp16")
    if is_partitioned(model) or (args.deepspeed_plugin and is_mixed):  # DeepSpeed has float32 copies of its own
        return
    in_half = [each for each in model.parameters() if each.requires_grad and each.dtype.itemsize < 4]
    if not in_half:
        return
    if getattr(model, "is_quantized", False) or (isinstance(model, PeftModel) and is_mixed):
        for parameter in in_half:
            parameter.data = parameter.data.float()
        return
    logger.warning(
        "The model's %s weights are trained and saved as float32, or small updates would be lost. To hold the model "
        "in half precision, train a LoRA adapter or use DeepSpeed.",
        str(in_half[0].dtype).removeprefix("torch."),
    )
    model.to(torch.float32)


def match_partitioned_weights(model: Policy) -> None:
    """DeepSpeed casts nothing in a model that was partitioned as it loaded, not even what has been added since."""
    dtype = next((each.dtype for each in model.parameters() if hasattr(each, "ds_id")), None)
    for parameter in model.parameters():
        if dtype and not hasattr(parameter, "ds_id"):
            parameter.data = parameter.data.to(dtype)


@contextmanager
def casting_once(model: Policy) -> Iterator[None]:
    """For many passes without gradients, under one autocast. That keeps its casts only of weights that are trained."""
    frozen = [each for each in model.parameters() if each.dtype == torch.float32 and not each.requires_grad]
    for parameter in frozen:
        parameter.requires_grad = True
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad = False


def hold_as_multiplied(copy: Policy, original: Policy, dtype: torch.dtype) -> None:
    """Cast the matrices of a frozen copy as autocast would at each pass, which changes no result.

    Embeddings are read in full precision, and so are some routers. What it shares with `original` stays too.
    """
    if copy.config.model_type == "ergo":  # it takes the type of its activations from these
        return
    spared = set(original.parameters())
    for name, module in copy.named_modules():
        is_router = "router" in name or name.endswith(".gate")
        if is_router or type(module) not in (nn.Linear, Conv1D):
            spared.update(module.parameters(recurse=False))
    for parameter in copy.parameters():
        if parameter not in spared and parameter.dtype == torch.float32:
            parameter.data = parameter.data.to(dtype)
