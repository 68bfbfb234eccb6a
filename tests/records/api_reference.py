"""docs/api.md, from the docstrings of the names that the packages export and the manual shows."""

import inspect
import re
from dataclasses import is_dataclass
from itertools import groupby
from pkgutil import resolve_name

from transformers import TrainingArguments

from tests.processes import ROOT
from tests.records import public_names
from tests.records.option_reference import as_markdown
from trl_ext.options.defaults import Options
from trl_ext.shipped import RECIPES

PATH = ROOT / "docs" / "api.md"
_INTRODUCTION = """# API reference

Generated from the docstrings by `make records`. Each heading names the module to import from. The trainers also have
the methods of the TRL or transformers trainer that they extend, such as `train`, `evaluate` and `save_model`.
A method that several classes share stands under the first. The configs are in the [option reference](options.md)."""
_OF_RECIPES = """For a [copy of a recipe](own_recipe.md). Each path starts with `trl_ext.`, and the fields of the
dataclasses are [options](options.md)."""


def generate():
    exported = public_names.exported()
    parents = [base for base in exported.values() if any(_extends(each, base) for each in exported.values())]
    parts, described = [_INTRODUCTION], set()
    for module, paths in groupby(exported, lambda path: path.rpartition(".")[0]):
        parts.append(f"## {module}")
        for path in sorted(paths, key=lambda path: exported[path] not in parents):  # methods stand under the base class
            name, value = path.rpartition(".")[2], exported[path]
            if _extends(value, TrainingArguments):
                continue
            bases = [f"Extends `{each.__name__}`." for each in parents if _extends(value, each)]
            parts += [f"### {name}", *_entry(f"`{name}{_arguments(value)}`", value, *bases)]
            entries = (_entry(f"**`.{key}{_arguments(each)}`**", each) for key, each in _new_members(value, described))
            methods = ["- " + "\n".join(entry).replace("\n", "\n  ") for entry in entries]
            parts += ["Its methods and properties:", "\n".join(methods)] if methods else []
    return (
        "\n\n".join([*parts, "## What recipes import", _OF_RECIPES, "\n".join(_recipe_imports(exported.values()))])
        + "\n"
    )


def _entry(signature, value, *remarks):
    """The signature runs into the description, and what it takes and gives is one list."""
    blocks = list(_paragraphs(value))
    items = [block for block in blocks if block.startswith("- ")]
    text = " ".join([signature, *remarks, *(block for block in blocks if block not in items)])
    return [text, "\n".join(items)] if items else [text]


def _arguments(value):
    called = public_names.constructor(value) if inspect.isclass(value) else value
    return public_names.parameters(called) if callable(called) else ""


def _new_members(value, described):
    """A method that several classes share is described once."""
    for key, member in public_names.members(value) if inspect.isclass(value) else ():
        if (documented := (key, inspect.getdoc(member))) not in described:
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
            texts = [block for block in _paragraphs(value) if not block.startswith("- ")]
            assert texts, f"{path} needs a docstring."
            texts += [f"Extends `{base.__name__}`." for base in classes if _extends(value, base)]
            for key, member in public_names.members(value) if is_dataclass(value) else ():
                if key in vars(value):
                    texts += [f"**`.{key}{_arguments(member)}`**", *_paragraphs(member)]
            yield f"- `{short}{arguments}`: {' '.join(texts)}"


def _extends(value, base):
    return inspect.isclass(value) and base in value.__mro__[1:]


def _paragraphs(value):
    for block in filter(None, (inspect.getdoc(value) or "").split("\n\n")):
        heading, _, body = block.partition(":\n")
        if heading in ("Args", "Attributes"):
            entries = re.findall(r"^    (\S+): (.*(?:\n {8}.*)*)", body, re.MULTILINE)
            yield "\n".join(f"- `{name}`: {_line(text)}" for name, text in entries)
        elif heading in ("Returns", "Raises"):
            yield f"- *{heading}:* {_line(body)}"
        else:
            yield _line(block)


def _line(text):
    return re.sub(r"docs/(\w+\.md)", r"[\1](\1)", as_markdown(" ".join(text.split())))
