"""What users call documents each of its parameters, and its result."""

import inspect
import re
from dataclasses import fields, is_dataclass
from pkgutil import resolve_name

import pytest

from tests.records import public_names

PACKAGES = tuple(
    f"trl_ext.{name}"
    for name in ("callbacks", "dialogue", "evaluation", "functional", "ppo", "rewards", "slateq", "verl")
)


def public_callables():
    """Each public function, class and method that takes parameters, by its path."""
    found = {path: resolve_name(path) for path in public_names.imported()} | public_names.exported()
    for path, value in sorted(found.items()):
        if not callable(value) or not value.__module__.startswith(PACKAGES):
            continue
        candidates = {path: value}
        if inspect.isclass(value):
            candidates = {f"{path}.{name}": member for name, member in public_names.members(value)}
            if public_names.constructor(value):
                candidates[path] = value
        for name, each in candidates.items():
            if callable(each) and parameters(each):
                yield pytest.param(each, id=name)


def parameters(value):
    """Without the fields that `option` gave a help text."""
    options = {field.name for field in fields(value) if "help" in field.metadata} if is_dataclass(value) else set()
    function = value.__init__ if inspect.isclass(value) else value
    return [name for name in inspect.signature(function).parameters if name not in {"self", *options}]


def section(value, heading):
    found = re.search(rf"^{heading}:\n((?: +.*\n?)+)", inspect.getdoc(value) or "", re.MULTILINE)
    return found[1] if found else ""


@pytest.mark.parametrize("value", list(public_callables()))
def test_a_public_docstring_has_every_parameter_in_order_and_the_result(value):
    assert re.findall(r"^    \**(\w+): \S", section(value, "Args"), re.MULTILINE) == parameters(value)
    if not inspect.isclass(value) and inspect.signature(value).return_annotation is not None:
        assert section(value, "Returns")
