"""Metrics with jackknife pseudo-values, from which paired intervals follow without resampling.

A row's pseudo-value is n·(metric) − (n − 1)·(metric without that row). For a mean it is the row's own score, so one
t-interval serves means and corpus metrics alike.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import regex
from sacrebleu.metrics.bleu import BLEU

from trl_ext.data.files import are_same_rows
from trl_ext.evaluation.intervals import Interval, grouped_mean
from trl_ext.rewards.sentences import split_words

_HAN_OR_KANA = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]")


@dataclass(frozen=True)
class Measurement:
    value: float | None
    """None if the metric applied to no row."""
    pseudo_values: list[float | None]


def mean_of(scores: Sequence[float | None]) -> Measurement:
    given = [score for score in scores if score is not None]
    return Measurement(math.fsum(given) / len(given) if given else None, list(scores))


def pass_at(scores: Sequence[float], k: int) -> float:
    """The mean, over all ways to draw k of the samples, of their best score. For scores of 0 and 1 that is the unbiased
    pass@k of Chen et al. (2021)."""
    ways = math.comb(len(scores), k)
    return math.fsum(score * (math.comb(below, k - 1) / ways) for below, score in enumerate(sorted(scores)))


def pass_at_names(rewards: Sequence[str], samples: int) -> dict[str, tuple[str, int]]:
    """Each metric's reward and k, which is a power of two or all of the samples."""
    ks = sorted({samples, *(2**power for power in range(samples.bit_length()))}) if samples > 1 else []
    return {f"{name}/pass@{k}".removeprefix("reward/"): (name, k) for name in rewards for k in ks}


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


@dataclass(frozen=True)
class Examination:
    """The measurements of one model on one data set."""

    step: int
    data: str | None
    """A fingerprint of the rows; only examinations of the same ones can be paired."""
    measurements: dict[str, Measurement]
    documents: Sequence[int] = ()
    """The number of each row's document. If empty, every row has its own."""
    records: Sequence[dict[str, Any]] = ()
    """Each row's output and scores."""

    @classmethod
    def of_metrics(cls, step: int, metrics: Mapping[str, float]) -> Self:
        """For a task that brings its own intervals."""
        return cls(step, None, {name: Measurement(value, []) for name, value in metrics.items()})

    @classmethod
    def of_samples(cls, samples: Sequence[Self], rewards: Sequence[str]) -> Self:
        """The mean of several examinations of the same rows, and each reward's pass@k. A row stays one observation."""

        def by_row(name: str) -> Iterator[tuple[Any, ...]]:
            return zip(
                *(each.measurements[name].pseudo_values for each in samples if name in each.measurements), strict=True
            )

        measured = {}
        for name in dict.fromkeys(name for each in samples for name in each.measurements):
            value = mean_of([each.metrics.get(name) for each in samples]).value
            measured[name] = Measurement(value, [mean_of(row).value for row in by_row(name)])
        for name, (reward, k) in pass_at_names(rewards, len(samples)).items():
            measured[name] = mean_of([None if None in row else pass_at(row, k) for row in by_row(reward)])
        return cls(samples[0].step, samples[0].data, measured)

    @property
    def metrics(self) -> dict[str, float]:
        """Each pass@k comes with the ends of its 95% interval, and so does the mean reward beside it."""
        metrics, has_samples = {}, "pass@1" in self.measurements
        for name, each in self.measurements.items():
            if each.value is not None:
                metrics[name] = each.value
            if has_samples and (name == "reward" or name.startswith("pass@")):
                values = np.array(each.pseudo_values, dtype=float)
                ends = grouped_mean(values, np.array(self.documents or range(len(values)), dtype=int)).named(name)
                metrics |= {key: end for key, end in ends.items() if key != name and not math.isnan(end)}
        return metrics

    def can_pair(self, other: "Examination") -> bool:
        return bool(self.measurements) and are_same_rows(self.data, other.data)

    def paired_with(self, other: "Examination", name: str) -> tuple[float, float]:
        """The metric here and there, on the rows that have a score in both."""
        pairs = self._pairs(other, name)
        scored = pairs[:, ~np.isnan(pairs).any(0)]
        if scored.shape == pairs.shape:
            return self.metrics.get(name, math.nan), other.metrics.get(name, math.nan)
        return tuple(scored.mean(1).tolist()) if scored.size else (math.nan, math.nan)

    def gain_over(self, before: "Examination", name: str, tries: int = 1) -> Interval:
        """The gain and its interval come from the same rows, and those of one document count as one."""
        (old, new), (then, now) = before._pairs(self, name), before.paired_with(self, name)
        spread = grouped_mean(new - old, np.array(self.documents or range(len(new)), dtype=int), tries)
        gain, margin = now - then, spread.high - spread.mean
        return Interval(gain, gain - margin, gain + margin, spread.effective_rows)

    def _pairs(self, other: "Examination", name: str) -> np.ndarray:
        return np.array([each.measurements[name].pseudo_values for each in (self, other)], dtype=float)

    def to_dict(self) -> dict[str, Any]:
        measurements = {name: asdict(each) for name, each in self.measurements.items()}
        return {"step": self.step, "data": self.data, "measurements": measurements}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        measurements = {name: Measurement(**each) for name, each in stored["measurements"].items()}
        return cls(stored["step"], stored["data"], measurements)
