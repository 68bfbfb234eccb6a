"""One job of benchmarks/gpu.py. After its imports it reads from its input the time at which to end, and starts."""

import argparse
import json
import time
import zlib
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import work
from datasets import Dataset
from gpu_checks import check_shortcuts, now, time_attention
from pace import peak_memory
from shapes import MODELS, Lengths, model_config, number_tokenizer, random_model, random_prompts
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from trl_ext import PPOConfig, PPOTrainer
from trl_ext.models.fast.shortcuts import switched_off

STAGES = ("sampling", "scoring", "update", "optimizer")


def write(path: Path, result: dict[str, Any]) -> None:
    """Whole or not at all, since the job may be killed."""
    path.with_suffix(".draft").write_text(json.dumps(result))
    path.with_suffix(".draft").replace(path)


class Stopwatch(TrainerCallback):
    """Tells the stages apart by what both trainers show: the policy's passes, the reward and the callbacks.

    It waits for the device only where the stage changes.
    """

    def __init__(self, result: Path, deadline: float) -> None:
        self._path, self._deadline = result, deadline
        self._stage, self._since = "sampling", 0.0
        self._seconds: dict[str, float] = dict.fromkeys(STAGES, 0.0)
        self._work: dict[str, int] = {}
        self._rounds: list[dict[str, Any]] = []

    def _enter(self, stage: str) -> None:
        if stage != self._stage:
            reached = now()
            self._seconds[self._stage] += reached - self._since
            self._stage, self._since = stage, reached

    def on_forward(self, model: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if torch.is_grad_enabled():
            self._enter("update")
        elif not kwargs.get("use_cache"):
            self._enter("scoring")

    def reward(self, prompts: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        """It costs next to nothing, so the loop itself is timed."""
        self._enter("scoring")
        self._work = {"prompts": zlib.crc32("\n".join(prompts).encode()), "tokens": sum(map(len, completion_ids))}
        return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._since = now()

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._enter("optimizer")

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        if state.global_step % work.STEPS:
            self._enter("update")
            return
        self._enter("sampling")
        self._rounds.append({"seconds": sum(self._seconds.values()), "stages": self._seconds, "work": self._work})
        self._seconds = dict.fromkeys(STAGES, 0.0)
        warm_up, *timed = self._rounds
        totals = sum((Counter(each["stages"]) for each in timed), Counter[str]())
        result = {"warm_up_seconds": warm_up["seconds"], "rounds": timed, "peak_gib": peak_memory() / 2**30}
        result["shares"] = {stage: totals[stage] / totals.total() for stage in totals}
        result["shortcuts_off"] = sorted(each.name for each in switched_off(model))
        write(self._path, result | {"pad_to_multiple_of": args.pad_to_multiple_of})  # TRL chooses it by the card
        if timed and time.time() + timed[-1]["seconds"] > self._deadline:
            control.should_training_stop = True
        self._since = now()


def train(given: argparse.Namespace, config: Any, lengths: Lengths, deadline: float) -> None:
    folder = str(given.result.parent / "run")
    options = work.grpo_options(argparse.Namespace(job="grpo", output_dir=folder, seed=0, bf16=True))
    options |= {
        **{"max_completion_length": lengths.completion, "generation_kwargs": {"min_new_tokens": lengths.completion}},
        **{"max_steps": (1 + given.rounds) * work.STEPS, "model_init_kwargs": None, "activation_checkpointing": True},
    }
    # An encoder-decoder has no peer, and runs PPO with a value head and a reference.
    own: dict[str, Any] = {"use_kl_in_reward": True}
    if not config.is_encoder_decoder:
        own, options["num_generations"] = {"adv_estimator": "grpo"}, work.GROUP
    prompts = random_prompts((1 + given.rounds) * work.ROLLOUT, lengths.prompt, config.vocab_size)
    is_peer, stopwatch = given.job == "peer", Stopwatch(given.result, deadline)
    args = GRPOConfig(**options) if is_peer else PPOConfig(**options | own, max_prompt_length=lengths.prompt)
    args.is_resolved = True  # the peer's plain defaults, for the same work
    trainer = (GRPOTrainer if is_peer else PPOTrainer)(
        random_model(config, work.DEVICE),
        stopwatch.reward,
        args,
        train_dataset=Dataset.from_dict({"prompt": [" ".join(map(str, ids)) for ids in prompts]}),
        processing_class=number_tokenizer(config.vocab_size),
        callbacks=[stopwatch],
    )
    trainer.model.register_forward_pre_hook(stopwatch.on_forward, with_kwargs=True)
    trainer.train()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("job", choices=("ours", "ours_without_cudnn", "peer", "check", "attention"))
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("prompts")
    parser.add_argument("result", type=Path)
    parser.add_argument("--rounds", type=int, required=True)
    parser.add_argument("--small", action="store_true")
    given = parser.parse_args()
    config, lengths = model_config(given.model, given.small), Lengths.of(given.prompts, given.small)
    deadline = float(input())
    if given.job == "check":
        write(given.result, check_shortcuts(random_model(config, work.DEVICE), lengths))
    elif given.job == "attention":
        write(given.result, time_attention(config, Lengths.of("long", given.small)))
    else:
        if given.job == "ours_without_cudnn":
            torch.backends.cuda.enable_cudnn_sdp(False)
        train(given, config, lengths, deadline)


if __name__ == "__main__":
    main()
