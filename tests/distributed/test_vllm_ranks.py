"""vLLM's stand-in on two CPU ranks: `make test-matrix`."""

import pytest

from tests import processes, tiny


@pytest.mark.matrix
@pytest.mark.parametrize("config", ["multi_gpu", "deepspeed_zero3", "fsdp2"])
def test_uneven_ranks_get_their_own_completions_from_the_present_policy(tmp_path, config):
    tiny.saved(tmp_path / "llama", tiny.model("llama"))
    printed = processes.run("tests/distributed/vllm_worker.py", tmp_path, config=config)
    assert printed.count("all held on rank") == 2
