import gc
import importlib.metadata
import os
from functools import cache
from pathlib import Path

import pytest

# Set before anything imports these libraries; child processes inherit them.
os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_SILENT="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    TRL_EXPERIMENTAL_SILENCE="1",
    TOKENIZERS_PARALLELISM="false",
    OMP_NUM_THREADS="1",
    PYTHONPATH=os.pathsep.join(filter(None, [str(Path(__file__).parent / "startup"), os.environ.get("PYTHONPATH")])),
)

from hypothesis import settings

gc.set_threshold(200_000)  # as startup/sitecustomize.py does in child processes
importlib.metadata.metadata = cache(importlib.metadata.metadata)  # accelerate parses it twenty times in each run
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _quick_collections():
    """Trainer collects garbage at each start. Walking every imported module would take longer than these runs."""
    gc.freeze()


@pytest.fixture
def gpu():
    """Runs a test on the pretend GPU of tests/device/pretend.py. For any test: `pytest -o usefixtures=gpu FILE`."""
    from tests.device.pretend import pretend_gpu

    with pretend_gpu() as device:
        yield device
