"""Finding tokens and passwords among options, so that no file holds one."""

import re
from collections.abc import Iterator
from typing import Any

# Not every name that ends in _token: `eos_token` is a word of the vocabulary.
_NAME = r"(?:token|authorization|(?:\w+[_-])?(?:(?:hub|hf|auth|access|api)[_-]token|api[_-]key|password|secret))"
LOGIN_IN_URL = r"^(\w+://)([^/\s]+)@"
SECRET_IN_JSON = rf"""[{{,]\s*["']?{_NAME}["']?\s*:\s*(?!true|false|null)\S"""
"""Finds one in JSON that may be half typed. Both patterns read the same in JavaScript; ignore case."""


def _is_secret(name: object, value: object) -> bool:
    return isinstance(value, str) and re.fullmatch(_NAME, str(name), re.IGNORECASE) is not None


def without_secrets(value: Any) -> Any:
    """A copy of plain values at any depth, without the entries that are secrets, and with no login in a URL."""
    if type(value) is dict:
        return {name: without_secrets(item) for name, item in value.items() if not _is_secret(name, item)}
    if type(value) is list:
        return [without_secrets(item) for item in value]
    return re.sub(LOGIN_IN_URL, r"\1", value) if type(value) is str else value


def secrets_in(value: Any) -> Iterator[str]:
    """The texts that `without_secrets` leaves out."""
    if type(value) is dict:
        for name, item in value.items():
            yield from [item] if _is_secret(name, item) else secrets_in(item)
    elif type(value) is list:
        for item in value:
            yield from secrets_in(item)
    elif type(value) is str:
        yield from (login for _, login in re.findall(LOGIN_IN_URL, value))
