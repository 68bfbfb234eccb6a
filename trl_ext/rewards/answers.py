"""Problems with one right answer, such as GSM8K's."""

import re
from fractions import Fraction

from trl_ext.errors import RewardError
from trl_ext.generation.texts import without_reasoning

_MARK = "####"
_NUMBER = re.compile(
    r"(?:(?<![\w)])-\$?)?(?:\d+/0*[1-9]\d*|(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
)
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
_LONGEST_NUMBER = 1000  # Python refuses to read a whole number of several thousand digits


def as_ground_truth(answer: str) -> str:
    """GSM8K's worked solutions end in `#### 1,200`, of which scorers expect `1200`. Any other text stays whole."""
    if _MARK not in answer:
        return answer
    final = answer.rpartition(_MARK)[2].strip()
    return final.replace(",", "") if _NUMBER.fullmatch(final) else final


def final_answer(solution_str: str, ground_truth: object) -> float:
    r"""Reward the right final answer, in the form of a verl scorer.

    The answer is the line after the completion's last `####`; or else its last `\boxed{}`; or else its last number.
    Numbers are compared by value, with no algebra, and other answers as text, without regard to case.

    Args:
        solution_str: The completion. A reasoning block does not count.
        ground_truth: The right answer, or a list of right answers.

    Returns:
        1 if the answer is right, and else 0.
    """
    if ground_truth is None:
        raise RewardError('it has no answer to compare with. Add a column "ground_truth" (--answer_column names one)')
    text = without_reasoning(solution_str)
    if _MARK in text:
        stated = text.rpartition(_MARK)[2].strip().partition("\n")[0]
    else:
        stated = next(reversed(_BOXED.findall(text) or _NUMBER.findall(text)), "")
    truths = ground_truth if isinstance(ground_truth, list) else [ground_truth]
    return float(any(_is_same(stated, as_ground_truth(str(truth)).strip()) for truth in truths))


def _is_same(stated: str, truth: str) -> bool:
    if not _NUMBER.fullmatch(truth):
        return stated.strip(" \r.").casefold() == truth.strip(".").casefold()
    numbers = _NUMBER.findall(stated)  # several would be several guesses
    return len(numbers) == 1 and len(numbers[0]) < _LONGEST_NUMBER and _value(numbers[0]) == _value(truth)


def _value(number: str) -> Fraction:
    return Fraction(number.replace(",", "").replace("$", ""))
