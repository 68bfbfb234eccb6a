"""Runs the jobs in a JSON file one after another, since starting ranks takes longer than training a tiny model."""

import json
import math
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from accelerate import DeepSpeedPlugin, DistributedType, PartialState
from accelerate.state import AcceleratorState
from transformers import training_args

from tests import tiny
from trl_ext.callbacks import LearnCallback
from trl_ext.errors import UsageError
from trl_ext.evaluation import Examiner
from trl_ext.models import head
from trl_ext.models.weights import read_weight
from trl_ext.ppo import Step
from trl_ext.rewards import RemoteJudgeInstructor, RougeInstructor

cat_share = tiny.cat_share
PROMPTS_SEEN = []
RANK = int(os.environ.get("RANK", 0))


class ReportRank(LearnCallback):
    def on_learn_on_batch(self, args, state, control, *, model, batch, result, **kwargs):
        result["one_or_three"] = 1 + 2 * RANK
        if RANK == 1:
            result["second_rank_alone"] = 7


def unscored_on_the_second_rank(completions, **_):
    return [None] * len(completions) if RANK else [float(row) for row in range(len(completions))]


def raises_on_the_second_rank(completions, **_):
    return [1 / (1 - RANK)] * len(completions)


def signals_the_second_rank(completions, trainer_state, **_):
    if RANK == 1 and trainer_state.global_step == 1:
        signal.raise_signal(signal.SIGTERM)
    return [0.0] * len(completions)


class OneOrThreeTurns:
    def reset(self, seed, **row):
        self.left = 1 + 2 * RANK

    def step(self, text):
        self.left -= 1
        return Step("a b", len(text) / 10, done=not self.left)


