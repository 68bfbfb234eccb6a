"""Finding the names and numbers of a text that its sources do not have."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby

import regex

from trl_ext.rewards.sentences import Span, find_words, split_words

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_VALUES = (
    {word: value for value, word in enumerate(_SMALL.split())}
    | {word: 10 * value for value, word in enumerate(_TENS.split(), start=2)}
    | {"hundred": 100, "thousand": 1000, "first": 1, "second": 2, "third": 3, "fifth": 5, "ninth": 9, "twelfth": 12}
)
_MOST_NUMBER_WORDS = 6
_DIGITS = regex.compile(r"\d{1,3}(?:[,.'\u00a0\u202f]\d{3})+(?!\d)|\d+")
_OPENS_SENTENCE = regex.compile(r"(?<=(?:^|\d\)|[.!?:\n\p{Pi}\"])[^\p{L}\p{N}]*)")
_LIST_NUMBER = regex.compile(r"(?<=(?:^|\n|[.:] )\s*)\d{1,2}[.)]\s")
_GERMAN = {"der", "die", "den", "und", "ist", "nicht", "mit", "auf", "ein", "eine", "für", "zu", "im"}


def invented_terms(text: str, sources: Sequence[str]) -> list[Span]:
    """A name is a word with a capital that no sentence's start explains. A source may spell a number out."""
    names, numbers = _known("\n".join(sources))
    spans = [
        number.span()
        for number in _DIGITS.finditer(text)
        if _plain(number[0]) not in numbers and not _LIST_NUMBER.match(text, number.start())
    ]
    if len(_GERMAN & names) > 2:  # where every noun has a capital
        return spans
    for found in find_words(text):
        word = found[0]
        if len(word) < 2 or word == word.lower() or not word.isalpha() or _singular(word) in names:
            continue
        if word != word.capitalize() or not _OPENS_SENTENCE.match(text, found.start()):
            spans.append(found.span())
    return sorted(spans)


@lru_cache(maxsize=256)
def _known(document: str) -> tuple[set[str], set[str]]:
    words = split_words(document)
    numbers = {_plain(each) for each in (*_DIGITS.findall(document), *regex.findall(r"\d+", document))}
    initials = ("".join(run) for is_letter, run in groupby(words, lambda word: len(word) == 1) if is_letter)
    return {*map(_singular, (*words, *initials))}, numbers | set(map(str, _spelt_numbers(words)))


def _singular(word: str) -> str:
    return word.lower().removesuffix("s")


def _plain(digits: str) -> str:
    """The same for 12,500, 12.500 and １２５００."""
    return "".join(str(int(each)) for each in digits if each.isdecimal()).lstrip("0") or "0"


def _spelt_numbers(words: list[str]) -> Iterator[int]:
    """Whatever a run of English number words may mean: "nineteen ninety five" gives 19, 90, 5, 95 and 1995 too."""
    values = [_VALUES.get(word, _VALUES.get(word.removesuffix("th"))) for word in words if word != "and"]
    for start in range(len(values)):
        total = 0
        for value in values[start : start + _MOST_NUMBER_WORDS]:
            if value is None:
                break
            if value >= 100:
                total += max(total % value, 1) * value - total % value
            elif value >= 10 and total % 100:  # a year, read in two halves
                total = 100 * total + value
            else:
                total += value
            yield total
