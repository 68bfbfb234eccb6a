"""Chats through their template."""

import copy
import json
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from trl_ext.data.messages import Message
from trl_ext.errors import UsageError

_REPLY = "So it ends"
_HOW_TO_CALL = '\nTo call one, write <tool_call>{"name": ..., "arguments": {...}}</tool_call> and wait for its result.'


def is_continued(messages: Sequence[Message]) -> bool:
    """Whether a chat ends in the assistant's opening words."""
    return messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")


def with_reply(messages: Sequence[Message], text: str) -> list[Message]:
    """A cleaned chat after the assistant has written `text`."""
    if is_continued(messages):
        return [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + text}]
    return [*messages, {"role": "assistant", "content": text}]


def end_of_turn_id(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """The added token that closes the assistant's last message. A generation config may not list it as a stop."""
    exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _REPLY}]
    closing = str(_apply(tokenizer, exchange, tokenize=False)).partition(_REPLY)[2]
    ids = [token for token in tokenizer.encode(closing, add_special_tokens=False) if tokenizer.decode([token]).strip()]
    return ids[-1] if ids and ids[-1] in tokenizer.added_tokens_decoder else None


def call_id(index: int) -> str:
    """Of nine characters, as Mistral's templates demand."""
    return f"{index:09}"


def render(tokenizer: PreTrainedTokenizerBase, messages: Sequence[Message], **options: Any) -> str:
    """A cleaned chat through its template. Where that knows no tools, they and their calls are written as text."""
    chat = _fitted(tokenizer, messages, options)
    text = _apply(tokenizer, chat, tokenize=False, **options)
    for part, altered in _tool_parts_altered(chat).items():
        if altered != chat and _apply(tokenizer, altered, tokenize=False, **options) == text:
            raise _unwritable(chat, f"it leaves out {part}.")
    return str(text)


def encode_after(tokenizer: PreTrainedTokenizerBase, messages: list[Message], mark: str, **options: Any) -> list[int]:
    """The tokens of a chat that follow the text `mark`. Control tokens that its messages spell out stay text."""
    head = "".join(render(tokenizer, messages, **options).partition(mark)[:2])
    chat, quiet = _fitted(tokenizer, messages, options), {"verbose": False}
    guarded, source = copy.copy(tokenizer), tokenizer.get_chat_template(options.get("chat_template"))
    # transformers would guard only the tokens that the template names, and some templates never name the think tags.
    guarded.chat_control_tokens = tokenizer.chat_control_tokens or [
        token for token in tokenizer.get_added_vocab() if token.strip() and token in f"{source} <think> </think>"
    ]
    ids = _apply(guarded, chat, return_dict=False, sanitize_control_tokens=True, tokenizer_kwargs=quiet, **options)
    return list(ids[len(tokenizer.encode(head, add_special_tokens=False)) :])


def _fitted(tokenizer: PreTrainedTokenizerBase, messages: Sequence[Message], options: dict[str, Any]) -> list[Message]:
    source = tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
    chat, writes_calls = list(messages), "tool_calls" in source
    if "developer" not in source:
        chat = [each | {"role": "system"} if each["role"] == "developer" else each for each in chat]
    if not writes_calls:
        chat = [_with_calls_as_text(each) for each in chat]
    if options.get("tools") and not _shows_tools(tokenizer, options):
        schemas = "\n".join(_as_json(tool["function"]) for tool in options["tools"])
        notice = f"You can call these functions:\n{schemas}{'' if writes_calls else _HOW_TO_CALL}"
        own = [chat.pop(0)["content"]] if chat[0]["role"] == "system" else []
        chat.insert(0, {"role": "system", "content": "\n\n".join([*own, notice])})
    return chat


def _shows_tools(tokenizer: PreTrainedTokenizerBase, options: dict[str, Any]) -> bool:
    asked = options | {"tokenize": False, "continue_final_message": False}
    question = [{"role": "user", "content": "?"}]
    return bool(_apply(tokenizer, question, **asked) != _apply(tokenizer, question, **asked | {"tools": None}))


def _apply(tokenizer: PreTrainedTokenizerBase, chat: list[Message], **options: Any) -> Any:
    try:
        try:
            return tokenizer.apply_chat_template(chat, **options)
        except TypeError:  # DeepSeek's templates take a call's arguments as JSON text
            return tokenizer.apply_chat_template([_with_arguments_as_text(each) for each in chat], **options)
    except (TemplateError, ValueError, TypeError) as error:
        raise _unwritable(chat, str(error)) from error


def _unwritable(chat: list[Message], cause: str) -> UsageError:
    roles = ", ".join(message["role"] for message in chat)
    return UsageError(
        f"The chat template cannot write a chat with the roles {roles}: {cause} Change the chat, or the template."
    )


def _with_arguments_as_text(message: Message) -> Message:
    calls = [
        call | {"function": call["function"] | {"arguments": _as_json(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def _tool_parts_altered(chat: list[Message]) -> dict[str, list[Message]]:
    """A template that writes one of these just as it writes `chat` ignores that part."""
    other_call = [{"id": call_id(0), "type": "function", "function": {"name": "?", "arguments": {}}}]
    return {
        "the tools' replies": [
            each | {"content": each["content"] + "?"} if each["role"] == "tool" else each for each in chat
        ],
        "the tool calls": [each | {"tool_calls": other_call} if "tool_calls" in each else each for each in chat],
    }


def _with_calls_as_text(message: Message) -> Message:
    calls = [f"<tool_call>{_as_json(call['function'])}</tool_call>" for call in message.get("tool_calls", ())]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": message["content"] + "".join(calls)}


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
