"""Leaning a completion's advantages toward the words that earned its score.

A sentence's score says little about each of its twenty words, and ROUGE knows which of them matched.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from trl_ext.functional.advantages import reward_to_go
from trl_ext.functional.masked import masked
from trl_ext.generation.episodes import Episode
from trl_ext.generation.rollout import Rollout
from trl_ext.generation.texts import sentence_end_tokens
from trl_ext.rewards.combined import RewardSet
from trl_ext.rewards.sentences import find_words

_LED_UP_TO = 0.5  # a token also answers for this share of the next one's score


def word_scores(rewards: RewardSet, rollout: Rollout, width: int) -> Tensor:
    """`(batch, width)`: on each token of a scored word, how much better it did than its completion's mean."""
    scores, inputs = torch.zeros(len(rollout.episodes), width), rollout.reward_inputs()
    tokens_by_row = list(map(_tokens_of_words, rollout.episodes))
    for reward, weight in zip(rewards.rewards, rewards.weights, strict=True):
        if hasattr(reward.function, "score_words"):
            by_row = reward.function.score_words(inputs.prompts, inputs.answers, **inputs.columns)
            for row, words, own in zip(scores, tokens_by_row, by_row, strict=True):
                scored = [pair for pair in zip(words if own else (), own, strict=True) if pair[1] is not None]
                mean = sum(score for _, score in scored) / max(len(scored), 1)
                for tokens, score in scored:
                    row[tokens] += weight * (score - mean)
    return scores


def _tokens_of_words(episode: Episode) -> Sequence[list[int]]:
    text, own = episode.answer, episode.own_positions
    if not (words := find_words(text)):
        return []
    cuts = [0, *(cut for word in words for cut in (len(text[: word.start()].rstrip()), word.end()))]
    pieces = [text[start:end] for start, end in pairwise(cuts)]  # the marks before each word, and that word
    ends = sentence_end_tokens(pieces, episode.answer_up_to, len(own))
    ends[0] = ends[0] if pieces[0] else _last_before_answer(episode)
    return [own[min(before + 1, last) : last + 1] for before, last in zip(ends[::2], ends[1::2], strict=True)]


def _last_before_answer(episode: Episode) -> int:
    """Reasoning comes first, and is no part of the first word."""
    counts = range(len(episode.own_positions))
    return bisect_left(counts, True, key=lambda count: bool(episode.answer_up_to(count + 1))) - 1


def lean_toward_words(advantages: Tensor, scores: Tensor, mask: Tensor, strength: float) -> Tensor:
    """Add the words' scores, at `strength` times the size of the advantages, whatever scale those are in."""
    local = masked(reward_to_go(scores, mask, _LED_UP_TO), mask)
    return advantages + strength * local * advantages.norm() / local.norm().clamp(min=1e-12)
