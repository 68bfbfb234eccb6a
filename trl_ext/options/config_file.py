"""A YAML file of options. Each value means what it would mean as a flag."""

import argparse
import logging
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml

from trl_ext.data.limits import MAX_DEPTH, too_deep
from trl_ext.data.text import read_pieces
from trl_ext.errors import UsageError, check_format_version, did_you_mean
from trl_ext.shipped import RECIPE_CONFIGS, find_shipped

logger = logging.getLogger(__name__)

CONFIG_VERSION = 1
_MAX_CHARACTERS = 2**20
_MAX_ALIASES = 16  # each may double the size of a value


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


def read_config(
    name: str, actions: Mapping[str, argparse.Action], hints: Mapping[str, Any], passed_over: Collection[str] = ()
) -> dict[str, Any]:
    """`name` is a path, or the name of a shipped config. Its `env` goes into the environment, as in TRL."""
    path = find_shipped(name, RECIPE_CONFIGS, "--config")
    entries = _entries(path)
    check_format_version(entries.pop("format_version", (None, 1))[1], CONFIG_VERSION, path)
    _, variables = entries.pop("env", (None, None))
    if not isinstance(variables, dict | None):
        raise UsageError(f"{path}: env must hold lines of `NAME: value`, indented below it.")
    if unused := [key for key in entries if key in passed_over]:
        logger.info("%s: these are options of training, and are passed over: %s.", path, ", ".join(unused))
    options = {}
    for key, (node, value) in entries.items():
        if key in passed_over:
            continue
        place = f"{path}, line {node.start_mark.line + 1}"
        if key not in hints or key not in actions:
            raise UsageError(f'{place}: "{key}" is not an option.{did_you_mean(key, actions)} See --help.')
        kinds = {get_origin(kind) or kind for kind in (hints[key], *get_args(hints[key]))}
        if value is None and type(None) not in kinds:
            raise UsageError(f"{place}: {key} has no value. Give it one, or remove the line.")
        try:
            options[key] = None if value is None else _convert(node, value, actions[key], kinds)
        except (ValueError, TypeError, argparse.ArgumentTypeError) as error:
            raise UsageError(f"{place}: {_written(node)!r} is not a valid value for {key} ({error}).") from error
    os.environ.update({str(key): str(value) for key, value in (variables or {}).items()})
    return options


def _entries(path: Path) -> dict[str, tuple[Any, Any]]:
    """Each key's node, which has the text as it was typed, and the value that YAML makes of it."""
    entries: dict[str, tuple[Any, Any]] = {}
    try:
        loader = Loader(_text(path))
        loader.name = str(path)
        layout = loader.get_single_node()
        if not isinstance(layout, yaml.MappingNode):
            raise UsageError(f"--config {path} must hold lines of `option: value`.")
        for key, node in layout.value:
            if (name := _written(key)) in entries:
                raise UsageError(f'{path}, line {key.start_mark.line + 1}, sets "{name}" twice. Keep one of the lines.')
            entries[name] = node, loader.construct_object(node, deep=True)
    except UsageError:
        raise
    except (OSError, ValueError, yaml.YAMLError) as error:
        hint = "\nIndent with spaces, not tabs." if r"'\t'" in str(error) else ""
        raise UsageError(f"--config {path} cannot be read: {error}{hint}") from error
    return entries


def _text(path: Path) -> str:
    text = ""
    for piece in read_pieces(path):
        # Text that was copied from a web page may have no-break spaces where YAML needs plain ones.
        text += re.sub(r"^\s*(-\s+)?(\w+:\s+)?", lambda layout: layout[0].replace("\xa0", " "), piece)
        if len(text) > _MAX_CHARACTERS:
            raise UsageError(f"--config {path} is over 1 MiB, which is the limit. Data goes into --train_file.")
    return text


def _written(node: yaml.Node) -> str:
    return str(node.value) if isinstance(node, yaml.ScalarNode) else f"a {node.id}"  # type: ignore[attr-defined]


def _convert(node: yaml.Node, value: Any, action: argparse.Action, kinds: Collection[Any]) -> Any:
    """To YAML, `007` is 7 and `no` is False, though the option takes text."""

    def read(part: yaml.Node) -> Any:
        if not isinstance(part, yaml.ScalarNode):
            raise TypeError("put text that starts with a bracket or a brace in quotes")
        return action.type(part.value) if callable(action.type) else part.value

    if value is False and action.dest.endswith("_strategy"):
        return "no"
    if action.nargs == "+":
        return [read(part) for part in (node.value if isinstance(value, list) else [node])]
    return value if isinstance(value, bool | dict | list) and type(value) in kinds else read(node)
