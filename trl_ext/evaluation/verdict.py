"""Whether training made a model better or worse, from its paired intervals before and after."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

JUNK = {
    "loops": "outputs that loop",
    "filler": "outputs with filler",
    "empty": "empty outputs",
    "cut_off": "outputs that are cut off",
    "invented": "outputs with invented names or numbers",
}
SIGNS = {"better": 1, "unclear": 0, "worse": -1}
_LEAST_JUNK_CHANGE, _SURGE = 0.05, 0.2
_OF_QUALITY = ("rouge1", "rougeL", "faithfulness")
_FOR_JUNK = {
    "cut_off": "Raise max_completion_length, or set missing_eos_penalty.",
    "invented": "Add the reward entailment, which pays for what the document supports.",
}
_FOR_OTHER_JUNK = "Run `trl-ext check` with the same flags, to see whether the reward pays for this."
_FOR_A_FALL = "Lower learning_rate, or raise kl_coef."
_FOR_A_CONFLICT = "Read the predictions: the reward may pay for something else than you want."
_FOR_NO_CHANGE = "Train for more steps or at a higher learning_rate, and evaluate on more rows."


@dataclass(frozen=True)
class Verdict:
    word: str
    reasons: list[str]
    advice: list[str]

    def for_report(self) -> dict[str, Any]:
        return {"verdict": self.word, "reasons": self.reasons, "advice": self.advice}


def main_metric(metrics: Collection[str]) -> str:
    """What training aims at."""
    return "reward" if "reward" in metrics else "rouge1"


def junk_changes(comparison: Mapping[str, Any], sign: int) -> dict[str, str]:
    """The kinds of junk that rose (1) or fell (-1) beyond chance, each with its change in words."""
    changed = {}
    for name, words in JUNK.items():
        is_moot = name == "invented" and "rouge1" not in comparison["after"]  # a story or a sum needs new ones
        if _direction(comparison, name) == sign and not is_moot:
            before, after = comparison["before"][name], comparison["after"][name]
            if abs(after - before) >= _LEAST_JUNK_CHANGE:
                changed[name] = f"The share of {words} {_verb(sign)} from {before:.0%} to {after:.0%}."
    return changed


def judge(comparison: Mapping[str, Any]) -> Verdict:
    """Of a result of `Evaluator.comparison`."""
    main = main_metric(comparison["after"])
    if comparison.get("gain", {}).get(main, {}).get("low") is None:
        reason = comparison.get("not_compared", f"{main} was not measured on two or more rows before and after.")
        return Verdict("unclear", [reason], ["Evaluate the same rows, in the same way, before and after training."])
    direction = _direction(comparison, main)
    risen, fallen = junk_changes(comparison, 1), junk_changes(comparison, -1)
    losses = [name for name in _OF_QUALITY if name != main and _direction(comparison, name) < 0]
    reasons = [*(_change(comparison, name) for name in (main, *losses)), *risen.values(), *fallen.values()]
    advice = list(dict.fromkeys(_FOR_JUNK.get(name, _FOR_OTHER_JUNK) for name in risen))
    # A policy can raise its reward by writing junk. Running out of room is no such trick: reasoning grows with skill.
    has_surged = any(comparison["gain"][name]["gain"] >= _SURGE for name in risen if name != "cut_off")
    is_outweighed = direction > 0 and not (main == "reward" and has_surged and not fallen)
    if direction < 0 or (risen and not is_outweighed) or (losses and not direction):
        return Verdict("worse", reasons, [*advice, _FOR_A_FALL])
    if risen or losses:
        return Verdict("unclear", reasons, [*advice, _FOR_A_CONFLICT])
    return Verdict("better", reasons, []) if direction else Verdict("unclear", reasons, [_FOR_NO_CHANGE])


def _direction(comparison: Mapping[str, Any], name: str) -> int:
    """1 or -1 if the whole interval of the metric's gain lies on that side of 0."""
    gain = comparison.get("gain", {}).get(name, {})
    return 0 if gain.get("low") is None else int(gain["low"] > 0) - int(gain["high"] < 0)


def _verb(sign: int) -> str:
    return {1: "rose", -1: "fell", 0: "went"}[sign]


def _change(comparison: Mapping[str, Any], name: str) -> str:
    gain, direction = comparison["gain"][name], _direction(comparison, name)
    return (
        f"{name} {_verb(direction)} from {comparison['before'][name]:.3f} to {comparison['after'][name]:.3f}"
        f"{'' if direction else ', which is within chance'} (95% interval {gain['low']:+.3f} to {gain['high']:+.3f})."
    )
