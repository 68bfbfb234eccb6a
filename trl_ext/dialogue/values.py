"""Slot values, however a person or a simulator spells them."""

import functools
import re
import unicodedata
from collections.abc import Collection
from difflib import get_close_matches

import regex

NONE, DONTCARE, UNKNOWN = "none", "dontcare", "?"

_EMPTY = {"", "none", "notmentioned", "notgiven", "null"}
_INDIFFERENT = {"dontcare", "donotcare", "doesntcare", "doesntmatter", "any", "anything", "nopreference"}
_NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_SYNONYMS = {
    **{word: str(number) for number, word in enumerate(_NUMBERS)},
    **dict.fromkeys(("center", "citycentre", "towncentre", "central"), "centre"),
    **dict.fromkeys(("moderately", "moderatelypriced"), "moderate"),
    **{"true": "yes", "false": "no"},
    "guesthouses": "guesthouse",
    "theater": "theatre",
}
# Near enough for a slip of the keys, and too strict to take "north indian" for "indian".
_LIKENESS = 0.9
_KIND_OF_PLACE = re.compile(r"(hotel|restaurant|guesthouse)$")
# A decimal point, a minus and these signs tell values apart: 1.5 and 15, $ and $$, C++ and C#, 8 and >8.
_MEANINGFUL = regex.compile(r"(?<=\d)[.,](?=\d\d?\b)|^-(?=\d)|^[<>≤≥≠!]|[\p{L}\p{M}\p{N}\p{Sc}+#]")
_IDLE = re.compile(r"^the\s+|(?<=\d)[.,]00?\b|(?<=\d[.,]\d)0\b|^0(?=\d:\d\d)")  # as in 2.00, 1.50 and 09:30
_TIME = re.compile(r"(?:after |before |by |at )?(\d{1,2})(?:[:.]?(\d\d))? ?(?:([ap])\.?m\.?)?")


@functools.lru_cache(maxsize=2**16)
def fold(text: str) -> str:
    """What two spellings of one thing share: no case, spaces, punctuation or leading article."""
    text = unicodedata.normalize("NFKC", text).casefold()
    text = _IDLE.sub("", text.strip()).replace("&", "and")
    letters = "".join(_MEANINGFUL.findall(text)).replace(",", ".")
    return _SYNONYMS.get(letters, letters)


def closest(slot: str, value: str, known: Collection[str]) -> str | None:
    """The one of the folded values `known` that `value` means, if any, given the slips in MultiWOZ's corpus."""
    spelling = fold(value)
    if slot in ("Parking", "Internet") and spelling == "free" and spelling not in known:
        spelling = "yes"
    elif slot == "Stars":
        spelling = fold(re.sub("stars?$", "", spelling))
    if spelling in known:
        return spelling
    short = _KIND_OF_PLACE.sub("", spelling)
    alike = [each for each in known if slot == "Name" and _KIND_OF_PLACE.sub("", each) == short]
    same_numbers = [each for each in known if re.findall(r"\d", each) == re.findall(r"\d", spelling)]
    is_a_number = spelling[-1:].isdigit()  # a near miss of one is another price, or another train
    return next(iter(alike or ([] if is_a_number else get_close_matches(spelling, same_numbers, 1, _LIKENESS))), None)


def is_range(value: str) -> bool:
    return value.startswith(tuple("<>≤≥≠!"))


def normalize(value: object) -> str:
    """`NONE`, `DONTCARE`, or the value as it was given."""
    text = str(value).strip()
    return NONE if fold(text) in _EMPTY else DONTCARE if fold(text) in _INDIFFERENT else text


@functools.lru_cache(maxsize=2**12)
def minutes(time: str) -> int | None:
    """Minutes after midnight of `17:45` or `5:45pm`; None for what is no time of day."""
    if not (found := _TIME.fullmatch(time.strip().lower())):
        return None
    hour, minute, half = found.groups()
    return (int(hour) % 12 + 12 * (half == "p") if half else int(hour)) * 60 + int(minute or 0)


def clock(total_minutes: int) -> str:
    return f"{total_minutes // 60:02d}:{total_minutes % 60:02d}"
