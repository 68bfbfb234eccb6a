"""Metrics with jackknife pseudo-values, from which paired intervals follow without resampling.

A row's pseudo-value is n·(metric) − (n − 1)·(metric without that row). For a mean it is the row's own score, so one
t-interval serves means and corpus metrics alike.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import regex
from sacrebleu.metrics.bleu import BLEU
from scipy.special import stdtrit

from trl_ext.rewards.sentences import split_words

_CONFIDENCE = 0.95
_HAN_OR_KANA = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]")


@dataclass(frozen=True)
class Measurement:
    value: float | None
    """None if the metric applied to no row."""
    pseudo_values: list[float | None]


def mean_of(scores: Sequence[float | None]) -> Measurement:
    given = [score for score in scores if score is not None]
    return Measurement(math.fsum(given) / len(given) if given else None, list(scores))


def _jackknife(value: float, without_each: Sequence[float]) -> Measurement:
    count = len(without_each)
    return Measurement(value, [count * value - (count - 1) * other for other in without_each])


def distinct_ngrams(texts: Sequence[str], n: int) -> Measurement:
    """Distinct word n-grams over all n-grams, across the texts."""
    rows = [Counter(zip(*(words[i:] for i in range(n)), strict=False)) for words in map(split_words, texts)]
    rows_with = Counter(ngram for row in rows for ngram in row)
    total = sum(row.total() for row in rows)
    without_each = [
        (len(rows_with) - sum(rows_with[ngram] == 1 for ngram in row)) / max(total - row.total(), 1) for row in rows
    ]
    return _jackknife(len(rows_with) / max(total, 1), without_each)


def corpus_bleu(texts: Sequence[str], references: Sequence[Sequence[str]]) -> Measurement:
    """sacreBLEU from 0 to 1. Rows without a reference are left out."""
    by_character = any(_HAN_OR_KANA.search(each) for row in references for each in row)
    bleu = BLEU(tokenize="zh" if by_character else "13a", effective_order=True)
    counts = np.zeros((len(texts), 10), dtype=np.int64)
    for index, (text, row) in enumerate(zip(texts, references, strict=True)):
        if row:
            score = bleu.sentence_score(text, row)
            counts[index] = [*score.counts, *score.totals, score.sys_len, score.ref_len]

    def from_counts(row: Any) -> float:
        *ngrams, length, reference_length = row.tolist()
        return BLEU.compute_bleu(ngrams[:4], ngrams[4:], length, reference_length, smooth_method="exp").score / 100

    total = counts.sum(0)
    return _jackknife(from_counts(total), [from_counts(total - row) for row in counts])


def paired_gain(before: Measurement, after: Measurement) -> dict[str, float | None]:
    """The gain on the same rows, with the ends of its 95% interval."""
    if before.value is None or after.value is None:
        return {"gain": None, "low": None, "high": None}
    gain = after.value - before.value
    pairs = zip(before.pseudo_values, after.pseudo_values, strict=True)
    differences = [new - old for old, new in pairs if old is not None and new is not None]
    if len(differences) < 2:
        return {"gain": gain, "low": None, "high": None}
    error = np.std(differences, ddof=1) / math.sqrt(len(differences))
    margin = float(stdtrit(len(differences) - 1, (1 + _CONFIDENCE) / 2) * error)
    return {"gain": gain, "low": gain - margin, "high": gain + margin}


@dataclass(frozen=True)
class Examination:
    """The measurements of one model on one data set."""

    step: int
    data: str | None
    """A fingerprint of the rows; only examinations of the same ones can be paired."""
    measurements: dict[str, Measurement]

    @property
    def metrics(self) -> dict[str, float]:
        return {name: each.value for name, each in self.measurements.items() if each.value is not None}

    def gains_since(self, before: "Examination") -> dict[str, dict[str, float | None]]:
        """Each metric's gain with its paired interval."""
        return {
            name: paired_gain(before.measurements[name], after)
            for name, after in self.measurements.items()
            if name in before.measurements
        }

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        return cls(
            stored["step"], stored["data"], {name: Measurement(**each) for name, each in stored["measurements"].items()}
        )
