"""What users' programs may rely on, one promise a line."""

import ast
import inspect
import pkgutil
from functools import cached_property
from importlib import import_module

from transformers import TrainingArguments

import trl_ext
from tests.processes import ROOT
from trl_ext.commands.table import COMMANDS, TOOLS
from trl_ext.scripts.option_help import describe
from trl_ext.shipped import ACCELERATE_CONFIGS, RECIPE_CONFIGS, RECIPES

PATH = ROOT / "tests" / "records" / "public_names.txt"
# Methods that the package's own modules call, and that are not for users.
_INTERNAL = {
    "Examiner": {"check", "metric_names", "score_rows", "summarize"},
    "Ranker": {"check_inputs", "mark_trainable", "score", "trains_backbone", "without_dropout"},
    "RunOptions": {"portable_options", "stored_options"},
}


def generate():
    return "".join(f"{line}\n" for line in sorted({*_exported(), *_used_by_recipes(), *_command_line()}))


def _exported():
    homes = [each.name for each in pkgutil.iter_modules(trl_ext.__path__, "trl_ext.") if "._" not in each.name]
    described = set()
    for module in map(import_module, ["trl_ext", *homes]):
        for name in getattr(module, "__all__", ()):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path
            if id(value) not in described:
                described.add(id(value))
                yield from _members(path, value)


def _used_by_recipes():
    """A recipe that was copied out has to go on working."""
    for recipe in RECIPES.glob("*.py"):
        for node in ast.walk(ast.parse(recipe.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("trl_ext"):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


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


def _members(path, value):
    if inspect.isfunction(value):
        yield path + _parameters(value)
    if not inspect.isclass(value):
        return
    if is_config := issubclass(value, TrainingArguments):
        yield from (f"{path}.{one.name} = {one.default}".strip() for one in describe(value, {}) if not one.is_inherited)
    ours = [base for base in value.__mro__ if base.__module__.startswith("trl_ext")]
    theirs = {name for base in value.__mro__ if base not in ours for name in vars(base)} - {"from_pretrained"}
    for name in {name for base in ours for name in vars(base).keys() - _INTERNAL.get(base.__name__, set())}:
        member = inspect.getattr_static(value, name)
        is_added = not name.startswith("_") and name not in theirs
        if name == "__init__" and inspect.isfunction(member) and member.__module__ != "typing" and not is_config:
            yield path + _parameters(member)
        elif is_added and isinstance(member, property | cached_property):
            yield f"{path}.{name}"
        elif is_added and inspect.isroutine(member):
            yield f"{path}.{name}{_parameters(getattr(value, name))}"
    if fields := getattr(value, "_fields", None):
        yield f"{path}({', '.join(fields)})"


def _parameters(function):
    """Without annotations, which may change freely. A default that is no plain value shows as `...`."""

    def bare(one):
        is_plain = one.default is one.empty or isinstance(one.default, str | int | float | tuple | None)
        return one.replace(annotation=one.empty, default=one.default if is_plain else ...)

    given = [bare(one) for one in inspect.signature(function).parameters.values() if one.name != "self"]
    return str(inspect.Signature(given)).replace("=Ellipsis", "=...")