def allow_fsdp_on_cpus():
    """accelerate offers FSDP on accelerators alone. PyTorch's FSDP2 itself runs on CPUs over gloo."""
    create_state = AcceleratorState.__init__

    def create_fsdp_state(self, *args, fsdp_plugin=None, **kwargs):
        create_state(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            if self.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(self.mixed_precision)
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    AcceleratorState.__init__ = create_fsdp_state


def leave_collectives_to_gloo():
    """Or DeepSpeed first compiles its shared-memory kernels, which takes minutes."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def shard_tiny_weights_too():
    """By default ZeRO-3 keeps small weights whole, and those that it will soon use again."""
    set_up = DeepSpeedPlugin.__post_init__

    def set_up_to_shard(self):
        set_up(self)
        limits = ("param_persistence_threshold", "max_reuse_distance")
        self.deepspeed_config["zero_optimization"] |= {f"stage3_{name}": 0 for name in limits}

    DeepSpeedPlugin.__post_init__ = set_up_to_shard


class PoisonOnTheSecondRank(LearnCallback):
    """The loss stays finite, and the gradient of step 2 does not."""

    def on_learn_on_batch(self, args, state, control, *, model, batch, result, **kwargs):
        self.weights = {key: read_weight(value) for key, value in model.named_parameters()}
        if args.world_size - 1 == RANK and state.global_step == 1:
            model.critic.register_full_backward_pre_hook(lambda _, gradients: (gradients[0] * math.inf,))


def diverge(name, kind, folder, for_deepspeed=None, **options):
    poison = PoisonOnTheSecondRank()
    trainer = tiny.trainer(folder / name, str(folder / kind), callbacks=[poison], save_strategy="steps", **options)
    if for_deepspeed:
        trainer.accelerator.state.deepspeed_plugin.deepspeed_config.update(for_deepspeed)
    with pytest.raises(FloatingPointError, match="gradient of step 2 is not finite"):
        trainer.train()
    after = {key: read_weight(value) for key, value in trainer.model.named_parameters()}
    torch.save({"changed": sorted(tiny.changed(poison.weights, after))}, folder / f"{name}.{RANK}.pt")


def kept_share(prompts, completion_ids, **_):
    PROMPTS_SEEN.append(prompts)
    return [sum(row) % 7 / 7 for row in completion_ids]


def step_through(trainer, reward, rollouts):
    """On the prompts of another job. Before each step, the second rank alone passes a bad reward."""
    for prompts in rollouts:
        completions = trainer.generate(prompts)
        with pytest.raises(UsageError, match=r"rewards\[0\] is nan"):
            trainer.step(prompts, completions, [math.nan if RANK else 0.0] * len(prompts))
        trainer.step(prompts, completions, reward(prompts, [each.ids for each in completions]))


def count_gathers(trainer):
    """FSDP's gathers of a block, in each rollout's sampling."""
    counts, collect = [], trainer._collector.collect

    def counted(*args, **kwargs):
        with torch.profiler.profile() as profile:
            rollout = collect(*args, **kwargs)
        counts.append(sum("all_gather_copy_out (model.layers.0)" in event.name for event in profile.events()))
        return rollout

    if trainer.args.run_name == "counts gathers":
        trainer._collector.collect = counted
    return counts


def run(name, kind, folder, lora=False, rewards=None, uneven=False, episodes=False, own_loop=False, **options):
    given = {"eval_dataset": tiny.prompts(5)} | ({"peft_config": tiny.lora(kind)} if lora else {})
    given |= {"examiner": Examiner("summary")} if options.get("sft_coef") else {}
    given |= {"environment_factory": OneOrThreeTurns} if episodes else {}
    functions = [globals().get(each, each) for each in rewards] if rewards else [tiny.cat_share, RougeInstructor()]
    if judges := options.pop("judges", None):  # a server for each rank
        functions.append(RemoteJudgeInstructor("grader", "Cats.", base_url=judges[RANK], max_unreadable=0))
    if uneven:  # the first rank stops after one token, and the second writes twenty, which are several chunks
        words = range(len(tiny.WORDS))
        limits = {"min_new_tokens": 20} if RANK else {"suppress_tokens": [word for word in words if word != tiny.EOS]}
        options |= {"max_completion_length": 20, "generation_kwargs": limits, "eval_generation_kwargs": limits}
    options = {"keep_model": "last"} | options
    trainer = tiny.trainer(folder / name, str(folder / kind), functions, None, [ReportRank()], given, **options)
    loaded_as, gathers = trainer.model.dtype, count_gathers(trainer)
    if own_loop:
        step_through(trainer, functions[0], json.loads((folder / f"{own_loop}.prompts.{RANK}.json").read_text()))
    else:
        PROMPTS_SEEN.clear()
        trainer.train()
        rollouts = PROMPTS_SEEN[1:-1]  # between the first and the last evaluation
        (folder / f"{name}.prompts.{RANK}.json").write_text(json.dumps(rollouts))
    metrics = trainer.evaluate()
    trainer.save_model()
    result = {
        "weights": {key: read_weight(value) for key, value in trainer.model.named_parameters()},
        "loaded_as": str(loaded_as),
        "gathers": gathers,
        "batches": trainer.batches,
        "logs": trainer.state.log_history,
        "evaluation": metrics,
        "world_size": trainer.accelerator.num_processes,
        "held": sum(weight.numel() for weight in trainer.model.parameters()),
        "backend": trainer.accelerator.distributed_type.value,
    }
    torch.save(result, folder / f"{name}.{RANK}.pt")


if __name__ == "__main__":
    if not torch.cuda.is_available():
        allow_fsdp_on_cpus()
        training_args.is_torch_bf16_gpu_available = lambda: True  # DeepSpeed itself runs bf16 on CPUs
        if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
            leave_collectives_to_gloo()
    shard_tiny_weights_too()
    head._LEAST_TOKENS = 32
    path = Path(sys.argv[1])
    for job_name, job in json.loads(path.read_text()).items():
        print("job:", job_name, flush=True)
        (diverge if job_name.startswith("diverge") else run)(job_name, folder=path.parent, **job)
