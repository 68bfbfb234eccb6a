"""Which numbers are held in which precision."""

import logging

import torch
from peft import PeftModel
from transformers import TrainingArguments

from trl_ext.models.loading import Policy
from trl_ext.models.weights import is_partitioned

logger = logging.getLogger(__name__)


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
