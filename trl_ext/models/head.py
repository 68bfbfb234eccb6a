"""A model's output head, taken a chunk of tokens at a time, so that no pass holds the logits of all of them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trl_ext.models.fast.shortcuts import Shortcut, uses
from trl_ext.models.fast.vocabulary import can_narrow, narrow_logits
from trl_ext.models.loading import Policy
from trl_ext.models.weights import is_partitioned

Reduce = Callable[[Tensor, slice], tuple[Tensor, ...]]
"""From the `(tokens, vocabulary)` logits of the tokens in a slice, to small results with a row for each token."""

# Each chunk streams the head's weights once, so a chunk of few tokens would be slow.
_LEAST_TOKENS = 256
_DEVICE_CHUNK_LOGITS = 2**26


class Head:
    """The head in one pass of a model, for the positions that `valid` marks among the last of each row.

    Many families scale, cap or shift what their head gives. So the pass itself gets a probe in place of the logits,
    which notes what is done to it, and `reduce` does the same to each chunk.
    """

    states: Tensor
    """`(valid tokens, width)`, what the head reads."""

    def __init__(self, model: Policy, valid: Tensor, in_chunks: bool = True) -> None:
        self._model, self._module, self._valid = model, model.get_output_embeddings(), valid
        # ZeRO-3 would gather an adapter's weights for each chunk, and ranks differ in their number of chunks.
        gathers_within = any(is_partitioned(child) for child in self._module.children())
        self._in_chunks = in_chunks and uses(model, Shortcut.CHUNKED_HEAD) and not gathers_within
        self._is_reducing = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        with (
            self._module.register_forward_pre_hook(self._take_states),
            self._module.register_forward_hook(self._send_probe) if self._in_chunks else nullcontext(),
        ):
            yield

    def _take_states(self, module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor] | None:
        if self._is_reducing:
            return None
        self.states = args[0][:, -self._valid.shape[1] :][self._valid]
        return (self.states[None, :0].detach() if self._in_chunks else self.states[None],)

    def _send_probe(self, module: nn.Module, args: Any, no_logits: Tensor) -> Tensor | None:
        if self._is_reducing:
            return None
        ramp = torch.linspace(-60, 60, no_logits.shape[2], dtype=no_logits.dtype, device=no_logits.device)
        self._ramp = ramp[None, None]
        probe = self._ramp.clone().as_subclass(_Probe)
        probe.redo = lambda logits: logits
        return probe

    def reduce(self, output: Tensor, reduce: Reduce, columns: Tensor | None = None) -> tuple[Tensor, ...]:
        """Call it before the pass has left the model, with the logits that the model gave.

        With `columns`, `(valid tokens, k)`, `reduce` gets the logits of these tokens alone.
        """
        if not self._in_chunks:
            return reduce(output[0] if columns is None else output[0].gather(1, columns), slice(None))
        finish, project = self._finish_of(output), self._module.forward
        is_narrow = columns is not None and can_narrow(self._model)

        def of_chunk(states: Tensor, rows: slice) -> tuple[Tensor, ...]:
            if columns is not None and is_narrow:
                return reduce(narrow_logits(self._module, states, columns[rows]), rows)
            logits = finish(project(states[None]))[0]
            return reduce(logits if columns is None else logits.gather(1, columns[rows]), rows)

        # All chunks run in one call of the module: ZeRO-3 and FSDP gather its weights once, on every rank alike.
        self._is_reducing = True
        with _forward_replaced(self._module, lambda states: _chunk_by_chunk(of_chunk, states, output.shape[2])):
            return tuple(self._module(self.states))

    def _finish_of(self, output: Tensor) -> Callable[[Tensor], Tensor]:
        if not (isinstance(output, _Probe) and torch.equal(output.redo(self._ramp), output.as_subclass(Tensor))):
            raise RuntimeError("the model changes its logits in a way that cannot be repeated on a chunk")
        return output.redo


class _Probe(Tensor):
    redo: Callable[[Tensor], Tensor]
    """Does to other logits what was done to the head's output to make this tensor."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        earlier = [getattr(each, "redo", None) for each in args]
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, _Probe):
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


@contextmanager
def _forward_replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = {"forward": module.forward} if "forward" in vars(module) else {}
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        vars(module).update(own)
