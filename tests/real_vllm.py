"""`python -m tests.real_vllm RECIPE FLAGS` runs a recipe with a colocated vLLM that starts quickly, also on a CPU."""

import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch

ENVIRONMENT = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_NO_USAGE_STATS": "1"}


def _unpacked(layer, remove_weight):
    layer.cpu_linear = torch.nn.functional.linear


@contextmanager
def quick_engine() -> Iterator[None]:
    """It compiles nothing. On a CPU it does not repack its weights, after which it could not load new ones."""
    from trl.generation import vllm_generation

    with (
        patch.dict("os.environ", ENVIRONMENT),
        patch.object(vllm_generation, "LLM", partial(vllm_generation.LLM, enforce_eager=True)),
        patch("vllm.model_executor.layers.utils.dispatch_cpu_unquantized_gemm", _unpacked),
    ):
        yield


if __name__ == "__main__":
    sys.argv = sys.argv[1:]
    with quick_engine():
        runpy.run_path(sys.argv[0], run_name="__main__")
