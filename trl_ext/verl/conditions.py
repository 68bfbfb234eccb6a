"""The tests of `[ ]` and `[[ ]]`. An outcome of None is one that only a running shell could tell, as of a file."""

import operator
from collections.abc import Sequence
from fnmatch import fnmatchcase

from trl_ext.verl.words import Expander, is_known, whole_number

_COMPARISONS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def negated(outcome: bool | None) -> bool | None:
    return None if outcome is None else not outcome


def matches(text: str, pattern: str) -> bool | None:
    if pattern == "*":
        return True
    is_plain = is_known(text, pattern) and "[:" not in pattern and len(pattern) < 1000
    return fnmatchcase(text, pattern.replace("[^", "[!")) if is_plain else None


def holds(words: Sequence[str], expander: Expander | None = None) -> bool | None:
    """Of the arguments of `[`; or, with an `expander`, of the words of `[[` as they are written."""
    for joint, decisive in (("||" if expander else "-o", True), ("&&" if expander else "-a", False)):
        depth = 0
        for place, word in enumerate(words):
            depth += (word == "(") - (word == ")")
            if word == joint and not depth and 0 < place < len(words) - 1:
                sides = holds(words[:place], expander), holds(words[place + 1 :], expander)
                return decisive if decisive in sides else None if None in sides else not decisive
    text = expander.text if expander else str
    match words:
        case [left, "=" | "==" | "!=" as sign, right]:
            if expander:
                outcome = matches(text(left), expander.pattern(right))
            else:
                outcome = left == right if is_known(left, right) else None
            return negated(outcome) if sign == "!=" else outcome
        case [left, sign, right] if sign in _COMPARISONS:
            numbers = whole_number(text(left)), whole_number(text(right))
            return None if None in numbers else bool(_COMPARISONS[sign](*numbers))
        case [word] | ["-n", word]:
            return bool(value) if is_known(value := text(word)) else None
        case ["-z", word]:
            return negated(holds([word], expander))
        case ["!", *rest]:
            return negated(holds(rest, expander))
        case ["(", *inner, ")"]:
            return holds(inner, expander)
    return None if words else False
