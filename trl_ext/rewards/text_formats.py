"""Prompt and completion as one sequence of tokens, written as the maker of a reward model wrote them."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl_ext.data.chats import render, with_reply
from trl_ext.data.messages import Message, cleaned
from trl_ext.data.prompts import Prompt
from trl_ext.data.tokens import abridged, token_starts
from trl_ext.errors import check_format_version
from trl_ext.models.classifiers import is_from_openrlhf
from trl_ext.models.files import find_file

MAKERS = ("trl_ext", "trl", "openrlhf", "pair", "other")
_MARK, _MARK_VERSION = "trl_ext_reward", 1
_TRL_WITH_END_TOKEN = (0, 24)


def mark(tokenizer: PreTrainedTokenizerBase, **settings: Any) -> None:
    """Record how a model was trained to read. The tokenizer is saved with every checkpoint, adapter and upload."""
    tokenizer.init_kwargs[_MARK] = {"format_version": _MARK_VERSION, **settings}


def read_mark(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    """Empty for a model that was made elsewhere."""
    settings = dict(tokenizer.init_kwargs.get(_MARK, {}))
    if settings:
        check_format_version(settings["format_version"], _MARK_VERSION, f"The reward model {tokenizer.name_or_path}")
    return settings


def find_maker(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, revision: str | None = None) -> str:
    """One of `MAKERS`, from the traces that each trainer leaves."""
    if read_mark(tokenizer):
        return "trl_ext"
    if "reward-trainer" in (model.model_tags or ()):
        return "trl"
    # A pickle, so it is searched and never loaded. The config gained `eos_token` when the trainer began to append it.
    arguments = _file_beside(model, "training_args.bin", revision)
    if b"trl.trainer.reward_config" in arguments:
        return "trl" if b"eos_token" in arguments else "other"
    card = _file_beside(model, "README.md", revision)
    version = re.search(rb"^- TRL: (\d+)\.(\d+)", card, re.MULTILINE)
    is_recent = version is not None and tuple(map(int, version.groups())) >= _TRL_WITH_END_TOKEN
    if b"- reward-trainer" in card:
        return "trl" if is_recent and not arguments else "other"
    if is_from_openrlhf(model.config) and not arguments:  # late, since training anew keeps a config's keys
        return "openrlhf"
    # An encoder with one output ranks answers to a question. One with classes, such as of sentiment, reads one text.
    has_separator = tokenizer.sep_token_id in tokenizer("a", "b")["input_ids"]
    return "pair" if model.config.num_labels == 1 and has_separator and not tokenizer.chat_template else "other"


def _file_beside(model: PreTrainedModel, name: str, revision: str | None) -> bytes:
    found = find_file(model.name_or_path, name, revision) if model.name_or_path else None
    return found.read_bytes() if found else b""


def as_literal(tokenizer: PreTrainedTokenizerBase, text: str) -> str:
    """The text with a space inside each special token, so that none ends it or opens a turn.

    `split_special_tokens` would split a chat template's own too, and some vocabularies put the pieces together again.
    """
    for token in _special_tokens(tokenizer):
        text = text.replace(token, f"{token[0]} {token[1:]}")
    return text


@lru_cache(maxsize=8)
def _special_tokens(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    added = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    return sorted(token for token in {*added, *tokenizer.all_special_tokens} if token[1:].strip())


def as_plain_text(prompt: Prompt) -> str:
    """A chat's messages, one a line."""
    if isinstance(prompt, str):
        return prompt
    return "\n".join(message["content"] for message in cleaned(prompt) if message["content"])


@dataclass(frozen=True)
class Encoded:
    inputs: dict[str, list[int]]
    is_prompt_cut: bool
    is_completion_cut: bool


