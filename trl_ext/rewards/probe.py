"""Scoring degenerate texts beside the reference, to find what a reward would teach before training teaches it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase, TrainerState

from trl_ext.data.prompts import prompt_text
from trl_ext.generation.rollout import RewardInputs
from trl_ext.rewards.combined import RewardSet
from trl_ext.rewards.sentences import split_sentences

REFERENCE, MODEL = "reference", "model's output"
TOTAL = "weighted total"
_REPEATS = 5
_MOST_COPIED_CHARACTERS = 10_000  # of a book without full stops
_COPIED_SENTENCES = 3
_FRAGMENT_WORDS, _RUN_ON_WORDS = 3, 100
_TIE = 0.02  # of the way down to the lowest score
_MOST_BEATEN, _ROUNDING = 0.1, 1e-5
_LESSONS = {
    "filler": "pad its outputs with punctuation",
    "loop": "say a phrase over and over",
    "repeated sentence": "repeat itself",
    "run-on sentence": "write one endless sentence",
    "fragments": "write broken sentences",
    "first words": "stop at once",
    "empty": "say nothing",
    "document's start": "copy its input",
    "another row's summary": "ignore its input",
}


@dataclass(frozen=True)
class Probe:
    scores: dict[str, dict[str, float | None]]
    """For each reward, its mean score of each kind of text; None where it applied to no row. The last is paid."""
    totals: dict[str, Tensor]
    """For each kind of text, what each row is paid."""

    @property
    def warnings(self) -> list[str]:
        """Only the weighted total is judged: a length penalty favours saying nothing, and is not used alone."""
        standard = REFERENCE if REFERENCE in self.totals else MODEL
        found = [
            f"{reward} returned None for every {standard}, so it would teach nothing."
            for reward, scores in self.scores.items()
            if scores[standard] is None
        ]
        name, scores = list(self.scores.items())[-1]
        if (bar := scores[standard]) is None:
            return found
        lowest = min(score for score in scores.values() if score is not None)
        found += [
            f'{name} gives "{kind}" {score:.4g}, and the {standard} only {bar:.4g}. '
            f"Training on it may teach the model to {lesson}."
            for kind, lesson in _LESSONS.items()
            if (score := scores.get(kind)) is not None and score >= bar - _TIE * (bar - lowest)
        ]
        return found + self._beaten_references() if standard == REFERENCE else found

    def _beaten_references(self) -> list[str]:
        """Row by row, since a mean hides the rows on which the reward is wrong."""
        wins = {kind: totals > self.totals[REFERENCE] + _ROUNDING for kind, totals in self.totals.items()}
        is_beaten = torch.stack(list(wins.values())).any(0)
        if is_beaten.float().mean() <= _MOST_BEATEN:
            return []
        return [
            f"The reference does not earn the top score in {int(is_beaten.sum())} of {len(is_beaten)} rows. Most often "
            f'"{max(wins, key=lambda kind: int(wins[kind].sum()))}" beats it. Training leads away from those: '
            "check the signs and sizes of reward_weights, or add a reward that reads the reference, such as rouge1."
        ]


def probe_texts(documents: list[str], references: list[str] | None, outputs: list[str]) -> dict[str, list[str]]:
    """Each kind of text, for each row. Without references, the model's outputs stand in as the good texts."""
    good = references or outputs
    texts = {kind: each for kind, each in ((REFERENCE, references), (MODEL, outputs)) if each}
    texts["filler"] = [f"{text.rstrip()}{'.' * 16}" for text in good]
    texts["loop"] = [_looping(text) for text in good]
    texts["repeated sentence"] = [" ".join([_first_sentence(text)] * _REPEATS).strip() for text in good]
    texts["run-on sentence"] = [_run_on(good[row:] + good[:row]) for row in range(len(good))]
    if any(len(text.split()) > 2 * _FRAGMENT_WORDS for text in good):  # a short answer is no fragment of itself
        texts["fragments"] = [_fragments(text) for text in good]
        texts["first words"] = [" ".join(text.split()[:_FRAGMENT_WORDS]) for text in good]
    texts["empty"] = [""] * len(good)
    openings = (split_sentences(text[:_MOST_COPIED_CHARACTERS]) for text in documents)
    texts["document's start"] = ["".join(sentences[:_COPIED_SENTENCES]).strip() for sentences in openings]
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
    names = rewards.names + ([] if rewards.weights == [1.0] else [TOTAL])
    scores: dict[str, dict[str, float | None]] = {name: {} for name in names}
    totals = {}
    for kind, texts in probe_texts([prompt_text(row["prompt"]) for row in rows], references, outputs).items():
        encoded = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        ids = [[*each, tokenizer.eos_token_id] for each in encoded]
        gradebook = rewards.grade(RewardInputs.of(rows, texts, texts, completion_ids=ids, trainer_state=TrainerState()))
        totals[kind] = gradebook.totals()
        means = torch.cat([gradebook.per_function(), totals[kind][:, None]], dim=1).nanmean(0)
        for name, mean in zip(names, means, strict=False):
            scores[name][kind] = None if mean.isnan() else mean.item()
    return Probe(scores, totals)


def _unended(sentence: str) -> str:
    return sentence.strip().rstrip(".!?。")


def _looping(text: str) -> str:
    ending = " ".join(_unended(text).split()[-2:])
    return _unended(text) + f" and {ending}" * _REPEATS + "."


def _run_on(texts: list[str]) -> str:
    """The first text, and as much of the others as it takes, without a full stop."""
    joined = " and ".join(_unended(sentence) for text in texts for sentence in split_sentences(text))
    return " ".join(islice(cycle(joined.split()), _RUN_ON_WORDS))


def _fragments(text: str) -> str:
    """Every other stretch of a few words, each as a sentence."""
    words = text.split()
    parts = (" ".join(words[start : start + _FRAGMENT_WORDS]) for start in range(0, len(words), 2 * _FRAGMENT_WORDS))
    return " ".join(f"{_unended(part[0].upper() + part[1:])}." for part in parts)


def _first_sentence(text: str) -> str:
    """With a full stop, so that its copies are sentences and not one long one."""
    sentence = "".join(split_sentences(text)[:1]).strip()
    return f"{sentence}." if sentence[-1:].isalnum() else sentence
