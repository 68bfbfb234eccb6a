"""ROUGE F1 of a text after each of its parts, reading each part once. The values are those of rouge-score."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

Words = Sequence[str]


def _f1(hits: int, written: int, wanted: int) -> float:
    if not hits:
        return 0.0
    precision, recall = hits / written, hits / wanted
    return 2 * precision * recall / (precision + recall)


def rouge_n(parts: Sequence[Words], reference: Words, n: int) -> Iterator[float]:
    unmatched = Counter(zip(*(reference[start:] for start in range(n)), strict=False))
    wanted, hits, written = unmatched.total(), 0, 0
    words: list[str] = []
    for part in parts:
        words = [*words[max(len(words) - n + 1, 0) :], *part]  # an n-gram may begin in an earlier part
        for ngram in zip(*(words[start:] for start in range(n)), strict=False):
            written += 1
            if unmatched.get(ngram):
                unmatched[ngram] -= 1
                hits += 1
        yield _f1(hits, written, wanted)


def rouge_l(parts: Sequence[Words], reference: Words) -> Iterator[float]:
    """Keeps the last row of the table of longest common subsequences as bits: a 0 wherever the row steps up."""
    places: dict[str, int] = defaultdict(int)
    for place, word in enumerate(reference):
        places[word] |= 1 << place
    row = ones = (1 << len(reference)) - 1
    written = 0
    for part in parts:
        for word in part:
            matches = row & places.get(word, 0)
            row = ((row + matches) | (row - matches)) & ones
        written += len(part)
        yield _f1(len(reference) - row.bit_count(), written, len(reference))


def rouge_lsum(texts: Sequence[list[Words]], reference_lines: Sequence[Words]) -> Iterator[float]:
    """Of each of `texts`, given as lines. Where one begins with the lines of the one before, those are not read again.

    A word of the reference is a hit once any line's subsequence has it, but no more often than it was written.
    """
    from rouge_score.rouge_scorer import lcs_ind  # here, since it imports nltk; its choice among ties decides the value

    wanted = sum(map(len, reference_lines))
    read: list[Words] = []
    covered: dict[tuple[int, int], str] = {}
    written: Counter[str] = Counter()
    for lines in texts:
        if lines[: len(read)] != read:
            read, covered, written = [], {}, Counter()
        for line in lines[len(read) :]:
            written.update(line)
            for number, reference in enumerate(reference_lines):
                covered |= {(number, place): reference[place] for place in lcs_ind(reference, line)}
        read = lines
        yield _f1((Counter(covered.values()) & written).total(), sum(map(len, lines)), wanted)
