"""Finding what no reader wants in a text: loops, filler and run-on sentences. Each is found as spans of characters."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import regex

from trl_ext.rewards.sentences import find_words, split_sentences

Span = tuple[int, int]

_LONG_PHRASE = 8  # words; people repeat shorter ones, but not back to back
_LEAST_ECHO = _CHARACTERS_A_WORD = 3
_LONGEST_SENTENCE = 50
_MARK = r"[^\p{L}\p{N}\p{M}\s]"
_OF_PROSE = r"[.,;:!?…·\p{Pd}。、，！？]"  # code, formulas and Markdown have short runs of the other marks
_TABLE_RULE = regex.compile(r"^ *\|[-:| ]+$", regex.MULTILINE)
_FILLER = regex.compile(
    rf"{_MARK}(?:\s*{_MARK}){{11,}}|{_OF_PROSE}(?:\s*{_OF_PROSE}){{5,}}"
    rf"|({_OF_PROSE})(?:\s*\1){{3,}}|\n(?:[^\S\n]*\n){{3,}}"
)


def looping_words(text: str) -> list[Span]:
    """The words that say again what has just been said, or that repeat a long phrase from anywhere before."""
    found = find_words(text)
    words = [each[0].lower() for each in found]
    is_unspaced = len(words) > _CHARACTERS_A_WORD * len(text.split())  # so each character was taken for a word
    long_phrase, places = _LONG_PHRASE * (_CHARACTERS_A_WORD if is_unspaced else 1), set[int]()
    for period in range(1, long_phrase):
        echo, needed = 0, max(period, _LEAST_ECHO)
        for place in range(period, len(words)):
            echo = echo + 1 if words[place] == words[place - period] else 0
            if echo >= needed:
                places.update(range(place - needed + 1, place + 1))
    first: dict[tuple[str, ...], int] = {}
    for start in range(len(words) - long_phrase + 1):
        if first.setdefault(tuple(words[start : start + long_phrase]), start) != start:
            places.update(range(start, start + long_phrase))
    return [found[place].span() for place in sorted(places)]


def filler_marks(text: str) -> list[Span]:
    """Each mark of a long run, or of four line breaks. The rule under a Markdown table's header is no filler."""
    without_rules = _TABLE_RULE.sub(lambda rule: "x" * len(rule[0]), text)
    runs = (range(*run.span()) for run in _FILLER.finditer(without_rules))
    return [(place, place + 1) for run in runs for place in run if text[place] != " "]


def run_on_words(text: str) -> list[Span]:
    """The words of a sentence after its fiftieth. Only spaces count here, so a script without them has none."""
    ends = accumulate(map(len, split_sentences(text)), initial=0)
    sentences = (list(regex.finditer(r"\S+", text, pos=start, endpos=end)) for start, end in pairwise(ends))
    return [word.span() for words in sentences for word in words[_LONGEST_SENTENCE:]]


def junk_spans(text: str) -> list[Span]:
    return sorted({*looping_words(text), *filler_marks(text), *run_on_words(text)})


def by_piece(spans: Sequence[Span], pieces: Sequence[str]) -> Iterator[list[Span]]:
    """For each of a text's pieces, those of the sorted `spans` that start in it."""
    taken = 0
    for end in accumulate(map(len, pieces)):
        first = taken
        while taken < len(spans) and spans[taken][0] < end:
            taken += 1
        yield list(spans[first:taken])


def kept_shares(pieces: Sequence[str]) -> list[float]:
    """How much of its score each piece keeps: all without junk, and none once that is half of its characters."""
    shares = []
    for piece, spans in zip(pieces, by_piece(junk_spans("".join(pieces)), pieces), strict=True):
        characters = {place for span in spans for place in range(*span)}
        shares.append(max(1 - 2 * len(characters) / max(len("".join(piece.split())), 1), 0.0))
    return shares
