"""A plan as a command, for bash or PowerShell."""

import json
import re
import shlex
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from trl_ext.shipped import RECIPES
from trl_ext.webui.form.fields import Field
from trl_ext.webui.form.plan import Plan

Line = list[str]
"""Arguments that are shown together, such as a flag and its value."""

CONFIG_NAME = "config.yaml"


def quote_for_powershell(word: str) -> str:
    if re.fullmatch(r"(--|[A-Za-z_/])[A-Za-z0-9_/-]+|[A-Za-z_/][A-Za-z0-9_./-]*|0|[1-9][0-9]{0,8}", word):
        return word
    return "'" + re.sub("['‘’‚‛]", r"\g<0>\g<0>", word) + "'"  # it takes typographic quotes for plain ones


_SHELLS = {"bash": (shlex.quote, "\\"), "powershell": (quote_for_powershell, "`")}


def write_command(lines: Sequence[Line], shell: str) -> str:
    quote, continuation = _SHELLS[shell]
    return f" {continuation}\n  ".join(" ".join(map(quote, line)) for line in lines)


def launch_lines(plan: Plan, is_portable: bool) -> tuple[list[Line], list[str]]:
    """The `accelerate launch` command, and notes on it. A portable one is for the root of any checkout."""
    root = RECIPES.parent
    is_relative = is_portable or Path.cwd().resolve() == root.resolve()

    def place(path: Path) -> str:
        return path.relative_to(root).as_posix() if is_relative else str(path)

    launcher = ["accelerate", "launch", "--config_file", place(plan.launch.path), *plan.launch.flags]
    lines, notes = [launcher, [place(plan.recipe.script)]], []
    flags = {name: _flag(plan.recipe.fields[name], value) for name, value in plan.changed.items()}
    if unsayable := [name for name, flag in flags.items() if not flag]:
        lines.append(["--config", CONFIG_NAME])
        notes.append(f"No flag can carry this value of {', '.join(unsayable)}. Save the YAML as {CONFIG_NAME} first.")
    else:
        lines += flags.values()
    if plan.launch.num_machines > 1:
        notes.append("Run it on each machine, adding --machine_rank and --main_process_ip; see multi_node.slurm.")
    return lines, notes


def _flag(field: Field, value: Any) -> Line:
    """Empty where argparse would read the value as another one."""
    flag = f"--{field.name}"
    if not field.has_flag:
        return []
    if value is None:
        return [flag, "none"] if field.kind in ("integer", "number") else []
    if field.kind == "list" and field.item_type is float:
        return [flag, *(format(Decimal(repr(item)), "f") for item in value)]  # -1e-05 would pass for a flag
    if field.kind == "list":
        return [flag, *value] if value and not any(item.startswith("-") for item in value) else []
    if isinstance(value, dict):
        # transformers turns the strings of a JSON flag into numbers and booleans where it can.
        has_strings = re.search(r': "(true|false|[\d.eE+-]*\d[\d.eE+-]*|nan|inf\w*)"', json.dumps(value), re.IGNORECASE)
        return [] if has_strings else [flag, field.show(value)]
    if isinstance(value, list) or value == "--":
        return []
    text = field.show(value)
    return [f"{flag}={text}"] if text.startswith("-") else [flag, text]
