"""Finding what no reader wants in a text: loops, filler and run-on sentences. Each is found as spans of characters.

A rule takes a text and its sources, and passes over whatever a source holds too.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise

import regex

from trl_ext.rewards.sentences import UNSPACED, Span, find_words, split_sentences

Rule = Callable[[str, Sequence[str]], list[Span]]

_WORD_SIZE = 3
_PHRASE_SIZE = 4 * _WORD_SIZE
_WORD_PART = regex.compile(rf"(\p{{Han}})|[{UNSPACED}]|\d+$")
_USUAL_REPETITION = 0.1  # the share of its words that a text may repeat, where no reference shows how much is usual
_LONGEST_SENTENCE = 50
_MARK = r"[^\p{L}\p{N}\p{M}\s]"
_OF_PROSE = r"[.,;:!?…·\p{Pd}。、，！？]"  # code, formulas and Markdown have short runs of the other marks
_TABLE_RULE = regex.compile(r"^(?: *[|+][-=+:| ]+\r?$|[-=:| ]+(?=\s+^.*\w))", regex.MULTILINE)
_FILLER = regex.compile(
    rf"{_MARK}(?:\s*{_MARK}){{11,}}|{_OF_PROSE}(?:\s*{_OF_PROSE}){{5,}}"
    rf"|({_OF_PROSE})(?:\s*\1){{3,}}|\n(?:[^\S\n]*\n){{3,}}"
)


def beyond_references(rule: Rule, text: str, documents: Sequence[str], references: Sequence[str]) -> list[Span]:
    """What `rule` finds in the text, past as much as it finds in a reference. So a reference has no junk."""
    found = rule(text, documents)
    if not found or not references:
        return found
    excess = len(found) - max(len(rule(reference, documents)) for reference in references)
    return rule(text, [*documents, *references])[-excess:] if excess > 0 else []


def looping_words(text: str, documents: Sequence[str] = (), references: Sequence[str] = ()) -> list[Span]:
    """The repeated words, past as many as a reference repeats."""
    found = beyond_references(_repeated_words, text, documents, references)
    return found if references else found[int(_USUAL_REPETITION * len(find_words(text))) :]


def _repeated_words(text: str, sources: Sequence[str]) -> list[Span]:
    """The words of each phrase that is said again, and more often than any one source says it."""
    said: Counter[str] = Counter()
    spans: set[Span] = set()
    for phrase, words in _phrases(text):
        said[phrase] += 1
        if said[phrase] > 1 and all(said[phrase] > _phrase_counts(source)[phrase] for source in sources):
            spans.update(words)
    return sorted(spans)


@lru_cache(maxsize=256)
def _phrase_counts(source: str) -> Counter[str]:
    return Counter(phrase for phrase, _ in _phrases(source))


def _phrases(text: str) -> Iterator[tuple[str, list[Span]]]:
    """Each stretch of four words, with their places."""
    found = find_words(text)
    words, spans = [each[0].lower() for each in found], [each.span() for each in found]
    sizes, start = [0, *accumulate(map(_size, words))], 0
    for end in range(1, len(sizes)):
        while sizes[end] - sizes[start + 1] >= _PHRASE_SIZE:
            start += 1
        if sizes[end] - sizes[start] >= _PHRASE_SIZE:
            yield " ".join(words[start:end]), spans[start:end]


def _size(word: str) -> int:
    """A Han character is about two thirds of a word; a kana, a Thai letter or a number in a table, one third."""
    part = _WORD_PART.match(word)
    return _WORD_SIZE if not part else 2 if part[1] else 1


def filler_marks(text: str, sources: Sequence[str] = ()) -> list[Span]:
    """Each mark of a long run, or of four line breaks. The rule under a table's header is no filler."""
    without_rules = _TABLE_RULE.sub(lambda rule: "x" * len(rule[0]), text)
    runs = (run for run in _FILLER.finditer(without_rules) if not any(run[0] in source for source in sources))
    return [(place, place + 1) for run in runs for place in range(*run.span()) if text[place] != " "]


def run_on_words(text: str, sources: Sequence[str] = ()) -> list[Span]:
    """The words of a sentence after its fiftieth. Only spaces count here, so a script without them has none."""
    spans = []
    for start, end in pairwise(accumulate(map(len, split_sentences(text)), initial=0)):
        late = list(regex.finditer(r"\S+", text, pos=start, endpos=end))[_LONGEST_SENTENCE:]
        if late and not any(text[start:end].strip() in source for source in sources):
            spans += [word.span() for word in late]
    return spans


def junk_spans(text: str, documents: Sequence[str] = (), references: Sequence[str] = ()) -> list[Span]:
    others = (beyond_references(rule, text, documents, references) for rule in (filler_marks, run_on_words))
    return sorted(set(looping_words(text, documents, references)).union(*others))


def by_piece(spans: list[Span], pieces: Sequence[str]) -> list[list[Span]]:
    """For each of a text's pieces, those of the sorted `spans` that start in it."""
    starts = [start for start, _ in spans]
    cuts = [bisect_left(starts, end) for end in accumulate(map(len, pieces), initial=0)]
    return [spans[first:last] for first, last in pairwise(cuts)]


def kept_shares(pieces: Sequence[str], sources: Sequence[str] = ()) -> list[float]:
    """How much of its score each piece keeps: all without junk, and none once that is half of its characters."""
    shares = []
    for piece, spans in zip(pieces, by_piece(junk_spans("".join(pieces), sources), pieces), strict=True):
        characters = {place for span in spans for place in range(*span)}
        shares.append(max(1 - 2 * len(characters) / max(len("".join(piece.split())), 1), 0.0))
    return shares
