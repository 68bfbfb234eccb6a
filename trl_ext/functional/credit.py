"""Which sampled token ends each sentence."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache

_LONGEST_PARTIAL_CHARACTER = 3  # bytes of UTF-8, so at most that many tokens


def sentence_end_tokens(sentences: Sequence[str], decode_first: Callable[[int], str], num_tokens: int) -> list[int]:
    """For each sentence, the index of the token that completes its last visible character; of a blank, its last.

    `decode_first(k)` is the text of the first k sampled tokens, and `sentences` join to the text of all of them.
    The text is never tokenized again: a model may sample another split of it than the tokenizer would choose.
    """
    decode_first = cache(decode_first)

    def has_written(count: int, text: str) -> bool:
        # Byte-fallback tokenizers garble a whole run of bytes while its last character is incomplete.
        for earlier in range(count, max(count - _LONGEST_PARTIAL_CHARACTER - 1, 0), -1):
            written = decode_first(earlier)
            if written.startswith(text):
                return True
            if not written.endswith("\ufffd"):
                break
        return False

    if not "".join(sentences).strip():
        return [num_tokens - 1] * len(sentences)
    ends: list[int] = []
    so_far = ""
    for sentence in sentences:
        so_far += sentence
        wanted = so_far.rstrip() if sentence.strip() else so_far
        first = ends[-1] if ends else 0
        end = bisect_left(range(num_tokens), True, lo=first, key=lambda index: has_written(index + 1, wanted))
        ends.append(min(end, num_tokens - 1))
    return ends
