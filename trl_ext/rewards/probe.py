"""Scoring degenerate texts beside the reference, to find what a reward would teach before training teaches it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase, TrainerState

from trl_ext.data.prompts import prompt_text
from trl_ext.generation.rollout import RewardInputs
from trl_ext.rewards.combined import RewardSet
from trl_ext.rewards.sentences import split_sentences

REFERENCE, MODEL = "reference", "model's output"
TOTAL = "weighted total"
_REPEATS = 5
_COPIED_SENTENCES = 3
_LESSONS = {
    "empty": "say nothing",
    "repeated sentence": "repeat itself",
    "document's start": "copy its input",
    "another row's summary": "ignore its input",
}


@dataclass(frozen=True)
class Probe:
    scores: dict[str, dict[str, float | None]]
    """For each reward, its mean score of each kind of text; None where it applied to no row."""

    @property
    def warnings(self) -> list[str]:
        found = []
        for reward, scores in self.scores.items():
            standard = REFERENCE if REFERENCE in scores else MODEL
            if (bar := scores[standard]) is None:
                found.append(f"{reward} returned None for every {standard}, so it would teach nothing.")
                continue
            found += [
                f'{reward} gives "{kind}" {score:.4g}, and the {standard} only {bar:.4g}. '
                f"Training on it alone may teach the model to {lesson}."
                for kind, lesson in _LESSONS.items()
                if (score := scores.get(kind)) is not None and score >= bar
            ]
        return found


def probe_texts(documents: list[str], references: list[str] | None, outputs: list[str]) -> dict[str, list[str]]:
    """Each kind of text, for each row. Without references, the model's outputs stand in as the good texts."""
    good = references or outputs
    texts = {kind: each for kind, each in ((REFERENCE, references), (MODEL, outputs)) if each}
    texts["empty"] = [""] * len(good)
    texts["repeated sentence"] = [" ".join([_first_sentence(text)] * _REPEATS).strip() for text in good]
    texts["document's start"] = ["".join(split_sentences(text)[:_COPIED_SENTENCES]).strip() for text in documents]
    if len(set(good)) > 1:
        texts["another row's summary"] = [
            next(other for other in good[row:] + good[:row] if other != own) for row, own in enumerate(good)
        ]
    return texts


def probe_rewards(
    rewards: RewardSet,
    rows: Sequence[dict[str, Any]],
    references: list[str] | None,
    outputs: list[str],
    tokenizer: PreTrainedTokenizerBase,
) -> Probe:
    names = rewards.names + ([TOTAL] if len(rewards.names) > 1 else [])
    scores: dict[str, dict[str, float | None]] = {name: {} for name in names}
    for kind, texts in probe_texts([prompt_text(row["prompt"]) for row in rows], references, outputs).items():
        ids = [[*each, tokenizer.eos_token_id] for each in tokenizer(texts, add_special_tokens=False)["input_ids"]]
        gradebook = rewards.grade(RewardInputs.of(rows, texts, texts, completion_ids=ids, trainer_state=TrainerState()))
        means = torch.cat([gradebook.per_function(), gradebook.totals()[:, None]], dim=1).nanmean(0)
        for name, mean in zip(names, means, strict=False):
            scores[name][kind] = None if mean.isnan() else mean.item()
    return Probe(scores)


def _first_sentence(text: str) -> str:
    """With a full stop, so that its copies are sentences and not one long one."""
    sentence = "".join(split_sentences(text)[:1]).strip()
    return f"{sentence}." if sentence[-1:].isalnum() else sentence
