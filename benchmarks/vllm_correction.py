"""The weights that each correction for vLLM would give SmolLM2's completions in bf16, before any update.

PYTHONPATH=. python benchmarks/vllm_correction.py

Both sides hold the same weights, so every weight should be 1. It needs vLLM.
"""

import tempfile
from typing import Any

import torch

from tests.real_vllm import quick_engine
from trl_ext import PPOConfig, PPOTrainer
from trl_ext.generation.collector import Stream
from trl_ext.models.scoring import score

MODEL, LENGTHS, CAP = "HuggingFaceTB/SmolLM2-135M-Instruct", (48, 128, 256), 3.0
TOPICS = ("a river", "an old mill", "a long winter", "a lost letter", "a robot", "two cities", "a storm", "a king")


def describe(weights: torch.Tensor) -> str:
    """The effective share is what the rows or tokens are worth, against equal weights."""
    share = weights.mean() ** 2 / (weights**2).mean()
    return (
        f"{weights.min():.2f} to {weights.max():.2f}, {(weights == 0).float().mean():.0%} zero, effective {share:.0%}"
    )


if __name__ == "__main__":
    longest, rows = max(LENGTHS), [{"prompt": f"Here is a story about {topic}.\n"} for topic in TOPICS * 2]
    limits: dict[str, Any] = {"max_completion_length": longest, "generation_kwargs": {"min_new_tokens": longest}}
    limits |= {"max_prompt_length": 16, "per_device_train_batch_size": len(rows)}
    args = PPOConfig(tempfile.mkdtemp(), use_vllm=True, bf16=True, report_to="none", **limits)
    with quick_engine():
        trainer = PPOTrainer(MODEL, args=args)
        rollout = trainer._single.collect(rows, args.sampling, Stream(0, range(len(rows)), range(len(rows))))
    gaps, sampler_logps = [], rollout.samples.sampler_logps
    assert sampler_logps is not None
    for episode, sampled in zip(rollout.episodes, sampler_logps, strict=True):
        ids = {"prompt": episode.prompt_ids, "completion": episode.completion_ids}
        batch = {f"{name}_ids": torch.tensor([each], device=args.device) for name, each in ids.items()}
        batch |= {f"{name}_mask": torch.ones_like(batch[f"{name}_ids"]) for name in ids}
        with torch.no_grad(), trainer.accelerator.autocast():
            gaps.append(score(trainer.model, trainer.model, batch, 1.0).logps[0].cpu() - sampled)
    for length in LENGTHS:
        by_token = torch.stack(gaps)[:, :length]
        for level, ratios in (("sequence", by_token.sum(1).exp()), ("token", by_token.exp())):
            print(f"{length} tokens, {level}_mask: {describe(ratios * (ratios <= CAP))}")
            print(f"{length} tokens, {level}_truncate: {describe(ratios.clamp(max=CAP))}")
