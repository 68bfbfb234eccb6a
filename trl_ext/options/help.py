"""What `--help` and the option reference say of a command's options. All of it comes from the dataclasses."""

import json
import shutil
import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, fields
from enum import Enum
from inspect import get_annotations, getdoc
from typing import Any

from trl_ext.errors import UsageError, did_you_mean
from trl_ext.options.fields import default_of, help_of
from trl_ext.options.rules import unsupported_options

_UPSTREAM = ("trl", "transformers")
# Inherited, and yet what most runs set.
_EVERYDAY = ("model_name_or_path", "use_peft", "output_dir", "seed", "use_cpu", "temperature")
_INDENT = " " * 6


@dataclass(frozen=True)
class Described:
    name: str
    default: str
    help: str
    owner: type
    """The class that defines it last."""

    @property
    def is_inherited(self) -> bool:
        return self.owner.__module__.split(".")[0] in _UPSTREAM


def describe(options: type, defaults: Mapping[str, Any]) -> list[Described]:
    """The options that a dataclass takes, its own before those of its bases."""
    specs, refused = {spec.name: spec for spec in fields(options) if spec.init}, unsupported_options(options)
    described: dict[str, Described] = {}
    for owner in options.__mro__:
        for name in get_annotations(owner):
            if name in specs and name not in described and name not in refused:
                default = defaults.get(name, default_of(specs[name]))
                described[name] = Described(name, as_typed(default), _help(specs[name]), owner)
    return list(described.values())


def title(options: type) -> str:
    """The first line of a dataclass's docstring."""
    first_line = (getdoc(options) or "").partition("\n")[0]
    return "Options." if first_line.startswith(f"{options.__name__}(") else first_line


def as_typed(value: Any) -> str:
    """A value as a flag would give it; nothing for one that is unset."""
    value = value.value if isinstance(value, Enum) else value
    if value is None or value is MISSING:
        return ""
    if isinstance(value, list | tuple):
        return " ".join(map(as_typed, value))
    return value if isinstance(value, str) and value.isprintable() else json.dumps(value, default=str)


def format_help(
    command: str,
    description: str | None,
    classes: Sequence[type],
    defaults: Mapping[str, Any],
    left_out: Collection[str],
    word: str,
) -> str:
    """A command's own options in full, and then the inherited ones by name. With `word`, all whose name has it."""
    width = min(shutil.get_terminal_size((120, 0)).columns, 120)
    groups = {each: [one for one in describe(each, defaults) if one.name not in left_out] for each in classes}
    everything = [one for group in groups.values() for one in group]
    if word:
        word = word.replace("-", "_")
        if not (found := [one for one in everything if word == "all" or word in one.name]):
            raise UsageError(f'No option has "{word}" in its name.{did_you_mean(word, (o.name for o in everything))}')
        return "\n".join(_entries(found, width))
    inherited = {one.name for one in everything if one.is_inherited} - {*defaults, *_EVERYDAY}
    lines = [f"usage: {command} [--config FILE] [options]", "", (description or "").strip(), ""]
    lines += ["  --config", f"{_INDENT}A YAML file of these options, or the name of a shipped one. A flag beats it."]
    lines += ["  --help WORD", f"{_INDENT}Explain each option that has WORD in its name, or with `all` every one."]
    for each, group in groups.items():
        if own := [one for one in group if one.name not in inherited]:
            lines += ["", textwrap.fill(title(each), width), *_entries(own, width)]
    if inherited:
        flags = textwrap.wrap(" ".join(f"--{name}" for name in sorted(inherited)), width - 2, break_on_hyphens=False)
        lines += ["", "Inherited from TRL and transformers:", *(f"  {line}" for line in flags)]
    if defaults:
        lines += ["", "Some defaults follow the model or the data."]
    return "\n".join(lines)


def _entries(options: Sequence[Described], width: int) -> Iterator[str]:
    for one in options:
        yield f"  --{one.name}" + (f"  (default: {one.default})" if one.default else "")
        yield from textwrap.wrap(one.help, width, initial_indent=_INDENT, subsequent_indent=_INDENT)


def _help(spec: Field[Any]) -> str:
    text = help_of(spec)
    if choices := spec.metadata.get("choices"):
        text += f" One of: {', '.join(as_typed(choice) for choice in choices if choice is not None)}."
    if aliases := spec.metadata.get("aliases"):
        text += f" Also {aliases if isinstance(aliases, str) else ', '.join(aliases)}."
    return text