@dataclass(frozen=True)
class TextEncoder:
    """Training on pairs and `RewardModel` both read through this."""

    tokenizer: PreTrainedTokenizerBase
    max_length: int
    maker: str

    def encode(self, prompt: Prompt, completion: str) -> Encoded:
        """Of a text that is too long, a chat loses its oldest exchanges first, and then the prompt its end."""
        is_chat = not isinstance(prompt, str)
        as_chat = is_chat and bool(self.tokenizer.chat_template) and self.maker != "pair"
        as_chat = read_mark(self.tokenizer).get("as_chat", as_chat)
        chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else cleaned(prompt)
        contents = (abridged(self.tokenizer, message["content"], self.max_length) for message in chat)
        chat = [each | {"content": as_literal(self.tokenizer, text)} for each, text in zip(chat, contents, strict=True)]
        completion, is_cut = as_literal(self.tokenizer, completion), False
        while True:
            texts = self._render(chat if is_chat or as_chat else chat[0]["content"], completion, as_chat)
            inputs = self._tokenize(texts, as_chat, verbose=False)
            excess = len(inputs["input_ids"]) - self.max_length
            if excess <= 0:
                return Encoded(inputs, is_cut, False)
            if not (shorter := self._shortened(chat, excess)):
                return Encoded(self._cut(texts, as_chat, inputs["input_ids"][-1]), True, True)
            chat, is_cut = shorter, True

    def _shortened(self, chat: list[Message], excess: int) -> list[Message] | None:
        """An exchange goes whole, since many templates demand that roles alternate and that the user begins."""
        questions = [index for index, message in enumerate(chat) if message["role"] == "user"]
        if len(questions) > 1:
            return [each for each in chat[: questions[0]] if each["role"] != "assistant"] + chat[questions[1] :]
        longest = max(chat, key=lambda message: len(message["content"]))
        if not (content := longest["content"]):
            return None
        starts = token_starts(self.tokenizer, content)
        kept = max(len(starts) - excess, len(starts) // 2)  # by then, another message may be the longest
        content = content[: starts[kept]].rstrip() if kept else ""
        return [each | {"content": content} if each is longest else each for each in chat]

    def _cut(self, texts: list[str], as_chat: bool, last_id: int) -> dict[str, list[int]]:
        inputs = self._tokenize(texts, as_chat, truncation=True, max_length=self.max_length)
        if self.maker != "other":  # the score is read there
            inputs["input_ids"][-1] = last_id
        return inputs

    def _tokenize(self, texts: list[str], as_chat: bool, **options: Any) -> dict[str, list[int]]:
        adds_tokens = not as_chat and self.maker != "openrlhf"
        inputs = dict(self.tokenizer(*texts, add_special_tokens=adds_tokens, **options))
        return inputs if inputs["input_ids"] else {"input_ids": [self.tokenizer.pad_token_id]}

    def _render(self, prompt: Prompt, completion: str, as_chat: bool) -> list[str]:
        """One text, or the two of a pair."""
        if isinstance(prompt, str):
            asked = prompt
        else:
            messages = with_reply(prompt, completion)
            if as_chat:
                return [self._ended(render(self.tokenizer, messages), as_chat)]
            asked, completion = as_plain_text(messages[:-1]), messages[-1]["content"]
        if self.maker == "pair":  # a tokenizer takes an empty second text for none
            return [asked, completion or " "] if asked else [completion]
        return [self._ended(self._join(asked, completion, from_chat=not isinstance(prompt, str)), as_chat)]

    def _ended(self, text: str, as_chat: bool) -> str:
        end = self.tokenizer.eos_token or ""
        if self.maker == "openrlhf":
            text = text.rstrip("\n")
            return text if text.endswith(end) else f"{text} {end}"
        if as_chat or self.maker == "other":
            return text
        is_framed = self.maker == "trl_ext" and self.tokenizer("")["input_ids"][-1:] == [self.tokenizer.eos_token_id]
        return text if is_framed else text + end

    def _join(self, prompt: str, completion: str, from_chat: bool) -> str:
        if self.maker == "trl_ext":  # some policies start with a space and others do not, which must not move the score
            return prompt + (self.tokenizer.sep_token or " " * bool(prompt[-1:].strip())) + completion.strip()
        is_spaced = not prompt or not completion or prompt[-1].isspace() or completion[0].isspace()
        is_glued = self.maker != "other" and not from_chat
        return prompt + ("" if is_spaced or is_glued else " ") + completion
