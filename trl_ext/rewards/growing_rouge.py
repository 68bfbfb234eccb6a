"""ROUGE F1 of a text after each of its parts, reading each part once. The values are those of rouge-score."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import accumulate

from trl_ext.rewards.sentences import ngrams

Words = Sequence[str]


def _f1(hits: int, written: int, wanted: int) -> float:
    if not hits:
        return 0.0
    precision, recall = hits / written, hits / wanted
    return 2 * precision * recall / (precision + recall)


def rouge_n(parts: Sequence[Words], reference: Words, n: int) -> Iterator[float]:
    unmatched = Counter(ngrams(reference, n))
    wanted, hits, written = unmatched.total(), 0, 0
    words: list[str] = []
    for part in parts:
        words = [*words[max(len(words) - n + 1, 0) :], *part]  # an n-gram may begin in an earlier part
        for ngram in ngrams(words, n):
            written += 1
            if unmatched.get(ngram):
                unmatched[ngram] -= 1
                hits += 1
        yield _f1(hits, written, wanted)


class _Subsequences:
    """Longest common subsequences with a reference. A row of their table is kept as bits: a 0 wherever it steps up."""

    def __init__(self, reference: Words) -> None:
        self.reference, self.first_row = reference, (1 << len(reference)) - 1
        self._places: dict[str, int] = defaultdict(int)
        for place, word in enumerate(reference):
            self._places[word] |= 1 << place

    def next_row(self, row: int, word: str) -> int:
        matches = row & self._places.get(word, 0)
        return ((row + matches) | (row - matches)) & self.first_row

    def matched_places(self, words: Words) -> Iterator[int]:
        """Where one longest subsequence lies in the reference. Ties go as in rouge-score, for its values."""
        rows = list(accumulate(words, self.next_row, initial=self.first_row))
        place, count = len(self.reference) - 1, len(words)
        while place >= 0 and count:
            if self.reference[place] == words[count - 1]:
                yield place
                place, count = place - 1, count - 1
            elif rows[count] >> place & 1:
                place -= 1
            else:
                count -= 1


def rouge_l(parts: Sequence[Words], reference: Words) -> Iterator[float]:
    table = _Subsequences(reference)
    row, written = table.first_row, 0
    for part in parts:
        row, written = reduce(table.next_row, part, row), written + len(part)
        yield _f1(len(reference) - row.bit_count(), written, len(reference))


def rouge_lsum(lines: Sequence[Words], lengths: Iterable[int], reference_lines: Sequence[Words]) -> Iterator[float]:
    """Of a text's first words, for each of the rising `lengths`. Only a line that such an end cuts is read again.

    A word of the reference is a hit once any line's subsequence has it, but no more often than it was written.
    """
    tables, wanted = list(map(_Subsequences, reference_lines)), sum(map(len, reference_lines))

    def covered_by(line: Words) -> set[tuple[int, int]]:
        return {(number, place) for number, table in enumerate(tables) for place in table.matched_places(line)}

    unread, read = deque(lines), 0
    covered: set[tuple[int, int]] = set()
    written: Counter[str] = Counter()
    for length in lengths:
        while unread and read + len(unread[0]) <= length:
            line = unread.popleft()
            covered |= covered_by(line)
            written.update(line)
            read += len(line)
        begun = unread[0][: length - read] if unread else []
        hits = Counter(reference_lines[number][place] for number, place in covered | covered_by(begun))
        yield _f1(sum(min(count, written[word] + begun.count(word)) for word, count in hits.items()), length, wanted)
