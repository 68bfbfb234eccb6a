"""docs/options.md, from the dataclasses that each recipe parses."""

import re
from itertools import groupby

import trl_ext
from tests.processes import ROOT
from trl_ext.commands.table import TRAINING
from trl_ext.options.help import as_typed, describe

PATH = ROOT / "docs" / "options.md"
_INTRODUCTION = """# Option reference

Generated from the config dataclasses by `make records`. Each option is a flag (`--kl_coef 0.01`) and a key of a
`--config` file; those of `PPOConfig`, `SlateQConfig` and `RerankConfig`, with the text and run options below them, are
also their arguments in Python. A blank default means unset. What you leave
unset, a trainer may [choose for the job](recipes.md#defaults).

The options that come from TRL and transformers are not repeated here. `trl-ext COMMAND --help` names those
that work, and `--help WORD` explains those with WORD in their name. The others are refused, with the reason. The
[commands that do not train](cli.md) take some of these options and a few of their own, which their `--help` lists."""


def generate():
    commands, groups = [], {}
    for name, command in TRAINING.items():
        script, links = command.load(), []
        for options in script["OPTIONS"]:
            own = (one for one in describe(options, {}) if not one.is_inherited)
            for owner, of_owner in groupby(own, lambda one: one.owner):
                groups[owner] = groups.get(owner, {}) | {one.name: one for one in of_owner}
                links.append(f"[{_heading(owner)}](#{_heading(owner).lower().replace(' ', '-')})")
        defaults = _listed(f"{key}={as_typed(value)}" for key, value in script["DEFAULTS"].items())
        follow = "; more follow the model or the data" * ("adapt_defaults" in script)
        commands.append((f"`{name}`", "; ".join(links), defaults + follow))
    parts = [_INTRODUCTION, "## Recipes", _table(("`trl-ext`", "takes", "its own defaults"), commands), "## Options"]
    for owner in sorted(groups, key=lambda owner: owner.__name__ not in trl_ext.__all__):
        rows = [
            (f"`{one.name}`", one.default and f"`{one.default}`", as_markdown(one.help))
            for one in groups[owner].values()
        ]
        parts += [f"### {_heading(owner)}", _table(("option", "default", "meaning"), rows)]
    return "\n\n".join(parts) + "\n"


def _heading(owner):
    """Of these classes, users name only the trainers' configs."""
    name = owner.__name__
    return name if name in trl_ext.__all__ else re.sub(r"\B[A-Z]", r" \g<0>", name.lstrip("_")).capitalize()


def _listed(names):
    return ", ".join(f"`{name}`" for name in names)


def as_markdown(text):
    return re.sub(r"(`[^`]*`)|[<*]", lambda found: found[1] or f"\\{found[0]}", text)


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)
