"""Time the slate optimisers on 10 of 1,000 and of 10,000 candidates, for 256 users."""

import statistics
import time

import torch

from trl_ext.evaluation.report import Table
from trl_ext.slateq import best_slate
from trl_ext.slateq.slates import METHODS

USERS, SLATE_SIZE, REPEATS = 256, 10, 15


def measure(method: str, candidates: int) -> tuple[float, float]:
    """Median milliseconds, and the mean value of the slates."""
    torch.manual_seed(0)
    weights, q_values = torch.randn(USERS, candidates).exp(), torch.randn(USERS, candidates) + 3
    null_weight, null_q = torch.full((USERS,), 2.0), torch.randn(USERS)
    seconds = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        _, value = best_slate(weights, q_values, SLATE_SIZE, null_weight, null_q, method)
        seconds.append(time.perf_counter() - start)
    return 1000 * statistics.median(seconds), float(value.mean())


if __name__ == "__main__":
    rows = []
    for method in METHODS:
        (small, value), (large, _) = measure(method, 1_000), measure(method, 10_000)
        rows.append([method, f"{small:.1f}", f"{large:.1f}", f"{large / small:.1f}", value])
    header = ["method", "ms for 1,000", "ms for 10,000", "ratio", "value at 1,000"]
    print(Table(f"{torch.get_num_threads()} threads", header, rows))
