"""A model's output head, taken a chunk of tokens at a time, so that no pass holds the logits of all of them."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar
from unittest.mock import patch
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.hooks import RemovableHandle

from trl_ext.models.fast.layers import is_wrapped
from trl_ext.models.fast.shortcuts import Shortcut, uses
from trl_ext.models.loading import Policy
from trl_ext.models.weights import is_partitioned

Reduce = Callable[[Tensor, slice], tuple[Tensor, ...]]
"""From the `(tokens, vocabulary)` logits of the tokens in a slice, to small results with a row for each token."""

# Each chunk streams the head's weights once, so a chunk of few tokens would be slow.
_LEAST_TOKENS = 256
_DEVICE_CHUNK_LOGITS = 2**26

_Result = TypeVar("_Result")
_Finish = Callable[[Tensor], Tensor]
_FINISHES: WeakKeyDictionary[nn.Module, dict[torch.device, _Finish]] = WeakKeyDictionary()
"""What each head's model was last seen to do to its logits."""
# Their logits are their head's output as it is. BART, for one, then adds a bias of the vocabulary's size.
NARROWABLE = ("gpt2", "gpt_neox", "llama", "mistral", "mt5", "olmo2", "qwen2", "qwen3", "smollm3", "t5")


def selecting_states(model: Policy, valid: Tensor, states: list[Tensor]) -> RemovableHandle:
    """Inside, the head reads only the positions that `valid` marks among the last of each row, and they are kept."""

    def select(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor]:
        states[:] = [args[0][:, -valid.shape[1] :][valid]]
        return (states[0][None],)

    return model.get_output_embeddings().register_forward_pre_hook(select)


class Head:
    """Reduces the logits of a model's passes. With `columns`, `(tokens, k)`, `reduce` gets these tokens' alone.

    Many families scale, cap or shift what their head gives, and each chunk must be finished alike. So the model gets
    a probe in place of its logits, which records what is done to it. All chunks run in the model's one call of its
    head, where ZeRO-3 and FSDP have gathered the weights, and so they go by what the last probe recorded.
    """

    def __init__(self, model: Policy, reduce: Reduce, columns: Tensor | None = None) -> None:
        self._module, self._reduce, self._columns = model.get_output_embeddings(), reduce, columns
        # ZeRO-3 would gather an adapter's weights for each chunk, and ranks differ in their number of chunks.
        gathers_within = any(is_partitioned(child) for child in self._module.children())
        self._in_chunks = uses(model, Shortcut.CHUNKED_HEAD) and not gathers_within
        self._is_narrow = columns is not None and can_narrow(model)
        self._project, self._finishes = self._module.forward, _FINISHES.setdefault(self._module, {})
        self._was_right = True

    def run(self, one_pass: Callable[[], _Result]) -> _Result:
        """`one_pass` calls the model, and `results` before the model's wrapper is left."""
        if not self._in_chunks:
            return one_pass()
        head = self._module
        for _ in range(2):
            with patch.object(head, "forward", self._forward), head.register_forward_hook(self._send_probe):
                result = one_pass()
            if self._was_right:
                return result
        raise RuntimeError("the model changes its logits in a way that cannot be repeated on a chunk")

    def results(self, logits: Tensor) -> tuple[Tensor, ...]:
        """What `reduce` gave for all tokens. `logits` are those of the model's output."""
        if not self._in_chunks:
            return self._reduce(self._among_columns(logits[0], slice(None)), slice(None))
        if not isinstance(logits, _Probe):
            raise RuntimeError("the model's logits are not made from those of its head")
        with torch.enable_grad():
            finished = self._finish(self._ramp.detach().requires_grad_().clone())
        self._was_right = finished.requires_grad and torch.equal(finished.float(), logits.as_subclass(Tensor).float())
        self._finishes[self._ramp.device] = logits.redo
        return self._results

    def _forward(self, states: Tensor) -> tuple[Tensor, ...]:
        no_logits = self._project(states[:, :0])
        vocabulary, device = no_logits.shape[2], no_logits.device
        self._ramp = torch.linspace(-60, 60, vocabulary, dtype=no_logits.dtype, device=device)[None, None]
        self._finish = self._finishes.get(device, _unchanged)
        return _chunk_by_chunk(partial(self._of_chunk, self._finish), states[0], vocabulary)

    def _of_chunk(self, finish: _Finish, states: Tensor, rows: slice) -> tuple[Tensor, ...]:
        if self._columns is not None and self._is_narrow:
            return self._reduce(narrow_logits(self._module, states, self._columns[rows]), rows)
        return self._reduce(self._among_columns(finish(self._project(states[None]))[0], rows), rows)

    def _among_columns(self, logits: Tensor, rows: slice) -> Tensor:
        return logits if self._columns is None else logits.gather(1, self._columns[rows])

    def _send_probe(self, module: nn.Module, args: Any, results: tuple[Tensor, ...]) -> Tensor:
        self._results = tuple(results)
        probe = self._ramp.clone().as_subclass(_Probe)
        probe.redo = _unchanged
        return probe


def _unchanged(logits: Tensor) -> Tensor:
    return logits


class _Probe(Tensor):
    redo: _Finish
    """Does to other logits what was done to the head's output to make this tensor."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        earlier = [getattr(each, "redo", None) for each in args]
        result = super().__torch_function__(func, types, args, kwargs)
        if func is Tensor.detach:  # ZeRO-3's hooks do so inside an autograd function, which passes the gradient on
            result.redo = earlier[0]
        elif isinstance(result, _Probe):
            result.redo = lambda logits: func(
                *(redo(logits) if redo else each for redo, each in zip(earlier, args, strict=True)), **kwargs or {}
            )
        return result


def _chunk_by_chunk(of_chunk: Reduce, states: Tensor, vocabulary: int) -> tuple[Tensor, ...]:
    """The backward pass computes each chunk's logits again, but for the last one's, with which it starts."""
    size = _LEAST_TOKENS if states.is_cpu else max(_LEAST_TOKENS, _DEVICE_CHUNK_LOGITS // vocabulary)
    ends = [*range(len(states) % size or size, len(states), size), len(states)]
    results = []
    for start, end in zip([0, *ends], ends, strict=False):
        chunk = (states[start:end], slice(start, end))
        is_redone = end < len(states) and torch.is_grad_enabled()
        results.append(checkpoint(of_chunk, *chunk, use_reentrant=False) if is_redone else of_chunk(*chunk))
    return tuple(torch.cat(each) for each in zip(*results, strict=True))


def can_narrow(model: Policy) -> bool:
    """Not with an adapter on the head, nor if it is quantized, or wrapped to run on another device."""
    head = model.get_output_embeddings()
    is_plain = type(head) is nn.Linear and not is_wrapped(head)
    return model.config.model_type in NARROWABLE and is_plain and uses(model, Shortcut.NARROW_HEAD)


def narrow_logits(head: nn.Linear, states: Tensor, columns: Tensor) -> Tensor:
    """The `(positions, k)` logits of the tokens in `columns`, from `(positions, width)` states."""
    # Positions share most of their tokens, so one product with those that occur is cheaper than one a position.
    tokens, places = columns.unique(return_inverse=True)
    bias = None if head.bias is None else head.bias.index_select(0, tokens)
    return nn.functional.linear(states, head.weight.index_select(0, tokens), bias).gather(1, places)
