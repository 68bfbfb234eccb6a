"""Messages as people log them: with content in parts, tool calls, and keys that are None."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

Message = dict[str, Any]


def is_message(message: object) -> bool:
    """Whether it has a role, and text or tool calls."""
    if not isinstance(message, dict) or "role" not in message:
        return False
    content = message.get("content")
    if isinstance(content, list):
        return all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content)
    return isinstance(content, str) or (content is None and bool(message.get("tool_calls")))


def is_chat(cell: object) -> bool:
    return isinstance(cell, list) and bool(cell) and all(map(is_message, cell))


def with_text_content(cell: Any) -> Any:
    """A chat with the parts of each message joined, since a column cannot hold both texts and lists."""
    if not (isinstance(cell, list) and all(map(is_message, cell))):
        return cell
    return [each | {"content": _text_of(each["content"])} if each.get("content") is not None else each for each in cell]


def _text_of(content: str | list[dict[str, str]]) -> str:
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def cleaned(messages: Sequence[Message]) -> list[Message]:
    """Text as each "content", and no key that is None: a table gives every message the keys of all the others."""
    chat = []
    for message in map(_without_none, messages):
        message["content"] = _text_of(message.get("content", ""))
        calls = [_cleaned_call(call) for call in message.pop("tool_calls", ())]
        chat.append(message | {"tool_calls": calls} if calls else message)
    return chat


def well_formed(text: str) -> str:
    """Without halves of surrogate pairs, which JSON can spell and no tokenizer or file takes."""
    return text.encode(errors="replace").decode()


def as_tool_list(cell: Any) -> list[Any]:
    """A `tools` cell as names and schemas. It may be JSON text, and a table gives each schema the keys of all."""
    if isinstance(cell, str):
        try:
            cell = json.loads(cell)
        except ValueError:
            return cell.replace(",", " ").split()
    tools = [_pruned(each) for each in (cell if isinstance(cell, list) else [cell])]
    functions = [each.get("function", each) if isinstance(each, dict) else None for each in tools]
    return [
        {"type": "function", "function": function} if isinstance(function, dict) and "name" in function else str(each)
        for each, function in zip(tools, functions, strict=True)
    ]


def schemas_in(row: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Those in a row's `tools` column."""
    return [each for each in as_tool_list(row.get("tools")) if isinstance(each, dict)]


def _pruned(value: Any) -> Any:
    return {key: _pruned(each) for key, each in _without_none(value).items()} if isinstance(value, dict) else value


def _without_none(mapping: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if value is not None}


def _cleaned_call(call: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's logs hold the arguments as JSON text, which a template would quote a second time."""
    function = _without_none(call.get("function") or call)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = json.loads(arguments)
    else:
        arguments = _without_none(arguments)
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": function.get("name"), "arguments": arguments}}
