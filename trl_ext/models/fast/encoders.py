"""An encoder-decoder with less padding and less copying, and the same results."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.integrations.sdpa_attention import create_position_bias_mask, sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.models.mt5.modeling_mt5 import MT5Attention
from transformers.models.t5.modeling_t5 import T5Attention

from trl_ext.models.fast.shortcuts import Shortcut, SwitchedOff, switched_off
from trl_ext.models.internals import SDPA_BY_PRODUCTS, uses_sdpa
from trl_ext.models.loading import Policy

# Tokens in a chunk: on a CPU its activations should fit the cache; on a GPU, fill the device.
_CHUNK_TOKENS = {"cpu": 2**10}
_DEVICE_CHUNK_TOKENS = 2**15


def encode_by_length(model: Policy, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
    """`(batch, tokens, width)` encodings of prompts padded on the right, read in chunks of similar length."""
    lengths, order = attention_mask.sum(1).sort(descending=True, stable=True)
    size = max(_CHUNK_TOKENS.get(input_ids.device.type, _DEVICE_CHUNK_TOKENS) // input_ids.shape[1], 1)
    encoder, chunks = model.get_encoder(), []
    for rows, length in zip(order.split(size), lengths[::size].tolist(), strict=True):
        states = encoder(input_ids=input_ids[rows, :length], attention_mask=attention_mask[rows, :length])[0]
        chunks.append(nn.functional.pad(states, (0, 0, 0, input_ids.shape[1] - length)))
    return torch.cat(chunks)[order.argsort().to(chunks[0].device)]


def mask_position_bias_once(model: nn.Module) -> None:
    """T5's encoder layers share one position bias, yet each lays the padding over it in a new, large tensor."""
    layers = [each for each in model.modules() if type(each) in (T5Attention, MT5Attention) and not each.is_decoder]
    if layers and layers[0].has_relative_attention_bias:
        for layer in layers:
            layer.register_forward_pre_hook(partial(_bias_in_place_of_mask, switched_off(model)), with_kwargs=True)


def _bias_in_place_of_mask(off: SwitchedOff, attention: Any, args: tuple[Tensor], kwargs: dict[str, Any]) -> Any:
    """A layer hands the bias that it was given on to the next, so the first one alone makes it."""
    mask, bias = kwargs["mask"], kwargs["position_bias"]
    is_plain_sdpa = uses_sdpa(attention.config) and (mask is None or mask.dtype == torch.bool)
    if Shortcut.MASKED_BIAS in off or not is_plain_sdpa:
        return None
    if bias is None:
        length = args[0].shape[1]
        bias, kind = attention.compute_bias(length, length, args[0].device).contiguous(), args[0].device.type
        bias = bias.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else bias
        if mask is not None:
            bias = torch.where(mask, bias, torch.finfo(bias.dtype).min)
    return args, kwargs | {"mask": None, "position_bias": bias}


def attend_by_products(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Any:
    """T5's attention. In bf16 on a CPU, SDPA is no faster than in float32, and two plain products are."""
    if not (query.is_cpu and query.dtype == torch.bfloat16) or options["dropout"]:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    is_causal = bool(module.is_causal) and query.shape[2] > 1
    bias = create_position_bias_mask(options["position_bias"].to(query.dtype), mask, is_causal, query, key)
    return ((query @ key.mT).add_(bias).softmax(3) @ value).transpose(1, 2), None


def attention_for_cpu_bf16(config: PreTrainedConfig) -> str:
    """An encoder-decoder's `attn_implementation`."""
    if config.model_type not in ("t5", "mt5"):
        return "eager"
    AttentionInterface.register(SDPA_BY_PRODUCTS, attend_by_products)
    AttentionMaskInterface.register(SDPA_BY_PRODUCTS, sdpa_mask)
    return SDPA_BY_PRODUCTS
