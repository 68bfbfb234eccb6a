"""The table in docs/distributed.md, on two CPU ranks: `make test-matrix`."""

import itertools

import pytest

from tests.distributed.jobs import cell_jobs, check_cell, launch_then_resume, result

pytestmark = pytest.mark.matrix

BACKENDS = {
    "multi_gpu": "MULTI_CPU",
    "deepspeed_zero1": "DEEPSPEED",
    "deepspeed_zero2": "DEEPSPEED",
    "deepspeed_zero3": "DEEPSPEED",
    "fsdp2": "FSDP",
}
CELLS = list(itertools.product(["llama", "t5"], ["head", "critic", "lora"]))


@pytest.fixture(scope="module", params=BACKENDS)
def launched(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    launch_then_resume(
        folder, request.param, {name: job for cell in CELLS for name, job in cell_jobs(folder, *cell).items()}
    )
    return folder, BACKENDS[request.param]


@pytest.mark.parametrize(("kind", "parts"), CELLS)
def test_cell_trains_saves_and_resumes(launched, kind, parts):
    folder, backend = launched
    assert result(folder, f"{kind}-{parts}")["backend"] == backend
    check_cell(folder, kind, parts)
