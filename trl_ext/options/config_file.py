"""A YAML file of options. Each value means what it would mean as a flag."""

import argparse
import logging
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_origin

import yaml

from trl_ext.data.limits import MAX_DEPTH, too_deep
from trl_ext.data.text import read_pieces
from trl_ext.errors import UsageError, check_format_version, did_you_mean
from trl_ext.shipped import RECIPE_CONFIGS, find_shipped

logger = logging.getLogger(__name__)

CONFIG_VERSION = 1
_MAX_CHARACTERS = 2**20
_MAX_ALIASES = 16  # each may double the size of a value
_LAYOUT = re.compile(r"^[ \xa0]*(-[ \xa0]+)?(\w+:[ \xa0]+)?", re.MULTILINE)


class Loader(yaml.SafeLoader):
    """Reads `1e-5` as a number, which YAML 1.1 does not, and stops early at what no config needs."""

    _depth = _aliases = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        self._aliases += self.check_event(yaml.AliasEvent)
        place = f"{self.name}, line {self.peek_event().start_mark.line + 1}"
        if self._depth > MAX_DEPTH:
            raise too_deep(place)
        if self._aliases > _MAX_ALIASES:
            raise UsageError(f"{place}, passes the limit of {_MAX_ALIASES} aliases. Write their values out.")
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


class Entry(NamedTuple):
    """One option of a config. To YAML, `007` is 7 and `no` is False, though the option may take text."""

    place: str
    value: Any
    typed: Any
    """A plain value, or a list of them, as the text that was typed. Anything else is `value`."""


def read_entries(text: str, source: str) -> dict[str, Entry]:
    """The options of a config, which messages call `source`."""
    # Text that was copied from a web page may have no-break spaces where YAML needs plain ones.
    text = _LAYOUT.sub(lambda layout: layout[0].replace("\xa0", " "), text)
    entries: dict[str, Entry] = {}
    try:
        loader = Loader(text)
        loader.name = source
        layout = loader.get_single_node()
        if not isinstance(layout, yaml.MappingNode):
            raise UsageError(f"{source} must hold lines of `option: value`. Is it the right file?")
        for key, node in layout.value:
            place, value = f"{source}, line {key.start_mark.line + 1}", loader.construct_object(node, deep=True)
            if (name := key.value if isinstance(key, yaml.ScalarNode) else f"a {key.id}") in entries:
                raise UsageError(f'{place}, sets "{name}" twice. Keep one of the lines.')
            entries[name] = Entry(place, value, _as_typed(node, value))
    except UsageError:
        raise
    except (ValueError, yaml.YAMLError) as error:
        hint = "\nIndent with spaces, not tabs." if r"'\t'" in str(error) else ""
        raise UsageError(f"{source} cannot be read as YAML: {error}{hint}") from error
    if version := entries.pop("format_version", None):
        check_format_version(version.value, CONFIG_VERSION, source)
    return entries


def _as_typed(node: yaml.Node, value: Any) -> Any:
    if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [item.value for item in node.value]
    return node.value if isinstance(node, yaml.ScalarNode) and value is not None else value


def check_entry(name: str, entry: Entry, known: Collection[str], is_optional: bool) -> None:
    if name not in known:
        raise UsageError(
            f'{entry.place}: "{name}" is not an option.{did_you_mean(name, known)} Mend or remove the line.'
        )
    if entry.value is None and not is_optional:
        raise UsageError(f"{entry.place}: {name} has no value. Give it one, or remove the line.")


def read_config(
    name: str, actions: Mapping[str, argparse.Action], hints: Mapping[str, Any], passed_over: Collection[str] = ()
) -> dict[str, Any]:
    """`name` is a path, or the name of a shipped config. Its `env` goes into the environment, as in TRL."""
    path = find_shipped(name, RECIPE_CONFIGS, "--config")
    entries = read_entries(_text(path), str(path))
    variables = entries.pop("env").value if "env" in entries else None
    if not isinstance(variables, dict | None):
        raise UsageError(f"{path}: env must hold lines of `NAME: value`, indented below it.")
    if unused := [key for key in entries if key in passed_over]:
        logger.info("%s: these are options of training, and are passed over: %s.", path, ", ".join(unused))
    options = {}
    for key, entry in entries.items():
        if key in passed_over:
            continue
        kinds = {get_origin(kind) or kind for kind in (hints.get(key), *get_args(hints.get(key)))}
        check_entry(key, entry, hints.keys() & actions.keys(), is_optional=type(None) in kinds)
        try:
            options[key] = None if entry.value is None else _convert(entry, actions[key], kinds)
        except (ValueError, TypeError, argparse.ArgumentTypeError) as error:
            written = repr(entry.typed) if isinstance(entry.typed, str) else "this"
            raise UsageError(f"{entry.place}: {written} is not a valid value for {key} ({error}).") from error
    os.environ.update({str(key): str(value) for key, value in (variables or {}).items()})
    return options


def _text(path: Path) -> str:
    text = ""
    try:
        for piece in read_pieces(path):
            if len(text := text + piece) > _MAX_CHARACTERS:
                raise UsageError(f"--config {path} is over 1 MiB, which is the limit. Data goes into --train_file.")
    except OSError as error:
        raise UsageError(f"--config {path} cannot be read: {error}") from error
    return text


def _convert(entry: Entry, action: argparse.Action, kinds: Collection[Any]) -> Any:
    def read(typed: Any) -> Any:
        if not isinstance(typed, str):
            raise TypeError("put text that starts with a bracket or a brace in quotes")
        return action.type(typed) if callable(action.type) else typed

    if entry.value is False and action.dest.endswith("_strategy"):
        return "no"
    if action.nargs == "+":
        return [read(part) for part in (entry.typed if isinstance(entry.typed, list) else [entry.typed])]
    return entry.value if type(entry.value) in {bool, dict, list} & set(kinds) else read(entry.typed)
