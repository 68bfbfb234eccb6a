"""How well scores agree with labels, beside what length, position or chance would get."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray

from trl_ext.reward_training.labels import holds_pairs, prompt_keys

Floats = NDArray[np.float64]

_RESAMPLES = 1000
_FEWEST_PROMPTS = 5  # resampling fewer gives an interval that is far too narrow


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
        prompts = np.unique(np.array(prompt_keys(labels), dtype=object), return_inverse=True)[1]
        if holds_pairs(labels):
            longer = [len(row["chosen"].strip()) - len(row["rejected"].strip()) for row in labels]
            return cls(prompts, None, {"length": np.array(longer, dtype=float)})
        rows = list(labels["completions"])
        features = {
            "position": np.array([place for steps in rows for place in range(len(steps))], dtype=float),
            "length": np.array([len(step.strip()) for steps in rows for step in steps], dtype=float),
        }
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


def judge(scores: Floats, cases: Cases, trained_on: Cases) -> dict[str, Any]:
    """A report's part on one split. Whether longer or later is better is learned from `trained_on`.

    Intervals come from resampling whole prompts, since the cases of one prompt are not independent.
    """
    rivals = {
        name: values if trained_on.agreement(trained_on.features[name]) >= 0.5 else -values
        for name, values in cases.features.items()
    }
    rivals["chance"] = np.zeros(len(scores))
    count, rng = int(cases.prompts.max()) + 1, np.random.default_rng(0)
    draws = np.full((_RESAMPLES, 1 + len(rivals)), np.nan)
    for draw in draws if count >= _FEWEST_PROMPTS else ():
        weights = np.bincount(rng.integers(count, size=count), minlength=count)[cases.prompts].astype(float)
        draw[:] = [cases.agreement(each, weights) for each in (scores, *rivals.values())]
    value = cases.agreement(scores)
    baselines = {}
    for column, (name, rival) in enumerate(rivals.items(), start=1):
        alone = cases.agreement(rival)
        baselines[name] = {cases.metric: alone, "gain": value - alone} | _interval(draws[:, 0] - draws[:, column])
    facts = {"after": {cases.metric: value}, "interval": _interval(draws[:, 0]), "baselines": baselines}
    return facts | {"prompts": count, "cases": len(scores)} | _verdict(baselines)


def _interval(draws: Floats) -> dict[str, float]:
    known = draws[~np.isnan(draws)]
    low, high = np.percentile(known, [2.5, 97.5]) if len(known) else (np.nan, np.nan)
    return {"low": float(low), "high": float(high)}


def _verdict(baselines: Mapping[str, Mapping[str, float]]) -> dict[str, Any]:
    if np.isnan(baselines["chance"]["low"]):
        reason = f"It takes {_FEWEST_PROMPTS} held-out prompts, and labels of both classes, to tell it from chance."
        return {"verdict": "unclear", "reasons": [reason]}
    reasons = [
        f"It is {'worse' if each['high'] < 0 else 'not clearly better'} than {name} alone: the gain is "
        f"{each['gain']:+.3f} ({each['low']:+.3f} to {each['high']:+.3f})."
        for name, each in baselines.items()
        if each["low"] <= 0
    ]
    if not reasons:
        return {"verdict": "better", "reasons": [f"It beats each of: {', '.join(baselines)}."]}
    is_worse = any(each["high"] < 0 for each in baselines.values())
    return {"verdict": "worse" if is_worse else "unclear", "reasons": reasons}
