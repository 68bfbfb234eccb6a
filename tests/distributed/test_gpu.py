"""What only a GPU can show: half precision, alone and under DeepSpeed and FSDP2. Skipped without one."""

import os
from statistics import mean

import pytest
import torch

from tests import tiny
from tests.distributed.jobs import cell_jobs, launch_then_resume, logged, result

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

LEARN = {"max_steps": 40, "per_device_train_batch_size": 32, "num_generations": 4, "lr_scheduler_type": "linear"}
ON_GPU = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0"), "DS_ACCELERATOR": "cuda"}


@pytest.mark.parametrize(("kind", "precision"), [*((kind, "bf16") for kind in tiny.KINDS), ("gpt2", "fp16")])
def test_a_model_learns_in_half_precision(tmp_path, kind, precision):
    run = tiny.trained(tmp_path, kind, use_kl_in_reward=True, **LEARN, **{precision: True})
    assert (run.model.device.type, run.accelerator.mixed_precision) == ("cuda", precision)
    assert tiny.logged(run, "reward")[0] < 0.2 and mean(tiny.logged(run, "reward")[-10:]) > 0.8


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "parts"), [("llama", "critic"), ("t5", "head"), ("gpt2", "lora")])
@pytest.mark.parametrize("config", ["single_gpu", "deepspeed_zero2", "deepspeed_zero3", "fsdp2"])
def test_bf16_learns_and_resumes(tmp_path, config, kind, parts):
    jobs = cell_jobs(tmp_path, kind, parts, bf16=True)
    jobs["learn"] = LEARN | {"kind": kind, "bf16": True, "use_kl_loss": True, "rewards": ["cat_share"]}
    launch_then_resume(tmp_path, config, jobs, ranks=1, env=ON_GPU)
    whole, resumed, learned = (result(tmp_path, name) for name in jobs)
    assert whole["backend"] == {"single_gpu": "NO", "fsdp2": "FSDP"}.get(config, "DEEPSPEED")
    assert whole["weights"]["critic.head.weight"].is_cuda and whole["weights"]["critic.head.weight"].any()
    assert logged(whole, "kl")[0] == pytest.approx(0, abs=1e-3)
    torch.testing.assert_close(resumed["weights"], whole["weights"], atol=1e-4, rtol=0)
    assert mean(logged(learned, "reward")[-10:]) > 0.8
