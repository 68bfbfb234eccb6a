"""docs/api.md, from the docstrings of the names that the packages export and the manual shows."""

import inspect
import re
from itertools import groupby

from transformers import TrainingArguments

from tests.processes import ROOT
from tests.records import public_names
from tests.records.option_reference import as_markdown

PATH = ROOT / "docs" / "api.md"
_INTRODUCTION = """# API reference

Generated from the docstrings by `make records`. Each heading names the module to import from. The trainers also have
the methods of the TRL or transformers trainer that they extend, such as `train`, `evaluate` and `save_model`."""


def generate():
    exported = public_names.exported()
    parents = [base for base in exported.values() if any(_extends(each, base) for each in exported.values())]
    parts, described = [_INTRODUCTION], set()
    for module, paths in groupby(exported, lambda path: path.rpartition(".")[0]):
        parts.append(f"## {module}")
        for path in sorted(paths, key=lambda path: exported[path] not in parents):  # methods stand under the base class
            name, value = path.rpartition(".")[2], exported[path]
            parts.append(f"### {name}")
            if _extends(value, TrainingArguments):
                parts.append(f"Its arguments are in the [option reference](options.md#{name.lower()}).")
                continue
            bases = [f"`{each.__name__}`" for each in parents if _extends(value, each)]
            called = public_names.constructor(value) if inspect.isclass(value) else value
            opening = [f"`{name}{public_names.parameters(called)}`"] if called else []
            parts += [*opening, *(f"Extends {base}." for base in bases), *_paragraphs(value)]
            for key, member in public_names.members(value) if inspect.isclass(value) else ():
                if (documented := (key, inspect.getdoc(member))) not in described or not bases:
                    described.add(documented)
                    arguments = public_names.parameters(member) if callable(member) else ""
                    parts += [f"**`{name}.{key}{arguments}`**", *_paragraphs(member)]
    return "\n\n".join(parts) + "\n"


def _extends(value, base):
    return inspect.isclass(value) and base in value.__mro__[1:]


def _paragraphs(value):
    for block in filter(None, (inspect.getdoc(value) or "").split("\n\n")):
        heading, _, body = block.partition(":\n")
        if heading in ("Args", "Attributes"):
            entries = re.findall(r"^    (\S+): (.*(?:\n {8}.*)*)", body, re.MULTILINE)
            yield "\n".join(f"- `{name}`: {_line(text)}" for name, text in entries)
        elif heading in ("Returns", "Raises"):
            yield f"*{heading}:* {_line(body)}"
        else:
            yield _line(block)


def _line(text):
    return re.sub(r"docs/(\w+\.md)", r"[\1](\1)", as_markdown(" ".join(text.split())))
