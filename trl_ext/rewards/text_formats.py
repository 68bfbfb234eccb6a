"""Prompt and completion as one sequence of tokens, written as the maker of a reward model wrote them."""

import re
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl_ext.data.chats import render, with_reply
from trl_ext.data.messages import cleaned
from trl_ext.data.prompts import Prompt, prompt_text, with_prompt_text
from trl_ext.data.tokens import abridged, token_starts
from trl_ext.errors import check_format_version
from trl_ext.models.classifiers import is_from_openrlhf
from trl_ext.models.files import find_file

MAKERS = ("trl_ext", "trl", "openrlhf", "other")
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
    if arguments := _file_beside(model, "training_args.bin", revision):
        return "trl" if b"trl.trainer.reward_config" in arguments and b"eos_token" in arguments else "other"
    card = _file_beside(model, "README.md", revision)
    version = re.search(rb"^- TRL: (\d+)\.(\d+)", card, re.MULTILINE)
    is_recent = version is not None and tuple(map(int, version.groups())) >= _TRL_WITH_END_TOKEN
    if is_recent and b"- reward-trainer" in card:
        return "trl"
    return "openrlhf" if is_from_openrlhf(model.config) else "other"  # last, since training anew keeps a config's keys


def _file_beside(model: PreTrainedModel, name: str, revision: str | None) -> bytes:
    found = find_file(model.name_or_path, name, revision) if model.name_or_path else None
    return found.read_bytes() if found else b""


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
        """Of a text that is too long, the prompt loses its end first, then a chat its oldest turns."""
        as_chat = not isinstance(prompt, str) and bool(self.tokenizer.chat_template)
        as_chat = read_mark(self.tokenizer).get("as_chat", as_chat)
        if as_chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        content, is_cut = abridged(self.tokenizer, prompt_text(prompt), self.max_length), False
        while True:
            text = self._render(prompt, content, completion, as_chat)
            inputs = self._tokenize(text, as_chat, verbose=False)
            excess = len(inputs["input_ids"]) - self.max_length
            if excess <= 0:
                return Encoded(inputs, is_cut, False)
            is_cut = True
            if content:
                starts = token_starts(self.tokenizer, content)
                content = content[: starts[-excess]].rstrip() if excess < len(starts) else ""
            elif not isinstance(prompt, str) and len(prompt) > 1:
                prompt = prompt[1:]  # a long history: its oldest turn goes, and the question gets its room back
                content = prompt_text(prompt)
            else:
                return Encoded(self._cut(text, as_chat, inputs["input_ids"][-1]), True, True)

    def _cut(self, text: str, as_chat: bool, last_id: int) -> dict[str, list[int]]:
        inputs = self._tokenize(text, as_chat, truncation=True, max_length=self.max_length)
        if self.maker != "other":  # the score is read there
            inputs["input_ids"][-1] = last_id
        return inputs

    def _tokenize(self, text: str, as_chat: bool, **options: Any) -> dict[str, list[int]]:
        adds_tokens = not as_chat and self.maker != "openrlhf"
        inputs = dict(self.tokenizer(text, add_special_tokens=adds_tokens, **options))
        return inputs if inputs["input_ids"] else {"input_ids": [self.tokenizer.pad_token_id]}

    def _render(self, prompt: Prompt, content: str, completion: str, as_chat: bool) -> str:
        end = self.tokenizer.eos_token or ""
        if isinstance(prompt, str):
            text = self._join(content, completion, from_chat=False)
        else:
            messages = with_reply(with_prompt_text(prompt, content), completion)
            if as_chat:
                text = render(self.tokenizer, messages)
            else:
                text = self._join(as_plain_text(messages[:-1]), messages[-1]["content"], from_chat=True)
        if self.maker == "openrlhf":
            text = text.rstrip("\n")
            return text if text.endswith(end) else f"{text} {end}"
        if as_chat or self.maker == "other" or text.endswith(end):
            return text
        is_framed = self.maker == "trl_ext" and self.tokenizer("")["input_ids"][-1:] == [self.tokenizer.eos_token_id]
        return text if is_framed else text + end

    def _join(self, prompt: str, completion: str, from_chat: bool) -> str:
        if self.maker == "trl_ext":  # some policies start with a space and others do not, which must not move the score
            return prompt + (self.tokenizer.sep_token or " " * bool(prompt[-1:].strip())) + completion.strip()
        is_spaced = not prompt or not completion or prompt[-1].isspace() or completion[0].isspace()
        is_glued = self.maker != "other" and not from_chat
        return prompt + ("" if is_spaced or is_glued else " ") + completion
