"""Chats through their template."""

import json
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from trl_ext.data.messages import Message
from trl_ext.errors import UsageError

_REPLY = "So it ends"
_TOOLS_NOTICE = (
    "You can call these functions:\n{schemas}\n"
    'To call one, write <tool_call>{{"name": ..., "arguments": {{...}}}}</tool_call> and wait for its result.'
)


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
    closing = str(tokenizer.apply_chat_template(exchange, tokenize=False)).partition(_REPLY)[2]
    ids = [token for token in tokenizer.encode(closing, add_special_tokens=False) if tokenizer.decode([token]).strip()]
    return ids[-1] if ids and ids[-1] in tokenizer.added_tokens_decoder else None


def render(tokenizer: PreTrainedTokenizerBase, messages: Sequence[Message], **options: Any) -> str:
    """A cleaned chat through its template. Where that knows no tools, they and their calls are written as text."""
    source = tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
    chat = list(messages)
    if "developer" not in source:
        chat = [each | {"role": "system"} if each["role"] == "developer" else each for each in chat]
    if "tool_calls" not in source:
        chat = [_with_calls_as_text(each) for each in chat]
    if options.get("tools") and "tools" not in source:
        notice = _TOOLS_NOTICE.format(schemas="\n".join(_as_json(tool["function"]) for tool in options["tools"]))
        own = [chat.pop(0)["content"]] if chat[0]["role"] == "system" else []
        chat.insert(0, {"role": "system", "content": "\n\n".join([*own, notice])})
    try:
        text = str(tokenizer.apply_chat_template(chat, tokenize=False, **options))
        for part, altered in _tool_parts_altered(chat).items():
            if altered != chat and tokenizer.apply_chat_template(altered, tokenize=False, **options) == text:
                raise ValueError(f"it leaves out {part}.")
    except (TemplateError, ValueError, TypeError) as error:
        roles = ", ".join(message["role"] for message in messages)
        raise UsageError(
            f"The chat template cannot write a chat with the roles {roles}: {error} Change the chat, or the template."
        ) from error
    return text


def _tool_parts_altered(chat: list[Message]) -> dict[str, list[Message]]:
    """A template that writes one of these just as it writes `chat` ignores that part."""
    other_call = [{"id": "000000000", "type": "function", "function": {"name": "?", "arguments": {}}}]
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
