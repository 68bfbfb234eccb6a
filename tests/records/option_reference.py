"""docs/options.md, from the dataclasses that each command parses."""

import re
from itertools import groupby

import trl_ext
from tests.processes import ROOT
from trl_ext.commands.table import TRAINING, WITH_A_MODEL
from trl_ext.options.help import as_typed, describe
from trl_ext.options.rules import unsupported_options

PATH = ROOT / "docs" / "options.md"
_INTRODUCTION = """# Option reference

Generated from the config dataclasses by `make records`. Each option is a flag (`--kl_coef 0.01`) and a key of a
`--config` file; those of `PPOConfig`, `SlateQConfig` and `RerankConfig`, with the text and run options below them, are
also their arguments in Python. A blank default means unset.

The options that come from TRL and transformers are not repeated here. `trl-ext COMMAND --help` names them, and
`--help WORD` explains those with WORD in their name. The [tools](cli.md) `launch`, `copy`, `webui` and `env` have only
a few flags, which their `--help` lists."""


def generate():
    commands, groups, refusals = [], {}, {}
    for name, command in (TRAINING | WITH_A_MODEL).items():
        script = command.load()
        left_out, links = () if command.is_recipe else script.get("TRAINING_ONLY", ()), []
        for options in script["OPTIONS"]:
            described = describe(options, {})
            for owner, of_owner in groupby((one for one in described if not one.is_inherited), lambda one: one.owner):
                groups[owner] = groups.get(owner, {}) | (own := {one.name: one for one in of_owner})
                taken = [key for key in own if key not in left_out]
                link = f"[{_heading(owner)}](#{_heading(owner).lower().replace(' ', '-')})"
                links += [link if len(taken) == len(own) else f"{link} ({_listed(taken)})"] * bool(taken)
            if refused := unsupported_options(options):
                refusals[options.__name__] = refused
        commands += [f"### trl-ext {name}", f"Takes: {'; '.join(links)}."]
        if defaults := script.get("DEFAULTS"):
            listed = _listed(f"{key}={as_typed(value)}" for key, value in defaults.items())
            follow = " Some more follow the model or the data." * ("adapt_defaults" in script)
            commands.append(f"Its own defaults: {listed}.{follow}")
    parts = [_INTRODUCTION, "## Commands", *commands, "## Options"]
    for owner in sorted(groups, key=lambda owner: owner.__name__ not in trl_ext.__all__):
        rows = [
            (f"`{one.name}`", one.default and f"`{one.default}`", as_markdown(one.help))
            for one in groups[owner].values()
        ]
        parts += [f"### {_heading(owner)}", _table(("option", "default", "meaning"), rows)]
    parts.append("## Inherited options that are refused")
    for name, refused in refusals.items():
        reasons = dict.fromkeys(refused.values())
        rows = [(_listed(key for key in refused if refused[key] == reason), as_markdown(reason)) for reason in reasons]
        parts.append(_table((f"in `{name}`", "because"), rows))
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
