"""CUDA graphs. Launching a decoding step's kernels from Python takes several times as long as running them."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

Step = Callable[[], tuple[Tensor, ...]]
"""It reads and changes tensors that stay where they are, and keeps no count of its own on the host."""

# PyTorch cannot hand its cached memory back while it captures, so that is done first where less than this is free.
_FREE_BYTES = 2**31
# Each graph takes over the memory of the one before, which would otherwise stay reserved.
_LATEST: dict[torch.device, torch.cuda.CUDAGraph] = {}


def run_and_capture(step: Step, device: torch.device) -> tuple[tuple[Tensor, ...], Step]:
    """The results of one `step`, and what takes further ones. Copy each one's results before any graph runs again."""
    graph, earlier = torch.cuda.CUDAGraph(), _LATEST.get(device)
    with torch.cuda.device(device), _on_a_side_stream(device):
        with _refusing_to_wait():
            first = step()
        if torch.cuda.mem_get_info()[0] < _FREE_BYTES:
            torch.cuda.empty_cache()
        # `torch.cuda.graph` would empty that cache every time. NCCL's and the loader's threads go on using CUDA.
        graph.capture_begin(earlier.pool() if earlier else None, capture_error_mode="thread_local")
        try:
            results = step()
        finally:
            graph.capture_end()
    _LATEST[device] = graph

    def replay() -> tuple[Tensor, ...]:
        graph.replay()
        return results

    return first, replay


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _on_a_side_stream(device: torch.device) -> Iterator[None]:
    main, side = torch.cuda.current_stream(), _side_stream(device)
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        main.wait_stream(side)


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """A step that reads a tensor on the host cannot be captured, and a failed capture breaks CUDA's random numbers."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
