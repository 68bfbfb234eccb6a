"""A timed loop's end of its talk with the driver. Like `work`, it runs in the peers' environments too."""

import json
import resource
import sys
import time
from typing import Any

import torch
from transformers import TrainerCallback
from work import DEVICE, STEPS

_PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm", "aten::_scaled_dot_product_flash_attention")
# On one thread, CPU time is the time that an idle machine would take.
_clock = time.process_time if DEVICE == "cpu" and torch.get_num_threads() == 1 else time.perf_counter


class Pace(TrainerCallback):
    """After each rollout, reports it and waits for the driver, so that one loop at a time has the machine.

    The driver's answer is a line of JSON: `{}` to go on, or `{"profile": true}`.
    """

    def __init__(self, steps_per_rollout: int = STEPS) -> None:
        self._steps_per_rollout, self._start = steps_per_rollout, _clock()
        self._profiler: Any = None

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step % self._steps_per_rollout == 0:
            self.rollout_done()

    def rollout_done(self) -> None:
        peak_bytes = peak_memory()
        report = {"seconds": _clock() - self._start, "peak_bytes": peak_bytes} | self._profile()
        if _ask(report).get("profile"):
            self._profiler = torch.profiler.profile(with_flops=True)
            self._profiler.start()
        self._start = _clock()

    def _profile(self) -> dict[str, Any]:
        if self._profiler is None:
            return {}
        self._profiler.stop()
        events, self._profiler = self._profiler.key_averages(), None
        by_operator = {event.key: event.self_cpu_time_total / 1e6 for event in events}
        return {
            "product_flops": sum(event.flops for event in events if event.key in _PRODUCTS),
            "product_seconds": sum(seconds for name, seconds in by_operator.items() if name.startswith(_PRODUCTS)),
            "slowest": dict(sorted(by_operator.items(), key=lambda pair: -pair[1])[:16]),
        }


def peak_memory() -> int:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _ask(report: dict[str, Any]) -> dict[str, Any]:
    print("\n@rollout " + json.dumps(report), flush=True)
    if not (line := sys.stdin.readline()):
        sys.exit()
    return dict(json.loads(line))
