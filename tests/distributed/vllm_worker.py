"""Two uneven ranks, over the stand-in for vLLM. Each job checks itself."""

import os
import sys
from pathlib import Path

import numpy as np
import torch
from accelerate.utils import gather_object

from tests import tiny, vllm_stand_in
from tests.distributed import worker
from tests.vllm_stand_in import engine_of, largest_gap
from trl_ext import PPOTrainer
from trl_ext.ppo import Step

RANK, ROUNDING = worker.RANK, 1e-4
MODES = {
    "sleeping": {"vllm_enable_sleep_mode": True},
    "server": {"vllm_mode": "server"},
    "one engine": {"vllm_tensor_parallel_size": 2},
}


class Uneven:
    """The first rank's episodes have one turn, and the second's up to three."""

    def reset(self, seed, **row):
        self.left = 1 + RANK * (seed % 3)

    def step(self, text):
        self.left -= 1
        np.random.rand(1 + RANK)  # which the ranks of one engine must not feel
        return Step("a b", len(text) / 10, done=not self.left)


def episodes(folder, lora=False, **options):
    """An evaluation comes before each rollout, and leaves FSDP's outermost weights whole."""
    given = {"environment_factory": Uneven, "eval_dataset": tiny.prompts(2)}
    given |= {"peft_config": tiny.lora("llama")} if lora else {}
    options |= {"eval_strategy": "steps", "eval_steps": 1, "use_vllm": True, "overwrite_output_dir": True}
    run = tiny.trained(folder / "run", str(folder / "llama"), None, given=given, **options)
    assert largest_gap(run.batches) < ROUNDING
    return run


def groups_that_span_ranks(folder, **options):
    options |= {"use_vllm": True, "overwrite_output_dir": True, "per_device_train_batch_size": 3, "num_generations": 2}
    run = tiny.trained(folder / "run", str(folder / "llama"), worker.kept_share, **options)
    assert largest_gap(run.batches) < ROUNDING


def own_loop(folder, **options):
    recorder = tiny.Recorder()
    args = tiny.arguments(folder / "run", use_vllm=True, overwrite_output_dir=True, **options)
    run, prompts = PPOTrainer(str(folder / "llama"), args=args, callbacks=[recorder]), ["a", "b c"[: 1 + 2 * RANK]] * 4
    for _ in range(2):
        assert len(run.generate(prompts[: 1 + RANK])) == 1 + RANK
        run.step(prompts, run.generate(prompts), list(range(8)))
    run.finish()
    assert largest_gap(recorder.batches) < ROUNDING


if __name__ == "__main__":
    if not torch.cuda.is_available():
        worker.allow_fsdp_on_cpus()
        if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
            worker.leave_collectives_to_gloo()
    worker.shard_tiny_weights_too()
    where = Path(sys.argv[1])
    with vllm_stand_in.installed():
        for name, mode in MODES.items():
            print("mode:", name, flush=True)
            trained = episodes(where, **mode)
            if name == "one engine":
                first, second = gather_object([engine_of(trained).written])
                assert first == second
            groups_that_span_ranks(where, **mode)
            own_loop(where, **mode)
        episodes(where, lora=True, use_kl_loss=True, **MODES["server"])
    print("all held on rank", RANK, flush=True)
