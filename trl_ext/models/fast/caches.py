"""Key-value caches that move less memory than the stock ones, with the same results."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer

from trl_ext.models.fast.shortcuts import Shortcut, uses
from trl_ext.models.internals import uses_sdpa

_SPARE_TOKENS = 64


class _RoomyLayer(DynamicLayer):
    """Writes new tokens into spare room, where `DynamicLayer` copies all the earlier ones at every step."""

    keys: Tensor
    values: Tensor

    def __init__(self, layer: DynamicLayer) -> None:
        self.__dict__.update(vars(layer))
        self._rooms: list[Tensor] = []
        if torch.is_autocast_enabled(kind := self.keys.device.type):  # or attention would cast them all at every step
            self.keys, self.values = (each.to(torch.get_autocast_dtype(kind)) for each in (self.keys, self.values))

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.keys.shape[-2]
        end = start + key_states.shape[-2]
        if not self._rooms or end > self._rooms[0].shape[-2]:
            self._rooms = [
                nn.functional.pad(old, (0, 0, 0, end - start + _SPARE_TOKENS)) for old in (self.keys, self.values)
            ]
        for room, new in zip(self._rooms, (key_states, value_states), strict=True):
            room[..., start:end, :] = new
        self.keys = self._rooms[0][..., :end, :]
        self.values = self._rooms[1][..., :end, :]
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


class TurnCache:
    """The keys and values of a batch's prompts, for its next turn, whose prompts begin with these.

    That turn reads only what has been added. This serves full attention alone; other caches are not kept.
    """

    def __init__(self) -> None:
        self._cache: Any = None
        self._prompts: Sequence[Sequence[int]] = []
        self._rows: list[int] = []
        """Where each of `_prompts` stands in the cache."""

    def store(self, cache: Any, prompts: Sequence[Sequence[int]], rows: list[int]) -> None:
        """`cache` has just read the distinct ones of `prompts`, padded on the left."""
        is_plain = type(cache) is DynamicCache and all(
            type(layer) in (DynamicLayer, _RoomyLayer) and layer.is_initialized for layer in cache.layers
        )
        self._cache, self._prompts, self._rows = _with_own_layers(cache) if is_plain else None, prompts, rows

    def keep(self, rows: list[int]) -> None:
        """The next prompts continue these of the stored ones."""
        if self._cache is not None:
            self._prompts, self._rows = [self._prompts[row] for row in rows], [self._rows[row] for row in rows]

    def take(self, prompts: Sequence[Sequence[int]], rows: list[int]) -> Any:
        """A cache for the first columns of these `rows` of `prompts`, padded on the left; or None."""
        cache, self._cache = self._cache, None
        pairs = list(zip(self._prompts, prompts, strict=False))
        is_continued = all(len(new) > len(old) and new[: len(old)] == old for old, new in pairs)
        if cache is None or len(self._prompts) != len(prompts) or not is_continued:
            return None
        # Rows have grown unequally, so each one moves, and all read as many tokens as the one that grew most.
        growth = torch.tensor([len(prompts[row]) - len(self._prompts[row]) for row in rows])
        width, old_width = max(len(prompts[row]) for row in rows), cache.get_seq_length()
        if width == growth.max():
            return None
        columns = (torch.arange(width - int(growth.max())) + old_width - width + growth[:, None]).clamp(min=0)
        sources = torch.tensor([self._rows[row] for row in rows])[:, None]
        for index, layer in enumerate(cache.layers):
            at = sources.to(layer.keys.device), slice(None), columns.to(layer.keys.device)
            moved = DynamicLayer()
            moved.lazy_initialization(layer.keys, layer.values)
            moved.keys, moved.values = layer.keys[at].transpose(1, 2), layer.values[at].transpose(1, 2)
            cache.layers[index] = _RoomyLayer(moved)
        return cache


def _with_own_layers(cache: Any) -> Any:
    """It shares the tensors, which a cache replaces or extends, and never overwrites."""
    own = copy.copy(cache)
    own.layers = [copy.copy(layer) for layer in cache.layers]
    return own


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
