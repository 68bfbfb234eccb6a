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
# These tell names apart: 1.5 and 15, $ and $$, C++ and C#.
_OF_A_NAME = r"(?<=\d)\.(?=\d)|^-(?=\d)|^[<>≤≥≠!]|[\p{L}\p{M}\p{N}\p{Sc}+#]"
# So do these in a value: A- and A, 1-2 and 12, 1 2 and 12, .5 and 5, 5% and 5, ✓ and ✗.
_OF_A_VALUE = r"(?<=\w ?)-+$|(?<=\d ?)\p{P}+(?= ?\d)|(?<=\b\d+) (?=\d\d?\b)|^\.(?=\d)|[\p{Sm}\p{So}%*]"
_NAME_PARTS, _VALUE_PARTS = regex.compile(_OF_A_NAME), regex.compile(f"{_OF_A_NAME}|{_OF_A_VALUE}")
# As in 2.00, 1.50, 09:30, 2,520 and Acme®, and the mark that colours an emoji.
_IDLE = re.compile(
    r"^the\s+|(?<=\d)[.,]00?\b(?![.,]\d)|(?<=\d[.,]\d)0\b|^0(?=\d:\d\d)|(?<=\d)[,'’](?=\d{3}(?!\d))|[®©\ufe0f]"
)
_TIME = re.compile(r"(?:after |before |by |at )?(\d{1,2})(?:[:.]?([0-5]\d)(?::00)?)? ?(?:([ap])\.?m\.?)?")
_RANGE = re.compile(
    r"^[<>≤≥≠!~]|\d\+$|\d\s*([-–—]|\.\.|to|or|and)\s*\W?\d|\d.*\bor (more|less|fewer)\b"
    r"|\b(under|over|below|above|about|around|than|least|most|up to|max(imum)?|min(imum)?)\W+\d",
    re.IGNORECASE,
)


def _folded(text: str, parts: regex.Pattern[str]) -> str:
    text = regex.sub(r"[\p{Pd}−]", "-", unicodedata.normalize("NFKC", text).casefold().strip())
    text = re.sub(r"(?<=\d),(?=\d)", ".", _IDLE.sub("", text)).replace("&", "and")
    letters = "".join(parts.findall(text))
    return _SYNONYMS.get(letters, letters)


@functools.lru_cache(maxsize=2**16)
def fold(name: str) -> str:
    """What two spellings of a domain, slot or column share: no case, spaces, punctuation or leading article."""
    return _folded(name, _NAME_PARTS)


@functools.lru_cache(maxsize=2**16)
def fold_value(value: str) -> str:
    """As `fold`, but symbols stay, and so do the marks within a number."""
    return _folded(value, _VALUE_PARTS)


def number_form(spelling: str) -> str:
    """A folded value with 0 for each number, which `670 a month` and `1200.5 a month` share."""
    return re.sub(r"(^-)?\d+(\.\d+)?", "0", spelling)


def star_count(value: str) -> str:
    """`4` for `four stars`."""
    return fold_value(re.sub(r"(stars?|[*★])$", "", fold_value(value)))


def closest(slot: str, value: str, known: Collection[str]) -> str | None:
    """The one of the folded values `known` that `value` means, if any, given the slips in MultiWOZ's corpus."""
    spelling = fold_value(value)
    if slot in ("Parking", "Internet") and spelling == "free" and spelling not in known:
        spelling = "yes"
    elif slot == "Stars" and spelling not in known:
        spelling = star_count(value)
    if spelling in known:
        return spelling
    short = _KIND_OF_PLACE.sub("", spelling)
    alike = [each for each in known if slot == "Name" and _KIND_OF_PLACE.sub("", each) == short]
    same_numbers = [each for each in known if re.findall(r"\d", each) == re.findall(r"\d", spelling)]
    is_a_number = spelling[-1:].isdigit()  # a near miss of one is another price, or another train
    return next(iter(alike or ([] if is_a_number else get_close_matches(spelling, same_numbers, 1, _LIKENESS))), None)


def is_range(value: str) -> bool:
    return _RANGE.search(value) is not None


def normalize(value: object) -> str:
    """`NONE`, `DONTCARE`, or the value as it was given."""
    text = str(value).strip()
    return NONE if fold_value(text) in _EMPTY else DONTCARE if fold_value(text) in _INDIFFERENT else text


@functools.lru_cache(maxsize=2**12)
def minutes(time: str) -> int | None:
    """Minutes after midnight of `17:45` or `5:45pm`; None for what is no time of day."""
    if not (found := _TIME.fullmatch(time.strip().lower())):
        return None
    hour, minute, half = found.groups()
    if int(hour) > (12 if half and not minute else 47 if minute else 24):  # timetables count on past midnight
        return None
    return (int(hour) % 12 + 12 * (half == "p") if half else int(hour)) * 60 + int(minute or 0)


def time_limit(slot: str, value: str) -> int | None:
    """`Leave` is the earliest time and `Arrive` the latest, so "before" a departure is not one."""
    opposites = ("before", "by") if slot == "Leave" else ("after",)
    return None if value.strip().lower().startswith(opposites) else minutes(value)


def clock(total_minutes: int) -> str:
    return f"{total_minutes // 60:02d}:{total_minutes % 60:02d}"
