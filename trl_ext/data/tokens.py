"""Cutting a text between its tokens, without tokenizing more of it than can be kept."""

import re

from transformers import PreTrainedTokenizerBase

_CHARACTERS_PER_TOKEN = 8  # a first guess, twice that of English prose
_LEAST_CHARACTERS = 4096
_SPARE_TOKENS = 64  # those next to a cut may differ from the whole text's


def abridged(tokenizer: PreTrainedTokenizerBase, text: str, keep: int) -> str:
    """A long text without its middle: both ends still have over `keep` tokens.

    Tokenizing takes some 200 times a text's size in memory, so this comes before any cut to `keep` tokens or fewer.
    """
    size = max(_CHARACTERS_PER_TOKEN * keep, _LEAST_CHARACTERS)
    while 4 * size < len(text):  # else looking would cost more than it saves
        ends = [text[:size], text[-size:]]
        encoded = tokenizer(ends, add_special_tokens=False, verbose=False)["input_ids"]
        if min(map(len, encoded)) > keep + _SPARE_TOKENS:
            return "".join(ends)
        size *= 2
    return text


def token_starts(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """The character at which each token starts. A slow tokenizer cannot tell, so a word's tokens share it evenly."""
    if tokenizer.is_fast:
        encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return [start for start, _ in encoding["offset_mapping"]]
    starts = []
    for word in re.finditer(r"\s*\S+", text):
        count = len(tokenizer.encode(word[0], add_special_tokens=False, verbose=False))
        starts += [word.start() + len(word[0]) * index // count for index in range(count)]
    return starts
