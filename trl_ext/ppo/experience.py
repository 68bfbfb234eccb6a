"""A rollout as padded tensors, which each stage adds to."""

from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad
from trl.trainer.utils import pad as stack_padded

from trl_ext.generation.rollout import Rollout
from trl_ext.ppo.config import PPOConfig
from trl_ext.rewards.combined import Gradebook

# Our names that differ in a batch, which TRL's loss and users' callbacks read.
_IN_A_BATCH = {
    "logps": "old_per_token_logps",
    "ref_logps": "ref_per_token_logps",
    "sampler_logps": "sampling_per_token_logps",
    "trained_mask": "tool_mask",
    "trained_tokens": "num_items_in_batch",
}
_FOR_CREDIT_ALONE = ("mask", "scores", "word_scores", "sentence_ends", "cut_off", "greedy_scores", "greedy_cut_off")


@dataclass(frozen=True, kw_only=True)
class ScoredRollout:
    """What advantages are computed from: `(batch, tokens)` tensors, and three `(batch, 1)` ones at the end."""

    mask: Tensor
    """The policy's own tokens, in the rows that have a reward."""
    scores: Tensor
    word_scores: Tensor | None = None
    sentence_ends: Tensor
    logps: Tensor | None = None
    ref_logps: Tensor | None = None
    values: Tensor | None = None
    cut_off: Tensor
    greedy_scores: Tensor | None = None
    greedy_cut_off: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class Experience(ScoredRollout):
    """One rank's rows. A tensor is `(batch, tokens)` over the completions, unless it says otherwise."""

    prompt_ids: Tensor
    """`(batch, prompt tokens)`, padded on the left, as is `prompt_mask`."""
    prompt_mask: Tensor
    completion_ids: Tensor
    completion_mask: Tensor
    policy_mask: Tensor | None = None
    """The policy's own tokens, where an environment wrote some too."""
    encoder_states: Tensor | None = None
    """`(batch, prompt tokens, width)`, of a frozen encoder."""
    sampling_mask: Tensor | None = None
    """`(batch, tokens, candidates)`: the ids that each token was drawn among, padded with -1."""
    sampler_logps: Tensor | None = None
    reference_ids: Tensor | None = None
    """`(batch, reference tokens)`, padded with -1."""
    token_rewards: Tensor | None = None
    advantages: Tensor | None = None
    returns: Tensor | None = None
    trained_mask: Tensor | None = None
    trained_tokens: Tensor | None = None
    """A scalar, counted over all ranks."""

    @classmethod
    def of(cls, rollout: Rollout, grades: Gradebook, args: PPOConfig, pad_id: int) -> Self:
        """Pad the episodes, and lay the rewards on their tokens."""
        episodes, sampled = rollout.episodes, rollout.samples

        def padded(rows: list[list[int]], value: int = 0, side: str = "right") -> Tensor:
            return stack_padded([torch.tensor(row) for row in rows], value, side, args.pad_to_multiple_of)

        prompts, completions = [each.prompt_ids for each in episodes], [each.completion_ids for each in episodes]
        completion_mask = padded([[1] * len(ids) for ids in completions])
        own_mask, width = padded([each.own_mask for each in episodes]), completion_mask.shape[1]
        scores, sentence_ends = grades.on_tokens(episodes, width, args.sentence_credit, args.discounts_sentences)
        tensors = {
            "prompt_ids": padded(prompts, pad_id, "left"),
            "prompt_mask": padded([[1] * len(ids) for ids in prompts], side="left"),
            "completion_ids": padded(completions, pad_id),
            "completion_mask": completion_mask,
            "mask": own_mask * ~grades.totals().isnan()[:, None],
            "scores": scores,
            "sentence_ends": sentence_ends.long(),
            "cut_off": torch.tensor([[float(each.is_cut_off)] for each in episodes]),
        }
        if rollout.has_environment or not torch.equal(own_mask, completion_mask):
            tensors["policy_mask"] = own_mask
        if sampled.encoder_states is not None and args.freeze_encoder:
            tensors["encoder_states"] = with_width(sampled.encoder_states, tensors["prompt_ids"].shape[1])
        if sampled.candidates is not None:
            tensors["sampling_mask"] = with_width(sampled.candidates, width, -1)
        if sampled.sampler_logps is not None:
            tensors["sampler_logps"] = with_width(sampled.sampler_logps, width)
        for name, per_token in sampled.scores.items():
            tensors[name] = with_width(per_token, width).masked_fill(completion_mask.to(per_token.device) == 0, 0)
        return cls(**{name: tensor.to(args.device) for name, tensor in tensors.items()})

    def as_batch(self) -> dict[str, Tensor]:
        tensors = {spec.name: getattr(self, spec.name) for spec in fields(self) if spec.name not in _FOR_CREDIT_ALONE}
        return {_IN_A_BATCH.get(name, name): tensor for name, tensor in tensors.items() if tensor is not None}


def with_width(tensor: Tensor, width: int, value: int = 0) -> Tensor:
    """Cut or padded on the right of its second dimension."""
    return pad(tensor, (0, 0) * (tensor.ndim - 2) + (0, width - tensor.shape[1]), value=value)
