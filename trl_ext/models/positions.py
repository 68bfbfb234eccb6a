"""Where tokens stand: how many positions a model has, how its decoder starts, and RoPE that depends on length."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig

from trl_ext.models.loading import Policy

_LIMIT_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions")


def max_positions(config: PreTrainedConfig, half: str = "encoder") -> int | None:
    """The positions of a model, or of one `half` of an encoder-decoder. None where it has no limit, as in T5."""
    own = getattr(config, half, None) if config.is_encoder_decoder else None
    text = (own or config).get_text_config()
    limits = (getattr(text, name, None) for name in (f"max_{half}_position_embeddings", *_LIMIT_NAMES))
    return next((limit for limit in limits if limit and limit > 0), None)


def max_tokens(model: Policy, half: str = "encoder") -> int | None:
    """The most tokens that it can read: its positions, less those that RoBERTa and its kin keep for padding."""
    tables = (module for name, module in model.named_modules() if name.endswith(".position_embeddings"))
    kept = [table.padding_idx + 1 for table in tables if getattr(table, "padding_idx", None) is not None]
    positions = max_positions(model.config, half)
    return positions and positions - max(kept, default=0)


def decoder_start(model: Policy) -> list[int]:
    """The tokens that an encoder-decoder's output follows in `generate`: its start token, and a forced first one."""
    settings = getattr(model, "generation_config", None) or GenerationConfig.from_model_config(model.config)
    in_config = getattr(model.config, "decoder_start_token_id", None)
    starts = (settings.decoder_start_token_id, in_config, settings.bos_token_id, settings.pad_token_id)
    start = next(token for token in starts if token is not None)
    return [start] if settings.forced_bos_token_id is None else [start, settings.forced_bos_token_id]


def position_ids(mask: Tensor) -> Tensor:
    """Positions that do not count padding."""
    return (mask.cumsum(1) - 1).clamp(min=0)


def rope_threshold(config: PreTrainedConfig) -> int | None:
    """Under LongRoPE, the length past which all of a sequence's tokens are rotated by other frequencies."""
    settings = getattr(config.get_text_config(), "rope_parameters", None) or {}
    for each in (settings, *settings.values()):  # some models have settings for each kind of layer
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            return int(each["original_max_position_embeddings"])
    return None


def rotate_rows_apart(model: Policy) -> None:
    """Let each row's own length choose its frequencies. transformers goes by the longest row of the batch."""
    threshold = rope_threshold(model.config)
    if threshold:
        for module in model.modules():
            if "longrope" in str(getattr(module, "rope_type", "")):
                module.register_forward_hook(partial(_keep_short_rows_short, threshold), with_kwargs=True)


def _keep_short_rows_short(
    threshold: int, rotary: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
) -> Any:
    call = inspect.signature(rotary.forward).bind(*args, **kwargs)
    positions = call.arguments["position_ids"]
    call.arguments["position_ids"] = positions.clamp(max=threshold - 1)
    short = rotary.forward(*call.args, **call.kwargs)
    choose = partial(torch.where, (positions >= threshold).any(1)[:, None, None])
    return tuple(map(choose, output, short)) if isinstance(output, tuple) else choose(output, short)
