"""`trl-ext check` on a plan. It runs as a child process, which gives the model's memory back when it ends."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from trl_ext.errors import UsageError, worded_for_form
from trl_ext.webui.form.config_files import write_config
from trl_ext.webui.form.plan import Plan
from trl_ext.webui.form.probes import check_options
from trl_ext.webui.monitor.logs import as_on_terminal, last_error
from trl_ext.webui.monitor.processes import child_environment

_MOST_SECONDS = 1800


def run_check(plan: Plan) -> dict[str, Any]:
    """Its table's title, header and rows, its warnings, and all that it printed."""
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder) / "check.yaml"
        config.write_text(write_config(check_options(plan)), encoding="utf-8")
        try:
            result = subprocess.run(
                [sys.executable, "-P", "-m", "trl_ext.cli", "check", "--config", str(config)],
                env=child_environment(),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_MOST_SECONDS,
            )
        except subprocess.TimeoutExpired as error:
            raise UsageError("The check took half an hour, and was ended. Run trl-ext check in a terminal.") from error
    printed = as_on_terminal(result.stdout)
    if result.returncode:
        errors = as_on_terminal(result.stderr)
        raise UsageError(f"The check failed: {last_error(errors) or errors[-2000:]}")
    lines = [line.strip() for line in printed.splitlines()]
    header, rows = _cells(lines, "┃"), _cells(lines, "│")
    return {
        "title": next((line for line in lines if line.startswith("Mean reward")), ""),
        "header": [" ".join(parts).strip() for parts in zip(*header, strict=True)],
        "rows": rows,
        "warnings": [worded_for_form(each) for each in re.findall(r"^warning: (.*)", printed, re.MULTILINE)],
        "output": printed,
    }


def _cells(lines: list[str], edge: str) -> list[list[str]]:
    return [[cell.strip() for cell in line.split(edge)[1:-1]] for line in lines if line.startswith(edge)]
