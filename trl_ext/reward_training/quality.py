"""How well scores agree with labels, beside what length, position or chance would get."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray

from trl_ext.data.documents import documents_of, numbered
from trl_ext.evaluation.intervals import Interval, tail
from trl_ext.evaluation.report import Report, Table
from trl_ext.evaluation.verdict import Verdict, judge
from trl_ext.reward_training.labels import holds_documents, holds_pairs, sentences_with_documents
from trl_ext.rewards.sentences import split_words

Floats = NDArray[np.float64]

_RESAMPLES = 1000
_FEWEST_PROMPTS = 5  # resampling fewer gives an interval that is far too narrow
_CALIBRATION_BINS = 10
_OVERLAP = "word overlap"
_FOR_NO_LEAD = "Label more rows, or try another model, before you train a policy on it."


@dataclass(frozen=True)
class Cases:
    """Pairs or steps. A pair's score is the chosen text's less the rejected one's."""

    prompts: NDArray[np.intp]
    """The number of each one's prompt."""
    is_sound: NDArray[np.bool_] | None
    """None for pairs."""
    features: Mapping[str, Floats]
    """Scores that need no model."""

    @classmethod
    def of(cls, labels: Dataset) -> "Cases":
        prompts = numbered(documents_of(labels))
        if holds_pairs(labels):
            longer = [len(row["chosen"].strip()) - len(row["rejected"].strip()) for row in labels]
            return cls(prompts, None, {"length": np.array(longer, dtype=float)})
        rows = list(labels["completions"])
        features = {
            "position": np.array([place for steps in rows for place in range(len(steps))], dtype=float),
            "length": np.array([len(step.strip()) for steps in rows for step in steps], dtype=float),
        }
        if holds_documents(labels):
            known = {document: set(split_words(document)) for document in set(labels["document"])}
            pairs = zip(*sentences_with_documents(labels), strict=True)
            lacking = [sum(word not in known[document] for word in split_words(step)) for document, step in pairs]
            features[_OVERLAP] = -np.array(lacking, dtype=float)
        return cls(prompts.repeat([len(steps) for steps in rows]), np.concatenate(list(labels["labels"])), features)

    @property
    def metric(self) -> str:
        return "accuracy" if self.is_sound is None else "auc"

    def agreement(self, scores: Floats, weights: Floats | None = None) -> float:
        """The share of pairs, or of couples of a sound and a flawed step, in the right order. A tie counts half."""
        weights = np.ones(len(scores)) if weights is None else weights
        if self.is_sound is None:
            return float(np.average((np.sign(scores) + 1) / 2, weights=weights))
        ranks = np.unique(scores, return_inverse=True)[1]
        sound, flawed = np.bincount(ranks, weights * self.is_sound), np.bincount(ranks, weights * ~self.is_sound)
        couples = sound.sum() * flawed.sum()
        return float(sound @ (flawed.cumsum() - flawed / 2) / couples) if couples else np.nan


def calibration_error(probabilities: Floats, cases: Cases) -> float:
    """The mean gap between a score and the share of sound steps among those in its tenth of the scale."""
    bins = np.minimum(probabilities * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, probabilities - np.asarray(cases.is_sound))).sum() / len(bins))


def compare(
    scores: Floats,
    cases: Cases,
    trained_on: Cases,
    title: str = "",
    tries: int = 1,
    other_models: Mapping[str, Floats] | None = None,
) -> Report:
    """Of a model that was the best of `tries`. Whether longer or later is better is learned from `trained_on`.

    Intervals come from resampling whole prompts, since the cases of one prompt are not independent.
    """
    rivals = {
        name: values if trained_on.agreement(trained_on.features[name]) >= 0.5 else -values
        for name, values in cases.features.items()
    }
    rivals |= {**(other_models or {}), "chance": np.zeros(len(scores))}
    count, rng = int(cases.prompts.max()) + 1, np.random.default_rng(0)
    draws = np.full((_RESAMPLES, 1 + len(rivals)), np.nan)
    for draw in draws if count >= _FEWEST_PROMPTS else ():
        weights = np.bincount(rng.integers(count, size=count), minlength=count)[cases.prompts].astype(float)
        draw[:] = [cases.agreement(each, weights) for each in (scores, *rivals.values())]
    metric, own = cases.metric, _interval(cases.agreement(scores), draws[:, 0], tries)
    alone = {name: cases.agreement(rival) for name, rival in rivals.items()}
    gains = {
        name: _interval(own.mean - alone[name], draws[:, 0] - draws[:, column], tries)
        for column, name in enumerate(rivals, start=1)
    }
    figures: dict[str, Any] = {"after": {metric: own.mean}, "interval": {"low": own.low, "high": own.high}}
    figures["baselines"] = {name: {metric: alone[name]} | gains[name].as_gain() for name in rivals}
    rows = [["the model", own.in_words(".4f"), None]]
    rows += [[f"{name} alone", f"{alone[name]:.4f}", gains[name].in_words("+.4f")] for name in rivals]
    counted, within = ("sentences", "documents") if _OVERLAP in cases.features else ("steps", "prompts")
    title = f"{title}: {len(scores)} {'pairs' if cases.is_sound is None else counted} of {count} {within}"
    table = Table(title, ["scored by", f"{metric} (95% interval)", "the model's gain"], rows)
    shown: list[Table | str] = [table]
    if _OVERLAP in cases.features:
        figures["calibration_error"] = calibration_error(scores, cases)
        shown.append(f"As probabilities, the scores are off by {figures['calibration_error']:.3f} on average.")
    return Report.of(_verdict(gains, count), figures | {"prompts": count, "cases": len(scores)}, shown)


def _interval(value: float, draws: Floats, tries: int) -> Interval:
    known = draws[~np.isnan(draws)]
    return (
        Interval(value, *np.quantile(known, [tail(tries), 1 - tail(tries)]).tolist()) if len(known) else Interval(value)
    )


def _verdict(gains: Mapping[str, Interval], prompts: int) -> Verdict:
    """It has to beat every baseline."""
    if np.isnan(gains["chance"].low):
        lacking = f"{_FEWEST_PROMPTS} held-out prompts, not {prompts}," if prompts < _FEWEST_PROMPTS else None
        reason = f"It takes {lacking or 'held-out labels of both classes'} to tell it from chance."
        return Verdict(0, [reason], ["Hold out more labels, in an eval_file, before you train a policy on it."])
    reasons = [
        f"It is {'worse' if gain.sign else 'not clearly better'} than {name} alone: the gain is {gain.in_words()}."
        for name, gain in gains.items()
        if gain.sign < 1
    ]
    sign = min(gain.sign for gain in gains.values())
    return judge([sign], reasons or [f"It beats each of: {', '.join(gains)}."], [_FOR_NO_LEAD], _FOR_NO_LEAD)
