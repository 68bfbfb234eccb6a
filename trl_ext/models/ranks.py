"""Small collectives. Every rank must call each of them equally often."""

import math
from collections import defaultdict

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor


def on_any_rank(accelerator: Accelerator, flag: bool | Tensor) -> bool:
    return bool(accelerator.reduce(torch.as_tensor(flag, dtype=torch.float32, device=accelerator.device), "sum"))


def gather_rows(accelerator: Accelerator, rows: Tensor) -> Tensor:
    """All ranks' `(batch, tokens)` tensors as one, in rank order, padded with zeros on the right."""
    return accelerator.gather(accelerator.pad_across_processes(rows.contiguous(), dim=1))


def own_rows(accelerator: Accelerator, count: int) -> slice:
    """Where this rank's `count` rows stand among the gathered ones."""
    return slice(accelerator.process_index * count, (accelerator.process_index + 1) * count)


class RunningMeans:
    """Means over all ranks of values that only some ranks, or some batches, report."""

    def __init__(self) -> None:
        self._sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        self.listener: RunningMeans | None = None
        """Gets every value too, and is flushed apart."""

    def add(self, name: str, total: float, count: float = 1) -> None:
        self._sums[name][0] += total
        self._sums[name][1] += count
        if self.listener:
            self.listener.add(name, total, count)

    def replace(self, name: str, value: float) -> None:
        self._sums.pop(name, None)
        self.add(name, value)

    def add_unless_nan(self, name: str, value: float | None) -> None:
        if value is not None and not math.isnan(value):
            self.add(name, value)

    def flush(self) -> dict[str, float]:
        merged = RunningMeans()
        for name, (total, count) in gather_object(list(self._sums.items())):
            merged.add(name, total, count)
        self._sums.clear()
        return {name: total / count for name, (total, count) in merged._sums.items() if count}
