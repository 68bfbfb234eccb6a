"""What the policy wrote, as text."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from trl_ext.data.prompts import Prompt

Completion = str | list[dict[str, Any]]
Decode = Callable[[Sequence[int]], str]

_THINK, _END_THINK = "<think>", "</think>"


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


class Written:
    """The tokens that the policy wrote after `context`: their `text`, and its `answer`, which follows any reasoning."""

    def __init__(self, decode: Decode, context: Sequence[int], ids: Sequence[int]) -> None:
        self._decode, self.ids = decode, list(ids)
        self.text = decode(self.ids)
        is_still_reasoning = _END_THINK not in self.text and decode(context[-8:]).rstrip().endswith(_THINK)
        self.answer = "" if is_still_reasoning else without_reasoning(self.text)

    def answer_up_to(self, count: int) -> str:
        """The part of `answer` that the first `count` tokens write."""
        return self._decode(self.ids[:count])[len(self.text) - len(self.answer) :]
