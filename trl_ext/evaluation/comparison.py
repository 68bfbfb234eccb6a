"""Comparing the outputs of two models on the same rows."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from trl_ext.evaluation.intervals import Interval
from trl_ext.evaluation.report import Table
from trl_ext.evaluation.statistics import Examination
from trl_ext.evaluation.verdict import Verdict, judge

JUNK = {
    "loops": "outputs that loop",
    "filler": "outputs with filler",
    "empty": "empty outputs",
    "cut_off": "outputs that are cut off",
    "invented": "outputs with invented names or numbers",
}
_LEAST_JUNK_CHANGE, _SURGE = 0.05, 0.2
_UNUSABLE = ("loops", "filler", "empty")
_OF_QUALITY = ("rouge1", "rougeL", "faithfulness")
_FOR_JUNK = {
    "cut_off": "Raise max_completion_length, or set missing_eos_penalty.",
    "invented": "Add the reward support, or raise its weight: it pays for what the document supports.",
}
_FOR_OTHER_JUNK = "Run `trl-ext check` with the same flags, to see whether the reward pays for this."
_FOR_A_FALL = "Lower learning_rate, or raise kl_coef."
_FOR_A_CONFLICT = "Read the predictions: the reward may pay for something else than you want."
_FOR_NO_CHANGE = "Train for more steps or at a higher learning_rate, and evaluate on more rows."
_VERBS = {1: "rose", -1: "fell", 0: "went"}
_SHOWN_CHARACTERS = 300


def main_metric(metrics: Collection[str]) -> str:
    """What training aims at."""
    return "reward" if "reward" in metrics else "rouge1"


@dataclass(frozen=True)
class Comparison:
    """`after` was chosen as the best of `tries`. `places` say in words where each model is from, if not by step."""

    before: Examination
    after: Examination
    tries: int = 1
    places: tuple[str, str] | None = None

    @cached_property
    def gains(self) -> dict[str, Interval]:
        shared = (name for name in self.after.measurements if name in self.before.measurements)
        return {name: self.after.gain_over(self.before, name, self.tries) for name in shared}

    @property
    def figures(self) -> dict[str, Any]:
        gains = {name: each.as_gain() for name, each in self.gains.items()}
        return {"before": self.before.metrics, "after": self.after.metrics, "gain": gains}

    def junk_changes(self, sign: int) -> dict[str, str]:
        """The kinds of junk that rose (1) or fell (-1) beyond chance, each with its change in words."""
        return {
            name: f"The share of {words} {self._change(name, '.0%')}."
            for name, words in JUNK.items()
            if self._sign(name) == sign and abs(self.gains[name].mean) >= _LEAST_JUNK_CHANGE
        }

    def verdict(self) -> Verdict:
        main, empty = main_metric(self.after.metrics), self.gains.get("empty", Interval(0.0))
        if empty.mean >= _SURGE and self.after.metrics["empty"] > 0.5:  # however few the rows, and whatever it earns
            reason = f"The share of empty outputs {self._change('empty', '.0%')}."
            return Verdict(-1, [reason], [_FOR_OTHER_JUNK, _FOR_A_CONFLICT])
        if main not in self.gains or math.isnan(self.gains[main].low):
            reason = f"{main} was not measured on two or more documents for both models."
            return Verdict(0, [reason], ["Evaluate on more rows, with a reward or with references."])
        risen, fallen = self.junk_changes(1), self.junk_changes(-1)
        losses = [name for name in _OF_QUALITY if name != main and self._sign(name) < 0]
        sign = self._sign(main)
        if main == "reward" and self._has_surged(risen, fallen):  # a policy can raise its reward by writing junk
            sign = min(sign, 0)
        if not (risen or losses):
            sign = min(sign, self.gains[main].sign)
        left = self._junk_left()
        if any(left.get(name, 0) >= _SURGE for name in _UNUSABLE):  # better than its start, perhaps, but not usable
            sign = min(sign, 0)
        told = dict.fromkeys([main, *losses, *self.gains.keys() & {"faithfulness"}])
        reasons = [*map(self._in_words, told), *risen.values(), *fallen.values()]
        if left:
            reasons.append(f"Junk remains: {'; '.join(f'{JUNK[name]}, {share:.0%}' for name, share in left.items())}.")
        advice = [
            *(_FOR_JUNK.get(name, _FOR_OTHER_JUNK) for name in risen),
            _FOR_A_CONFLICT if sign > 0 else _FOR_A_FALL,
        ]
        return judge([sign, -1 if risen or losses else 0], reasons, advice, _FOR_NO_CHANGE)

    def _junk_left(self) -> dict[str, float]:
        """In summaries, the kinds of junk that are still common."""
        metrics = self.after.metrics if "copied" in self.after.metrics else {}
        return {name: metrics[name] for name in JUNK if metrics.get(name, 0) >= _LEAST_JUNK_CHANGE}

    def _has_surged(self, risen: Collection[str], fallen: Collection[str]) -> bool:
        """Unless it took the place of other junk. Being cut off counts neither way: reasoning grows with skill."""
        rise = max((self.gains[name].mean for name in risen if name != "cut_off"), default=0)
        fall = sum(-self.gains[name].mean for name in fallen if name != "cut_off")
        return rise >= _SURGE and rise > fall

    def _sign(self, name: str) -> int:
        """By the plain interval: having been chosen must not hide what a model has lost."""
        return self.after.gain_over(self.before, name).sign if name in self.gains else 0

    def _change(self, name: str, form: str) -> str:
        """On the rows that both have a score for, as the gain is."""
        before, after = self.before.paired_with(self.after, name)
        then, now = self.places or (f"at step {self.before.step}", f"at step {self.after.step}")
        return f"{_VERBS[self._sign(name)]} from {before:{form}} {then} to {after:{form}} {now}"

    def _in_words(self, name: str) -> str:
        gain, rows = self.gains[name], len(self.after.measurements[name].pseudo_values)
        remarks = [f"95% interval {gain.low:+.3f} to {gain.high:+.3f}"]
        if self.tries > 1:
            remarks.append(f"widened for being the best of {self.tries}")
        if (scored := round(gain.effective_rows)) < rows:
            remarks.append(f"on the {scored} of {rows} rows that have both scores")
        return (
            f"{name} {self._change(name, '.3f')}{', which is within chance' * (not gain.sign)} ({', '.join(remarks)})."
        )

    def changed_outputs(self) -> list[dict[str, Any]]:
        """Each row's two outputs, the largest loss first."""
        rows, main = [], main_metric(self.after.metrics)
        for old, new in zip(self.before.records, self.after.records, strict=False):
            scores = {"score_before": old["scores"].get(main), "score_after": new["scores"].get(main)}
            if None not in scores.values():
                texts = {"prompt": new["prompt"], "before": old["prediction"], "after": new["prediction"]}
                change = {"row": new["row"], "change": scores["score_after"] - scores["score_before"]}
                rows.append(change | texts | {"reference": "\n".join(new["references"])} | scores)
        return sorted(rows, key=lambda row: row["change"])

    def examples(self, names: tuple[str, str]) -> list[str]:
        """The worst, the median and the best change, for the terminal."""
        rows, main, texts = self.changed_outputs(), main_metric(self.after.metrics), []
        for place, words in {0: "worst", len(rows) - 1: "best", len(rows) // 2: "median"}.items() if rows else ():
            row = rows[place]
            lines = {"prompt": row["prompt"], "reference": row["reference"]}
            lines |= {names[0]: row["before"], names[1]: row["after"]}
            texts.append(f"Row {row['row']}, the {words} change ({row['change']:+.3f} in {main}):")
            texts += [f"  {name}: {_one_line(text)}" for name, text in lines.items() if text or name in names]
        return texts


def _one_line(text: str) -> str:
    """A model's text must not steer the terminal."""
    plain = " ".join("".join(each if each.isprintable() else " " for each in text[: 4 * _SHOWN_CHARACTERS]).split())
    return plain if len(plain) <= _SHOWN_CHARACTERS else plain[:_SHOWN_CHARACTERS] + "…"


def side_by_side(title: str, columns: Mapping[str, Mapping[str, float | Interval]], metrics: Sequence[str]) -> Table:
    """A row for each of `metrics`, and a column for each model, gain or baseline."""

    def cell(value: float | Interval | None) -> object:
        return value.in_words() if isinstance(value, Interval) else value

    rows = [[name, *(cell(column.get(name)) for column in columns.values())] for name in metrics]
    return Table(title, ["metric", *columns], rows)
