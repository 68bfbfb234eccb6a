"""What users' programs may rely on, one promise a line: the names that the user documents show.

Those documents are the README, the manual, the examples and the shipped recipes. Options and flags need no filter,
since docs/options.md and `--help` are generated from all of them.
"""

import ast
import inspect
import pkgutil
import re
from dataclasses import fields, is_dataclass
from functools import cache, cached_property
from importlib import import_module

from transformers import TrainingArguments

import trl_ext
from tests.processes import ROOT
from trl_ext.commands.table import COMMANDS, TOOLS
from trl_ext.options.help import describe
from trl_ext.shipped import ACCELERATE_CONFIGS, RECIPE_CONFIGS, RECIPES

PATH = ROOT / "tests" / "records" / "public_names.txt"
# The architecture page is for contributors, and shows private names. The API reference follows from these.
_LEFT_OUT = ("architecture.md", "api.md")
_PAGES = [ROOT / "README.md", *(page for page in (ROOT / "docs").glob("*.md") if page.name not in _LEFT_OUT)]
_SCRIPTS = [*(ROOT / "examples").glob("*.py"), *RECIPES.glob("*.py")]
# A saved ranker holds a loader, which imports from the package as a user's script does.
_SAVED_LOADERS = [*(ROOT / "tests" / "fixtures").rglob("modeling_*.py")]


def generate():
    lines = {*imported(), *_command_line()}
    for path, value in exported().items():
        lines |= {path, *_promises(path, value)}
    return "".join(f"{line}\n" for line in sorted(lines))


def imported():
    """The path of each name that a document or a saved model imports."""
    yield from imported_by([*_SCRIPTS, *_SAVED_LOADERS])
    for page in _PAGES:
        for source in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
            yield from _imports(source)


def imported_by(scripts):
    return (path for script in scripts for path in _imports(script.read_text(encoding="utf-8")))


def _imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("trl_ext"):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def exported():
    """The classes and functions in an `__all__` that a document shows with their package, each under one path."""
    homes = [each.name for each in pkgutil.iter_modules(trl_ext.__path__, "trl_ext.") if "._" not in each.name]
    imports, found = set(imported()), {}
    for module in map(import_module, ["trl_ext", *homes]):
        for name in getattr(module, "__all__", ()):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            # A function counts only where it is called, since an option's value may have the same name.
            mention = rf"\b{name}\b" if inspect.isclass(value) else rf"\b{name}\("
            is_shown = path in imports or _showing(mention) & _showing(re.escape(module.__name__))
            if is_shown and value not in found.values():
                found[path] = value
    return found


def members(cls):
    """The methods and properties that we add to a class, if a document shows them and names the class too."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("trl_ext")]
    theirs = {name for base in cls.__mro__ if base not in ours for name in vars(base)} - {"from_pretrained"}
    documents = _showing(rf"\b{cls.__name__}\b")
    for name in sorted({name for base in ours for name in vars(base) if not name.startswith("_")} - theirs):
        member = inspect.getattr_static(cls, name)
        is_code = inspect.isroutine(member) or isinstance(member, property | cached_property)
        if is_code and documents & _showing(rf"\.{name}\b|\b{name}\(|`{name}`"):
            yield name, getattr(cls, name)


def constructor(cls):
    """None for a class that has none of ours, and for a trainer's config, whose fields are options."""
    is_ours = inspect.isfunction(cls.__init__) and cls.__init__.__module__.startswith("trl_ext")
    return cls.__init__ if is_ours and not issubclass(cls, TrainingArguments) else None


@cache
def _code():
    """The code in each document: all of a script, and a page's blocks and spans."""
    code = {script: script.read_text(encoding="utf-8") for script in _SCRIPTS}
    for page in _PAGES:
        code[page] = "\n".join(re.findall(r"```.*?```|`[^`]+`", page.read_text(encoding="utf-8"), re.DOTALL))
    return code


def _showing(pattern):
    return {document for document, code in _code().items() if re.search(pattern, code)}


def _command_line():
    yield from (f"trl-ext --config {path.stem}" for path in RECIPE_CONFIGS.glob("*.yaml"))
    yield from (f"trl-ext launch --config_file {path.stem}" for path in ACCELERATE_CONFIGS.glob("*.yaml"))
    for name, command in COMMANDS.items():
        yield f"trl-ext {name}"
        script = {} if name in TOOLS else command.load()
        left_out = () if command.is_recipe else script.get("TRAINING_ONLY", ())
        for options in script.get("OPTIONS", ()):
            if options.__name__ in trl_ext.__all__:  # its fields are recorded once
                yield f"trl-ext {name} takes {options.__name__}"
            else:
                own = {one.name for one in describe(options, {}) if not one.is_inherited}
                yield from (f"trl-ext {name} --{flag}" for flag in own - set(left_out))


def _promises(path, value):
    if inspect.isfunction(value):
        yield path + parameters(value)
        yield from (f"{path}().{name}" for name in _result_fields(value))
        return
    if issubclass(value, TrainingArguments):
        yield from (f"{path}.{one.name} = {one.default}".strip() for one in describe(value, {}) if not one.is_inherited)
    if init := constructor(value):
        yield path + parameters(init)
    for name, member in members(value):
        yield f"{path}.{name}{parameters(member) if callable(member) else ''}"


def _result_fields(function):
    """The fields that a document reads from a function's result, whose class it need not name."""
    result, documents = inspect.signature(function).return_annotation, _showing(rf"\b{function.__name__}\(")
    names = [field.name for field in fields(result)] if is_dataclass(result) else []
    return [name for name in names if documents & _showing(rf"\.{name}\b")]


def parameters(function):
    """Without annotations, which may change freely. A default that is no plain value shows as `...`."""

    def bare(one):
        is_plain = one.default is one.empty or isinstance(one.default, str | int | float | tuple | None)
        return one.replace(annotation=one.empty, default=one.default if is_plain else ...)

    given = [bare(one) for one in inspect.signature(function).parameters.values() if one.name != "self"]
    return str(inspect.Signature(given)).replace("=Ellipsis", "=...")
