"""Key-value caches that move less memory than the stock ones, with the same results."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicLayer

from trl_ext.models.fast.shortcuts import Shortcut, uses
from trl_ext.models.internals import uses_sdpa

_SPARE_TOKENS = 64


class _RoomyLayer(DynamicLayer):
    """Writes new tokens into spare room, where `DynamicLayer` copies all the earlier ones at every step."""

    def __init__(self, layer: DynamicLayer) -> None:
        self.__dict__.update(vars(layer))
        self._rooms: list[Tensor] = []

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.keys.shape[-2]
        end = start + key_states.shape[-2]
        if not self._rooms or end > self._rooms[0].shape[-2]:
            self._rooms = [
                nn.functional.pad(old, (0, 0, 0, end - start + _SPARE_TOKENS)) for old in (self.keys, self.values)
            ]
        for room, new in zip(self._rooms, (key_states, value_states), strict=True):
            room[..., start:end, :] = new
        self.keys: Tensor = self._rooms[0][..., :end, :]
        self.values: Tensor = self._rooms[1][..., :end, :]
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        super().reorder_cache(beam_idx)
        self._rooms = []  # now, or every layer would hold its old rows beside the new


def make_room(cache: Any) -> None:
    """Change the plain layers of a cache that has read its prompts. Other kinds stay as they are."""
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", [])
    for index, layer in enumerate(layers):
        if type(layer) is DynamicLayer and layer.is_initialized:
            layers[index] = _RoomyLayer(layer)


class SharedCrossAttention:
    """Lets the rows of a T5 batch that have one prompt attend to one copy of its keys and values.

    Cross-attention does not depend on where a query stands. So, for that module alone, such rows are made the
    positions of one row.
    """

    def __init__(self, modules: list[nn.Module], prompt_mask: Tensor) -> None:
        self._modules, self._mask = modules, prompt_mask.bool()[:, None, None, :]
        self._prompts = torch.arange(len(prompt_mask), device=prompt_mask.device)
        self.keep(self._prompts)

    @classmethod
    def of(cls, model: nn.Module, prompt_mask: Tensor) -> "SharedCrossAttention | None":
        modules = [module for name, module in model.named_modules() if name.endswith(".EncDecAttention")]
        config: Any = model.config
        is_known = config.model_type in ("t5", "mt5") and uses_sdpa(config)
        is_split = len(set(getattr(model, "hf_device_map", {}).values())) > 1
        is_used = is_known and not is_split and uses(model, Shortcut.SHARED_CROSS_ATTENTION)
        return cls(modules, prompt_mask) if is_used else None

    def keep(self, rows: Tensor) -> None:
        self._prompts = self._prompts[rows]
        earlier_rows = (self._prompts[:, None] == self._prompts).tril(-1)
        self._places = earlier_rows.sum(1)
        self._width = int(self._places.max()) + 1

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for module in self._modules:
                hooks.enter_context(module.register_forward_pre_hook(self._fold, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._unfold))
            yield

    def _fold(self, module: nn.Module, args: tuple[Tensor], kwargs: dict[str, Any]) -> Any:
        queries = args[0].new_zeros(len(self._mask), self._width, args[0].shape[2])
        queries[self._prompts, self._places] = args[0][:, 0]
        return (queries,), kwargs | {"mask": self._mask}

    def _unfold(self, module: nn.Module, args: Any, output: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return output[0][self._prompts, self._places][:, None], *output[1:]
