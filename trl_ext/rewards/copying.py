"""How much of a text is lifted from its document."""

from functools import lru_cache

from trl_ext.rewards.sentences import split_words

_RUN = 4


def copied_words(text: str, document: str) -> list[bool]:
    """For each word of `text`, whether it lies in a run of four words that the document has too."""
    words, known = split_words(text), _runs(document)
    is_copied = [False] * len(words)
    for start in range(len(words) - _RUN + 1):
        if tuple(words[start : start + _RUN]) in known:
            is_copied[start : start + _RUN] = [True] * _RUN
    return is_copied


def copied_share(text: str, document: str) -> float:
    is_copied = copied_words(text, document)
    return sum(is_copied) / max(len(is_copied), 1)


@lru_cache(maxsize=64)
def _runs(document: str) -> set[tuple[str, ...]]:
    words = split_words(document)
    return set(zip(*(words[offset:] for offset in range(_RUN)), strict=False))
