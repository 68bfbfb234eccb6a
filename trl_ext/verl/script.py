"""Finding the `key=value` overrides of a verl command in a pasted shell script, without running it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from trl_ext.errors import UsageError

# shlex forgets which quotes a word had, and so whether its `$` is a variable.
_SUBSTITUTION = r"\$\((?:[^()]|\([^()]*+\))*+\)|`[^`]*+`"
_VARIABLE = r"\$\{(?:[^{}]|\{[^{}]*+\})*+\}|\$(?:[A-Za-z_]\w*+|[\d@*])"
_PIECE = rf"""'[^']*+'|"(?:\\.|{_SUBSTITUTION}|[^"\\])*+"|\\.|{_SUBSTITUTION}|{_VARIABLE}|[^\s'"\\;|&()<>]"""
_TOKEN = re.compile(
    rf"(?P<skip>[^\S\n]+|#[^\n]*|\d?[<>]+&?[^\S\n]*(?:{_PIECE})*+)|(?P<mark>[\n;|&()])|(?P<word>(?:{_PIECE})++)",
    re.DOTALL,
)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_OVERRIDE = re.compile(r"\+{0,2}([\w@/.]+)=(.*)", re.DOTALL)
_UNKNOWN = "\0"  # stands for what only a shell could know
_MOST_CHARACTERS = 200_000


@dataclass
class Overrides:
    values: dict[str, str] = field(default_factory=dict)
    unread: list[str] = field(default_factory=list)
    """What could not be read, each with the reason."""


def read_overrides(script: str) -> Overrides:
    """Variables and arrays that the script sets are filled in. `$HOME` becomes `~`."""
    variables: dict[str, list[str]] = {"HOME": ["~"], "@": [], "*": []}
    calls = []
    for words, array in _commands(_tidy(script)):
        words = words[1:] if words[:1] in (["export"], ["local"], ["readonly"]) else words
        while words and (assignment := _ASSIGNMENT.fullmatch(words[0])):
            name, appends, value = assignment.groups()
            values = [_expand(value, variables)] if array is None else [v for _, v in _arguments(array, variables)]
            variables[name] = _bounded((variables.get(name, []) if appends else []) + values)
            words = words[1:]
        if any(_is_trainer(word) for word in words) or (words and "." in _key(_expand(words[0], variables))):
            calls.append((any(map(_is_trainer, words)), list(_arguments(words, variables))))
    if (count := sum(names_trainer for names_trainer, _ in calls)) > 1:
        raise UsageError(f"The text holds {count} verl commands. Paste one of them.")
    found = Overrides()
    for _, arguments in calls:
        start = next((index + 1 for index, (word, _) in enumerate(arguments) if _is_trainer(word)), 0)
        for word, argument in arguments[start:]:
            _note(found, word, argument)
    if not found.values:
        raise UsageError("No verl option was found. Paste a command: python3 -m verl.trainer.main_ppo key=value ...")
    return found


def _note(found: Overrides, word: str, argument: str) -> None:
    key = _key(argument)
    if _UNKNOWN in argument:
        found.values.pop(key, None)
        found.unread.append(f"{word}: it needs a shell, or a variable that the text does not set. Write its value.")
    elif key:
        found.values[key] = argument.partition("=")[2]
    elif argument:
        found.unread.append(f"{argument}: only key=value overrides are read, and no config file.")


def _key(argument: str) -> str:
    return override[1] if (override := _OVERRIDE.fullmatch(argument)) else ""


def _is_trainer(word: str) -> bool:
    return bool(re.fullmatch(r"[\w./]*\b(main_\w+)(\.py)?", word))


def _tidy(script: str) -> str:
    """Without a Markdown fence, and with continued lines (bash's or PowerShell's) joined."""
    _bounded([script])
    script = script.lstrip("\ufeff").replace("\r\n", "\n")
    return re.sub(r"(?m)^```.*$|(?<!\\)\\[ \t]*(?:\n|\Z)|(?<= )`\n", "", script)


def _commands(script: str) -> Iterator[tuple[list[str], list[str] | None]]:
    """Each command's words, with their quotes. For `NAME=( ... )`, the array's words come second."""
    words: list[str] = []
    array: list[str] | None = None
    position = 0
    while position < len(script):
        if not (token := _TOKEN.match(script, position)):
            rest = script[position:].splitlines()[0][:60]
            raise UsageError(f"The quote that opens at {rest} is never closed. Paste the whole command.")
        position, mark = token.end(), token["mark"]
        if token["word"]:
            (words if array is None else array).append(token["word"])
        elif mark == "(" and words and words[-1].endswith("="):
            array = []
        elif mark and (array is None or mark == ")"):
            yield words, array
            words, array = [], None
    yield words, array


def _arguments(words: list[str], variables: dict[str, list[str]]) -> Iterator[tuple[str, str]]:
    """Each argument, after the word that it came from."""
    size = 0
    for word in words:
        whole = re.fullmatch(r'"?\$\{?(\w+(?=\[[@*]\])|[@*])(?:\[[@*]\])?\}?"?', word)
        if whole and whole[1] in variables:
            pairs = [(item.replace(_UNKNOWN, "$..."), item) for item in variables[whole[1]]]
        elif re.fullmatch(_VARIABLE, word):  # without quotes, the shell splits it
            pairs = [(word, item) for item in _expand(word, variables).split()]
        else:
            pairs = [(word, _expand(word, variables))]
        size += sum(len(item) + 1 for _, item in pairs)
        _check_size(size)
        yield from pairs


def _expand(word: str, variables: dict[str, list[str]], in_quotes: bool = False) -> str:
    pieces, size = [], 0
    pattern = rf"\\.|{_SUBSTITUTION}|{_VARIABLE}|." if in_quotes else _PIECE + "|."
    for piece in re.findall(pattern, word, re.DOTALL):
        if len(piece) == 1:
            pieces.append(piece)
        elif piece[0] == "'":
            pieces.append(piece[1:-1])
        elif piece[0] == '"':
            pieces.append(_expand(piece[1:-1], variables, in_quotes=True))
        elif piece[0] == "\\":
            pieces.append(piece if in_quotes and piece[1] not in '$`"\\' else piece[1])
        else:
            pieces.append(_value_of(piece, variables))
        size += len(pieces[-1])
        _check_size(size)
    return "".join(pieces)


def _value_of(reference: str, variables: dict[str, list[str]]) -> str:
    parts = re.fullmatch(r"\$(\w+)|\$\{(\w+)(?::?[-=](.*))?\}", reference, re.DOTALL)
    if parts and (values := variables.get(parts[1] or parts[2])):
        return values[0]
    return _expand(parts[3], variables) if parts and parts[3] is not None else _UNKNOWN


def _bounded(values: list[str]) -> list[str]:
    _check_size(sum(len(value) + 1 for value in values))
    return values


def _check_size(size: int) -> None:
    if size > _MOST_CHARACTERS:
        raise UsageError(f"The command comes to more than {_MOST_CHARACTERS:,} characters. Paste the command alone.")
