"""Slot values, however a person or a simulator spells them."""

import functools
import re
import unicodedata

NONE, DONTCARE, UNKNOWN = "none", "dontcare", "?"

_EMPTY = {"", "none", "notmentioned", "notgiven", "null"}
_INDIFFERENT = {"dontcare", "donotcare", "doesntcare", "doesntmatter", "any", "anything", "nopreference"}
_NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_SYNONYMS = {
    **{word: str(number) for number, word in enumerate(_NUMBERS)},
    **dict.fromkeys(("center", "citycentre", "towncentre", "central"), "centre"),
    **dict.fromkeys(("moderately", "moderatelypriced"), "moderate"),
    "guesthouses": "guesthouse",
    "theater": "theatre",
}
_TIME = re.compile(r"(?:after |before |by |at )?(\d{1,2})(?:[:.]?(\d\d))? ?(?:([ap])\.?m\.?)?")


@functools.lru_cache(maxsize=2**16)
def fold(text: str) -> str:
    """What two spellings of one thing share: no case, spaces, punctuation or leading article."""
    text = unicodedata.normalize("NFKC", text).casefold()
    letters = re.sub(r"[\W_]", "", re.sub(r"^\s*the\s+", "", text).replace("&", "and"))
    return _SYNONYMS.get(letters, letters)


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
