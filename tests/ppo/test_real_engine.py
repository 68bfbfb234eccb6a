"""Tiny models learn through whichever vLLM is installed. `make test-vllm` runs this."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
import transformers

from tests import processes, real_vllm, tiny

pytestmark = [pytest.mark.matrix, pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed.")]

ENVIRONMENT = os.environ | real_vllm.ENVIRONMENT | {"PYTHONPATH": str(processes.ROOT)}
OPTIONS = {"use_vllm": True, "max_steps": 12, "per_device_train_batch_size": 16, "adv_estimator": "grpo"}
OPTIONS |= {"learning_rate": 0.03, "lr_scheduler_type": "constant"}


@pytest.fixture
def model(tmp_path):
    """With heads as wide as vLLM's kernels take, and an output head large enough for an adapter to steer."""
    torch.manual_seed(0)
    config = tiny.config("llama", head_dim=64, initializer_range=0.2)
    return tiny.saved(tmp_path / "model", transformers.LlamaForCausalLM(config))


def assert_learned_through_the_engine(logs):
    """An engine with stale weights would neither earn more nor agree with the policy."""
    rewards = [each["reward"] for each in logs if "reward" in each]
    gaps = [each[name] for each in logs if (name := "sampling/sampling_logp_difference/mean") in each]
    assert len(gaps) == 12 and max(gaps) < 0.05, gaps
    assert rewards[-1] > rewards[0] + 0.3, rewards


def test_a_recipe_learns_through_a_colocated_engine_and_ends_quietly(tmp_path, model):
    tiny.prompts(40).to_json(tmp_path / "rows.jsonl")
    options = OPTIONS | {"model_name_or_path": model, "train_file": tmp_path / "rows.jsonl", "report_to": "none"}
    options |= {"reward_funcs": "tests.tiny.cat_share", "max_completion_length": 4}
    options |= {"steps_per_generation": 1, "logging_steps": 1, "bf16": False, "output_dir": tmp_path / "run"}
    flags = [f"--{name}={value}" for name, value in options.items()]
    command = [sys.executable, "-m", "tests.real_vllm", processes.ROOT / "recipes" / "rlhf_ppo.py", *flags]
    result = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr[-5000:]
    state = json.loads((tmp_path / "run" / "checkpoint-12" / "trainer_state.json").read_text())
    assert_learned_through_the_engine(state["log_history"])


def test_an_adapter_learns_through_a_server(tmp_path, model):
    """Whole weights would travel by NCCL, which needs two GPUs."""
    port = processes.free_port()
    flags = f"--host 127.0.0.1 --port {port} --enforce-eager --max-model-len 64 --logprobs-mode processed_logprobs"
    flags += " --enable-lora --max-loras 2 --gpu-memory-utilization 0.2 --dtype bfloat16"
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", model, *flags.split()]
    permits = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_SERVER_DEV_MODE": "1", "VLLM_HOST_IP": "127.0.0.1"}
    adapter = tiny.lora("llama", lora_alpha=32)
    adapter.target_modules |= {"o_proj", "up_proj", "down_proj"}
    with subprocess.Popen(command, env=ENVIRONMENT | permits) as server:
        try:
            at = {"vllm_mode": "server", "vllm_server_base_url": f"http://127.0.0.1:{port}", "vllm_server_timeout": 150}
            run = tiny.trained(tmp_path / "run", model, given={"peft_config": adapter}, **OPTIONS | at)
        finally:
            server.terminate()
    assert_learned_through_the_engine(run.state.log_history)
