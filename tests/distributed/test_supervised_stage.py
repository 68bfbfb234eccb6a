"""The supervised stage and then PPO, in one launch on two real CPU ranks."""

import json

import pytest

from tests import processes
from tests.scripts.recipes import QUICK, inputs, report


@pytest.mark.slow
@pytest.mark.parametrize("config", ["multi_gpu", "deepspeed_zero3", "fsdp2"])
def test_ppo_and_its_reference_start_from_the_stage(tmp_path, config):
    stage = ["--sft_steps", 12, "--sft_learning_rate", 0.02, "--reward_funcs", "rouge1", "--use_kl_loss"]
    flags = [*inputs(tmp_path, rows=80), *QUICK, *stage, "--logging_steps", 1, "--output_dir", tmp_path / "run"]
    script = "tests/distributed/fsdp_recipe.py" if config == "fsdp2" else "recipes/summarize_ppo.py"
    processes.run(script, *flags, config=config)
    result = report(tmp_path / "run")
    assert result["world_size"] == 2 and result["supervised"]["rouge1"] > result["before"]["rouge1"] + 0.2
    logs = (json.loads(line)["metrics"] for line in (tmp_path / "run" / "metrics.jsonl").read_text().splitlines())
    assert next(log["kl"] for log in logs if "kl" in log) == pytest.approx(0, abs=1e-5)
