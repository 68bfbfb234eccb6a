"""Labels as other tools publish them, brought into the columns that `labels.py` reads."""

import json
import re
from contextlib import suppress
from copy import deepcopy
from os.path import commonprefix
from typing import Any

from datasets import Dataset
from trl.data_utils import maybe_convert_to_chatml

from trl_ext.data.headers import respellings
from trl_ext.data.messages import is_message
from trl_ext.errors import UsageError, name_rows, warn_once

Row = dict[str, Any]

OTHER_NAMES = ("conversations", "label", "text")
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"human": "user", "gpt": "assistant"}
# Where a reply may start, the surest first: after a speaker's name, as in HH-RLHF; after a sentence; after a word.
_PROMPT_ENDS = (r".*\n\w+:", r".*(?:[.!?:](?=\s)|[。！？\n])", r".*\S(?=\s)")


def in_our_columns(table: Dataset, columns: tuple[str, ...], source: str) -> dict[int, Row]:
    """The rows by their number. All have the same keys."""
    rows = dict(enumerate(table))
    if "annotations" in table.column_names and all(isinstance(row.get("data"), dict) for row in rows.values()):
        rows = _from_label_studio(rows, columns, source)
    names = set(next(iter(rows.values())))
    renames = {"conversations": "prompt"} if "prompt" not in names else {}
    if "spans" not in names and any(isinstance(_parsed(row.get("label")), list) for row in rows.values()):
        renames["label"], names = "spans", names | {"spans"}  # doccano, and Label Studio's CSV and JSON-MIN
    if "spans" in names and "completion" not in names:
        renames["text"] = "completion"
    return {
        number: _with_chats({renames.get(name, name): cell for name, cell in row.items()})
        for number, row in rows.items()
    }


def shared_prompt(chosen: str, rejected: str) -> str:
    """What two whole transcripts share before the reply. TRL's `extract_prompt` would end it inside a word of that."""
    shared = commonprefix([chosen, rejected])  # noqa: RUF071 (these are no paths)
    return next((found[0] for end in _PROMPT_ENDS if (found := re.match(end, shared, re.DOTALL))), "")


def _from_label_studio(tasks: dict[int, Row], columns: tuple[str, ...], source: str) -> dict[int, Row]:
    """A task has the spans of all its annotators. One that nobody finished is not known to be sound."""
    rows, renames = {}, respellings(list(tasks[0]["data"]), columns, source)
    for number, task in tasks.items():
        if finished := [each for each in task["annotations"] or () if not each.get("was_cancelled")]:
            values = [result.get("value") or {} for each in finished for result in each.get("result") or ()]
            cells = {renames.get(name, name): cell for name, cell in task["data"].items()}
            rows[number] = cells | {"spans": [value for value in values if value.get("start") is not None]}
    if not rows:
        raise UsageError(f"{source} has no task with a finished annotation. Export the project after labelling it.")
    if skipped := sorted(tasks.keys() - rows.keys()):
        warn_once(f"{source}: nobody annotated {name_rows(skipped)} (counting from 0). They are left out.")
    return rows


def _parsed(cell: Any) -> Any:
    """A CSV or a workbook holds a list or a message as JSON text."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell


def _role(message: Row) -> str | None:
    return _ROLES.get(str(message["role"]).strip().casefold())


def _with_chats(row: Row) -> Row:
    """Each cell that holds messages, in JSON text or as ShareGPT writes them, as a chat."""
    for name in row.keys() & {"prompt", "chosen", "rejected", "completion"}:
        cell = deepcopy(_parsed(row[name]))  # TRL converts in place
        messages = maybe_convert_to_chatml({"prompt": cell if isinstance(cell, list) else [cell]})["prompt"]
        if messages and all(is_message(each) and _role(each) for each in messages):
            row[name] = [each | {"role": _role(each)} for each in messages]
    return row
