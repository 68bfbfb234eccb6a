"""What the policy wrote, as text, and which of its tokens ends each sentence."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from trl_ext.data.messages import Message
from trl_ext.data.prompts import Prompt

Completion = str | list[dict[str, Any]]
Decode = Callable[[Sequence[int]], str]

_THINK, _END_THINK = "<think>", "</think>"
_TOKENS_BETWEEN_MARKS = 16
_LONGEST_PARTIAL_CHARACTER = 3  # bytes of UTF-8, so at most that many tokens


def text_decoder(tokenizer: PreTrainedTokenizerBase, stop_ids: Collection[int]) -> Decode:
    """Leaves out padding, the start, unknown and stop tokens. Other special tokens, such as answer tags, stay."""
    special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    named = (getattr(tokenizer, f"{name}_token_id") for name in ("pad", "bos", "eos", "unk", "sep", "cls", "mask"))
    hidden = {*named, *special.intersection(stop_ids)}
    return lambda ids: str(tokenizer.decode([token for token in ids if token not in hidden]))


def as_completion(text: Completion, prompt: Prompt) -> Completion:
    """`text` as TRL would pass it for this prompt: plain, or as the assistant's message."""
    return text if isinstance(prompt, str) or isinstance(text, list) else [{"role": "assistant", "content": text}]


def without_reasoning(text: str) -> str:
    """What follows a reasoning block; nothing, if the block never closes."""
    if _END_THINK in text:
        return text.rpartition(_END_THINK)[2].lstrip()
    return "" if text.lstrip().startswith(_THINK) else text


class _Mark(NamedTuple):
    """The first `tokens` tokens write the first `characters` of the text."""

    tokens: int = 0
    characters: int = 0
    context: int = 0
    """Where to start decoding for what follows, since a token's text depends on its neighbours."""
    context_characters: int = 0


class Written:
    """The tokens that the policy wrote after `context`: their `text`, and its `answer`, without reasoning or calls.

    `parsed` is the turn as a response parser read it. A turn that one could not read `is_malformed`, and has no answer.
    `closing` is what the chat format puts after an answer.
    """

    def __init__(
        self,
        decode: Decode,
        context: Sequence[int],
        ids: Sequence[int],
        parsed: Message | None = None,
        is_malformed: bool = False,
        closing: str = "",
    ) -> None:
        self._decode, self.ids, self.is_malformed = decode, list(ids), is_malformed
        self.text = decode(self.ids)
        self.message: Message = parsed or {"role": "assistant", "content": self.text}
        """The turn as reward functions get it."""
        self.answer = "" if is_malformed else without_reasoning(self.message["content"]).removesuffix(closing)
        if _END_THINK not in self.text and decode(context[-8:]).rstrip().endswith(_THINK):  # it is still reasoning
            self.answer, self.is_malformed = "", False
            if parsed:
                self.message = {"role": "assistant", "content": "", "reasoning_content": self.text}
        self._start = self.text.rfind(self.answer) if self.answer in self.text else len(self.text) - len(self.answer)

    def answer_up_to(self, count: int) -> str:
        """The part of `answer` that the first `count` tokens write."""
        mark = self._marks[bisect_right(self._marks, count, key=lambda each: each.tokens) - 1]
        return (self.text[: mark.characters] + self._added(mark, count))[self._start : self._start + len(self.answer)]

    def _added(self, mark: _Mark, count: int) -> str:
        return self._decode(self.ids[mark.context : count])[mark.context_characters :]

    @cached_property
    def _marks(self) -> list[_Mark]:
        """With them, finding each sentence's last token does not decode the whole text again."""
        marks = [_Mark()]
        for count in range(_TOKENS_BETWEEN_MARKS, len(self.ids), _TOKENS_BETWEEN_MARKS):
            last = marks[-1]
            added = self._added(last, count)
            if added.strip() and not added.endswith("\ufffd") and self.text.startswith(added, last.characters):
                context = self._decode(self.ids[last.tokens : count])
                marks.append(_Mark(count, last.characters + len(added), last.tokens, len(context)))
        adds_up = self.text[marks[-1].characters :] == self._added(marks[-1], len(self.ids))
        return marks if adds_up else marks[:1]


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
