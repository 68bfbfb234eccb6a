"""Finding the part of a long document that bears on a sentence."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from transformers import PreTrainedTokenizerBase

from trl_ext.data.messages import is_chat
from trl_ext.data.prompts import prompt_text
from trl_ext.data.tokens import token_starts
from trl_ext.rewards.sentences import split_sentences, split_words


def document_text(cell: Any) -> str:
    """A document may be a text, a chat's last question, a list of passages, or a record; the last three as JSON too."""
    if isinstance(cell, str) and cell.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return document_text(json.loads(cell, parse_float=str, object_hook=_with_unknowns)) or cell
    if isinstance(cell, list):
        return prompt_text(cell) if is_chat(cell) else "\n\n".join(map(document_text, cell))
    if isinstance(cell, dict):
        return "\n\n".join(_fields(cell, ()))
    return "" if cell is None else str(cell)


def _with_unknowns(record: dict[str, Any]) -> dict[str, Any]:
    """In JSON text a null is the record's own. In a table it may be there only because another row has that key."""
    return {key: "unknown" if value is None else value for key, value in record.items()}


def _fields(value: Any, keys: tuple[str, ...]) -> Iterator[str]:
    """A line in words for each value of a record, so that it can be picked alone: "Parking garage: no"."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _fields(inner, (*keys, re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])|_", " ", key)))
    elif isinstance(value, list):
        for inner in value:
            yield from _fields(inner, keys)
    elif value is not None:
        words = ("yes" if value else "no") if isinstance(value, bool) else value
        yield f"{' '.join(keys[-2:])}: {words}"


def short_pieces(document: str, tokenizer: PreTrainedTokenizerBase, longest: int) -> list[str]:
    """Its sentences, cut every `longest` tokens: text without full stops must not hide its end from a model."""
    pieces = []
    for sentence in split_sentences(document):
        cuts = [0, *token_starts(tokenizer, sentence)[longest::longest]]
        pieces += [sentence[start:end] for start, end in zip(cuts, [*cuts[1:], len(sentence)], strict=True)]
    return pieces


class Passages:
    """A document, from which to take what fits in a number of tokens."""

    def __init__(self, document: str, tokenizer: PreTrainedTokenizerBase, longest_piece: int) -> None:
        self._document = document
        self._length = len(token_starts(tokenizer, document))
        self._pieces = short_pieces(document, tokenizer, longest_piece)
        self._lengths = [len(token_starts(tokenizer, piece)) for piece in self._pieces]
        self._words = [set(split_words(piece)) for piece in self._pieces]
        counts = Counter(word for words in self._words for word in words)
        self._rarity = {word: math.log((len(self._pieces) + 1) / count) for word, count in counts.items()}

    def about(self, sentence: str, room: int) -> str:
        """The whole document if it fits; else the pieces that share the rarest words with `sentence`, in order."""
        if self._length <= room:
            return self._document
        words = set(split_words(sentence))
        shared = [math.fsum(self._rarity[word] for word in words & each) for each in self._words]
        # A piece's neighbours count too, since they say who "she" is.
        worth = [own + max(shared[max(index - 1, 0) : index + 2]) / 2 for index, own in enumerate(shared)]
        chosen: list[int] = []
        for index in sorted(range(len(worth)), key=lambda each: -worth[each]):
            room -= self._lengths[index]
            if room < 0 and chosen:
                break
            chosen.append(index)
        return "".join(self._pieces[index] for index in sorted(chosen)).strip()


def passage_picker(tokenizer: PreTrainedTokenizerBase, room: int) -> Callable[[str, str], str]:
    """A function from a document and a sentence to about `room` tokens of that document."""
    indexed = lru_cache(maxsize=64)(lambda document: Passages(document, tokenizer, max(room // 2, 1)))
    return lambda document, sentence: indexed(document).about(sentence, room)
