"""A tiny model and a file of rows for the recipes, and running a recipe's `main` in this process."""

import json
import runpy
import sys
from unittest.mock import patch

from tests import processes, tiny

QUICK = ["--max_steps", "2", "--max_completion_length", "6", "--bf16", "false", "--report_to", "none"]


def inputs(folder, kind="t5", rows=40, chat=False):
    """The flags that name them."""
    documents = tiny.prompts(rows).rename_column("prompt", "document")
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in documents))
    model = tiny.saved(folder / kind, tiny.model(kind), chat=chat)
    return ["--model_name_or_path", model, "--train_file", str(folder / "rows.jsonl")]


def call(script, *flags):
    with patch.object(sys, "argv", [script, *map(str, flags)]):
        runpy.run_path(str(processes.ROOT / script))["main"]()


def report(folder):
    return json.loads((folder / "report.json").read_text())
