"""The private names of transformers' models and configs, and of PyTorch, that have no public counterpart.

Those of Trainer stand in `training/run.py`, and those of `GRPOTrainer` in `ppo/bridge.py`.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from accelerate.state import AcceleratorState, GradientState, PartialState
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.integrations import deepspeed
from trl.trainer.base_config import _BaseConfig

BaseConfig = _BaseConfig
SDPA_BY_PRODUCTS = "sdpa_by_products"


def read_as_json(config: _BaseConfig, names: Iterable[str]) -> list[str]:
    """Have transformers parse these options too, where they are text. Gives all that it parses."""
    vars(config)["_VALID_DICT_FIELDS"] = all_names = list(dict.fromkeys([*config._VALID_DICT_FIELDS, *names]))
    return all_names


def uses_sdpa(config: PreTrainedConfig) -> bool:
    return bool(config._attn_implementation in ("sdpa", SDPA_BY_PRODUCTS))


def unsaved_keys(model: PreTrainedModel | type[PreTrainedModel]) -> set[str]:
    return set(model._keys_to_ignore_on_save or ())


def set_unsaved_keys(model: PreTrainedModel, keys: Iterable[str]) -> None:
    model._keys_to_ignore_on_save = set(keys)


def block_names(model: object) -> Iterable[str]:
    """The classes of the layers that are sharded whole."""
    return getattr(model, "_no_split_modules", None) or ()


def built_from(model_class: type[PreTrainedModel], config: PreTrainedConfig, **options: Any) -> PreTrainedModel:
    """With random weights, which ZeRO-3 partitions as they are made."""
    return model_class._from_config(config, **options)


def converted(model: PreTrainedModel, saved: dict[str, Tensor], is_renamed: bool) -> Iterator[dict[str, Tensor]]:
    """Saved weights, part by part, as `from_pretrained` would rename and merge them."""
    conversions = get_model_conversion_mapping(model) if is_renamed else []
    yield from deepspeed._apply_weight_conversions_to_state_dict(model, dict(saved), conversions)


def unpartitioned_loading() -> AbstractContextManager[None]:
    """Models built inside are whole on every rank, even under ZeRO-3."""
    return patch.object(deepspeed, "_hf_deepspeed_config_weak_ref", None)


def onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear` by oneDNN in place of MKL, without gradients."""
    output: Tensor = torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")
    return output


@contextmanager
def accelerator_state_kept() -> Iterator[None]:
    """Around a second trainer. accelerate keeps one state for a process, which each new config replaces."""
    with ExitStack() as restoring:
        for state in (PartialState, AcceleratorState, GradientState):
            restoring.enter_context(patch.dict(state._shared_state))
        restoring.enter_context(unpartitioned_loading())
        yield
