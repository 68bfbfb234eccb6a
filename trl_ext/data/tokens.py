"""Where a text's tokens start, for cutting it between them."""

import re

from transformers import PreTrainedTokenizerBase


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
