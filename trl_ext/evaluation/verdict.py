"""Whether a model is better or worse than what it is compared with."""

from collections.abc import Sequence
from typing import NamedTuple

WORDS = {1: "better", 0: "unclear", -1: "worse"}


class Verdict(NamedTuple):
    sign: int
    reasons: Sequence[str]
    advice: Sequence[str]

    @property
    def word(self) -> str:
        return WORDS[self.sign]


def judge(signs: Sequence[int], reasons: Sequence[str], for_a_loss: Sequence[str], for_no_change: str) -> Verdict:
    """`signs` has 1 for each comparison that was won beyond chance, -1 for one that was lost, and else 0."""
    has_won, has_lost = 1 in signs, -1 in signs
    advice = list(dict.fromkeys(for_a_loss)) if has_lost else [] if has_won else [for_no_change]
    return Verdict(has_won - has_lost, reasons, advice)
