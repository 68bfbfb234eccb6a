"""How much of a text is lifted from its document."""

from functools import lru_cache

from trl_ext.rewards.sentences import ngrams, split_words

_RUN = 4


def copied_share(text: str, document: str) -> float:
    """The share of its words that lie in a run of four that the document has too."""
    words, known = split_words(text), _runs(document)
    starts = [start for start, run in enumerate(ngrams(words, _RUN)) if run in known]
    copied = {place for start in starts for place in range(start, start + _RUN)}
    return len(copied) / max(len(words), 1)


@lru_cache(maxsize=64)
def _runs(document: str) -> set[tuple[str, ...]]:
    return set(ngrams(split_words(document), _RUN))
