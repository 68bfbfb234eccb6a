"""docs/api.md, from the docstrings of the names that the packages export and the manual shows."""

import inspect
import re
from collections import Counter
from dataclasses import is_dataclass
from itertools import groupby
from pkgutil import resolve_name
from typing import Protocol

from transformers import TrainingArguments

from tests.processes import ROOT
from tests.records import public_names
from tests.records.option_reference import as_markdown
from trl_ext.options.defaults import Options
from trl_ext.shipped import RECIPES

PATH = ROOT / "docs" / "api.md"
_INTRODUCTION = """# API reference

Generated from the docstrings by `make records`. Each heading names the module to import from. A class also has the
methods of the one that it extends, and a method that several classes share stands under the first. The trainers extend
those of TRL or transformers, and their configs are in the [option reference](options.md)."""
_OF_RECIPES = """For a [copy of a recipe](own_recipe.md). Each path starts with `trl_ext.`, and the fields of the
dataclasses are [options](options.md)."""
_SHORT_ITEM = 40  # characters; it is quicker read again than looked up
# Public by the rule of `public_names`, though only trainers and a saved ranker's loader call them.
_NOT_FOR_USERS = ("RankerConfig", "Examiner.check", "InterestEvolution.state_dict", "InterestEvolution.load_state_dict")


def generate():
    exported, parts, described = public_names.exported(), [_INTRODUCTION], set()
    for module, paths in groupby(exported, lambda path: path.rpartition(".")[0]):
        values = [exported[path] for path in paths if not _extends(exported[path], TrainingArguments)]
        parts += [f"## {module}", *_section(values, described)]
    parts += ["## What recipes import", _OF_RECIPES, "\n".join(_recipe_imports(exported.values()))]
    return "\n\n".join(parts) + "\n"


def _section(values, described):
    """One module's classes and functions. Bases come first, since their methods stand under them."""
    values = [value for value in values if value.__name__ not in _NOT_FOR_USERS]
    bases = {value: [base for base in values if _extends(value, base)] for value in values}
    values.sort(key=lambda value: not any(value in each for each in bases.values()))
    members = {value: list(_new_members(value, bases[value], described)) for value in values}
    shared = _shared_parameters(values)
    if shared:
        yield from ("Unless an entry says otherwise:", "\n".join(shared))
    for value in values:
        nearest = [base for base in bases[value] if not any(_extends(other, base) for other in bases[value])]
        opening = [f"`{value.__name__}{_arguments(value)}`", *(f"Extends `{base.__name__}`." for base in nearest)]
        text, items = _entry(" ".join(opening), value)
        items = [item for item in items if item not in shared]
        for key, member in members[value]:
            summary, details = _entry(f"**`.{key}{_arguments(member)}`**", member)
            items.append("\n  ".join([f"- {summary}", *details]))
        yield from filter(None, (f"### {value.__name__}", text, "\n".join(items)))


def _entry(opening, value):
    """The signature runs into the description. What it takes and gives are the items of a list."""
    lines = list(_lines(value))
    items = [line for line in lines if line.startswith("- ")]
    return " ".join([opening, *(line for line in lines if line not in items)]), items


def _shared_parameters(values):
    """The items that several of `values` have word for word. Of two for one parameter, the commoner."""
    counts, shared = Counter(line for value in values for line in _lines(value) if line.startswith("- `")), {}
    for item, count in counts.most_common():
        if count > 1 and len(item) > _SHORT_ITEM:
            shared.setdefault(item.partition(":")[0], item)
    return list(shared.values())


def _arguments(value):
    called = public_names.constructor(value) if inspect.isclass(value) else value
    return public_names.parameters(called) if callable(called) else ""


def _new_members(value, bases, described):
    """A method is described once: not again where it is overridden, or where another class shares it."""
    for key, member in public_names.members(value) if inspect.isclass(value) else ():
        is_inherited = any(key in dict(public_names.members(base)) for base in bases)
        documented = (key, inspect.getdoc(member))
        if not (is_inherited or documented in described or f"{value.__name__}.{key}" in _NOT_FOR_USERS):
            described.add(documented)
            yield key, member


def _recipe_imports(described):
    found = {path: resolve_name(path) for path in sorted(public_names.imported_by(RECIPES.glob("*.py")))}
    classes = [value for value in found.values() if inspect.isclass(value)]
    for path, value in found.items():
        short = path.removeprefix("trl_ext.")
        if isinstance(value, dict):
            yield f"- `{short}`: defaults for {', '.join(f'`{name}`' for name in value)}."
        elif value == Options:
            yield f"- `{short}`: the type of a dictionary of options, by name."
        elif value not in described:
            arguments = "" if is_dataclass(value) or inspect.ismodule(value) else _arguments(value)
            texts = [line for line in _lines(value) if not line.startswith("- ")]
            assert texts, f"{path} needs a docstring."
            texts += [f"Extends `{base.__name__}`." for base in classes if _extends(value, base)]
            for key, member in public_names.members(value) if is_dataclass(value) else ():
                if key in vars(value):
                    texts += [f"**`.{key}{_arguments(member)}`**", *_lines(member)]
            yield f"- `{short}{arguments}`: {' '.join(texts)}"


def _extends(value, base):
    """A class extends a protocol of its own file by having the methods."""
    if not inspect.isclass(value) or value is base:
        return False
    if Protocol in getattr(base, "__bases__", ()) and base.__module__ == value.__module__:
        return all(hasattr(value, name) for name in vars(base) if not name.startswith("_"))
    return base in value.__mro__


def _lines(value):
    for block in filter(None, (inspect.getdoc(value) or "").split("\n\n")):
        heading, _, body = block.partition(":\n")
        if heading in ("Args", "Attributes"):
            entries = re.findall(r"^    (\S+): (.*(?:\n {8}.*)*)", body, re.MULTILINE)
            yield from (f"- `{name}`: {_line(text)}" for name, text in entries)
        elif heading in ("Returns", "Raises"):
            yield f"- *{heading}:* {_line(body)}"
        else:
            yield _line(block)


def _line(text):
    return re.sub(r"docs/(\w+\.md)", r"[\1](\1)", as_markdown(" ".join(text.split())))
