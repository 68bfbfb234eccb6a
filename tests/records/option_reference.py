"""docs/options.md, from the dataclasses that each recipe parses."""

import re
from collections import Counter
from itertools import groupby, pairwise

import trl_ext
from tests.processes import ROOT
from trl_ext.commands.table import TRAINING
from trl_ext.options.help import as_typed, describe

PATH = ROOT / "docs" / "options.md"
_INTRODUCTION = """# Option reference

Generated from the config dataclasses by `make records`. Each option is a flag (`--kl_coef 0.01`) and a key of a
`--config` file. Those of `PPOConfig`, `SlateQConfig` and `RerankConfig` are also their arguments in Python.
A blank default means unset. A trainer may [choose for the job](recipes.md#defaults) what you leave unset.

`trl-ext COMMAND --help` also names the options of TRL and transformers that work here, and `--help WORD` explains those
with WORD in their name. The [commands that do not train](cli.md) list theirs in the same way."""


def generate():
    scripts = {name: command.load() for name, command in TRAINING.items()}
    groups, bases, taken = {}, {}, {name: [] for name in scripts}
    for name, script in scripts.items():
        for options in script["OPTIONS"]:
            chain = _by_owner(options)
            for owner, group in chain.items():
                groups[owner] = groups.get(owner, {}) | {one.name: one for one in group}
            bases |= dict(pairwise(chain))
            taken[name].append(next(iter(chain)))
    parts = [_INTRODUCTION, "## Recipes", *_recipes(scripts, taken), "## Options"]
    for owner in sorted(groups, key=lambda owner: owner.__name__ not in trl_ext.__all__):
        rows = [
            (f"`{one.name}`", one.default and f"`{one.default}`", as_markdown(one.help))
            for one in groups[owner].values()
        ]
        parts.append(f"### {_heading(owner)}")
        parts += [f"Includes {_link(bases[owner])}."] if owner in bases else []
        parts.append(_table(("option", "default", "meaning"), rows))
    return "\n\n".join(parts) + "\n"


def _by_owner(options):
    """The options of a class, and then of each of its bases. A private base has no heading of its own."""
    own = (one for one in describe(options, {}) if not one.is_inherited)
    grouped = groupby(own, lambda one: options if one.owner.__name__.startswith("_") else one.owner)
    return {owner: list(group) for owner, group in grouped}


def _recipes(scripts, taken):
    """What each takes, and its defaults. A default that most of them have stands once."""
    defaults = {
        name: [f"{key}={as_typed(value)}" for key, value in script["DEFAULTS"].items()]
        for name, script in scripts.items()
    }
    counts = Counter(default for own in defaults.values() for default in own)
    common, by_exceptions = [default for default, count in counts.items() if count > len(scripts) * 2 / 3], {}
    for default in common:
        exceptions = _listed(name for name in scripts if default not in defaults[name])
        by_exceptions.setdefault(exceptions and f" (but not {exceptions})", []).append(default)
    shared = "; ".join(_listed(group) + exceptions for exceptions, group in sorted(by_exceptions.items()))
    rows = [
        (f"`{name}`", "; ".join(map(_link, taken[name])), _listed(each for each in own if each not in common))
        for name, own in defaults.items()
    ]
    yield f"All recipes have the defaults {shared}. More follow the model or the data."
    yield _table(("`trl-ext`", "takes", "its own defaults"), rows)


def _link(owner):
    return f"[{_heading(owner)}](#{_heading(owner).lower().replace(' ', '-')})"


def _heading(owner):
    """Of these classes, users name only the trainers' configs."""
    name = owner.__name__
    return name if name in trl_ext.__all__ else re.sub(r"\B[A-Z]", r" \g<0>", name).capitalize()


def _listed(names):
    return ", ".join(f"`{name}`" for name in names)


def as_markdown(text):
    return re.sub(r"(`[^`]*`)|[<*]", lambda found: found[1] or f"\\{found[0]}", text)


def _table(header, rows):
    head, *body = ("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in (header, *rows))
    return "\n".join([head, "|---" * len(header) + "|", *body])
