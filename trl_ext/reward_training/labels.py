"""The three kinds of labelled rows, checked, as pairs or as labelled steps."""

import json
import logging
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from datasets import Dataset

from trl_ext.data.files import ROW_COLUMN
from trl_ext.data.messages import cleaned, is_chat
from trl_ext.data.prompts import Prompt
from trl_ext.errors import UsageError, name_rows
from trl_ext.reward_training.layouts import OTHER_NAMES, Row, in_our_columns, shared_prompt
from trl_ext.rewards.passages import document_text
from trl_ext.rewards.sentences import split_sentences, visible_spans

logger = logging.getLogger(__name__)

_PAIRS, _STEPS, _SPANS = "a preference pair", "labelled steps", "error spans"
_KINDS = {_PAIRS: ("chosen", "rejected"), _STEPS: ("completions", "labels"), _SPANS: ("completion", "spans")}
COLUMNS = ("prompt", "document", *(name for names in _KINDS.values() for name in names), "margin", *OTHER_NAMES)


class _BadRow(ValueError):
    """What is wrong with a row, and the way out."""


def read_labels(table: Dataset, source: str) -> Dataset:
    """Pairs as "prompt", "chosen" and "rejected"; the other two kinds as "prompt", "completions" and "labels".

    Steps that were labelled against a document have it as "document", and as their prompt.
    """
    given = in_our_columns(table, COLUMNS, source)
    present = next(iter(given.values())).keys()
    kinds = [kind for kind, names in _KINDS.items() if set(names) <= present]
    if not kinds:
        names = ", ".join(f"{name:.60}" for name in present if name != ROW_COLUMN)
        forms = "; or ".join(f"prompt, {' and '.join(names)} for {kind}" for kind, names in _KINDS.items())
        raise UsageError(f"{source} has no labels (its columns are: {names}). Give it {forms}.")
    readers: dict[str, Callable[[Row], Row]] = {_PAIRS: _pair, _STEPS: _steps, _SPANS: _spans}
    rows: list[Row] = []
    first_kind = None
    for number, cells in given.items():
        try:
            kind = _kind_of(cells, kinds)
            first_kind = first_kind or kind
            if kind != first_kind:
                raise _BadRow(f"it holds {kind}, and row 0 {first_kind}. Put each kind in a file of its own.")
            rows.append(readers[kind](cells) | {ROW_COLUMN: number})
            if isinstance(rows[-1]["prompt"], str) != isinstance(rows[0]["prompt"], str):
                raise _BadRow("of it and row 0, one is a chat and one is text. Give all prompts in one form.")
        except _BadRow as error:
            raise UsageError(f"{source}, row {number} (counting from 0, without the header): {error}") from None
    return Dataset.from_list(_without_ties(rows, source) if first_kind == _PAIRS else rows)


def holds_pairs(labels: Dataset) -> bool:
    return "chosen" in labels.column_names


def holds_documents(labels: Dataset) -> bool:
    return "document" in labels.column_names


def sentences_with_documents(labels: Dataset) -> tuple[list[str], list[str]]:
    """For each step of all rows, its document; and its text."""
    documents = [row["document"] for row in labels for _ in row["completions"]]
    return documents, [step.strip() for steps in labels["completions"] for step in steps]


def only_class(labels: Dataset) -> str | None:
    """Words for the steps of a table that are all labelled alike."""
    classes = set() if holds_pairs(labels) else {label for row in labels["labels"] for label in row}
    if len(classes) != 1:
        return None
    return f"every step of {name_rows(sorted(labels[ROW_COLUMN]))} is {'sound' if True in classes else 'flawed'}"


def _kind_of(cells: Row, kinds: list[str]) -> str:
    filled = [kind for kind in kinds if cells[_KINDS[kind][0]] not in (None, "")]
    if len(filled) > 1:
        raise _BadRow(f"it holds both {filled[0]} and {filled[1]}. Keep the columns of one kind.")
    return filled[0] if filled else kinds[0]


def _prompt(cells: Row) -> Prompt:
    return cleaned(cells["prompt"]) if is_chat(cells.get("prompt")) else _text(cells, "prompt")


def _context(cells: Row) -> Row:
    """What steps are read against: their document if the table has that column, and else their prompt."""
    if "document" not in cells:
        return {"prompt": _prompt(cells)}
    return dict.fromkeys(("prompt", "document"), _text({"document": document_text(cells["document"])}, "document"))


def _text(cells: Row, column: str) -> str:
    cell = cells.get(column)
    if isinstance(cell, int | float) and math.isfinite(cell):
        return str(cell)
    if not isinstance(cell, str) or not cell.strip():
        found = "missing" if cell is None else f"{cell!r:.60}"
        raise _BadRow(f'"{column}" is {found}. Give it text, or remove the row.')
    return cell


def _reply(cells: Row, column: str) -> tuple[Prompt, str]:
    """A reply that is a whole chat brings its own prompt, as in UltraFeedback."""
    if not is_chat(cells[column]):
        return _prompt(cells), _text(cells, column)
    *before, last = cleaned(cells[column])
    if last["role"] != "assistant" or "tool_calls" in last:
        raise _BadRow(f'"{column}" does not end in the words of the assistant. End it with the reply that was judged.')
    if before and not is_chat(cells.get("prompt")):
        return before, last["content"]
    prompt = _prompt(cells)
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}], last["content"]
    return (before if before[: len(prompt)] == prompt else prompt + before), last["content"]


def _list(cells: Row, column: str) -> list[Any]:
    """A CSV or a workbook holds it as JSON text."""
    cell = cells[column]
    if isinstance(cell, str):
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell) if cell.strip() else None
    if not isinstance(cell, list | None):
        raise _BadRow(f'"{column}" is {cell!r:.60}, which is no list. Write one, in JSON.')
    return cell or []


def _prompt_and_replies(cells: Row) -> tuple[Prompt, str, str]:
    if "prompt" in cells or is_chat(cells["chosen"]):
        (prompt, chosen), (other_prompt, rejected) = _reply(cells, "chosen"), _reply(cells, "rejected")
        if prompt != other_prompt:
            raise _BadRow('"chosen" and "rejected" differ before their last message. Compare two replies to one chat.')
        return prompt, chosen, rejected
    chosen, rejected = _text(cells, "chosen"), _text(cells, "rejected")
    if not (start := shared_prompt(chosen, rejected)).strip():
        raise _BadRow('it has no "prompt", and "chosen" and "rejected" do not start with one. Add that column.')
    return start, chosen[len(start) :], rejected[len(start) :]


def _pair(cells: Row) -> Row:
    prompt, chosen, rejected = _prompt_and_replies(cells)
    row: Row = {"prompt": prompt, "chosen": chosen, "rejected": rejected}
    if "margin" in cells:
        try:
            row["margin"] = float(cells["margin"] or 0)
        except (TypeError, ValueError):
            row["margin"] = math.nan
        if not math.isfinite(row["margin"]):
            raise _BadRow(f'"margin" is {cells["margin"]!r:.60}. Give a number, or leave it empty.')
    return row


def _without_ties(rows: list[Row], source: str) -> list[Row]:
    kept = [row for row in rows if row["chosen"].strip() != row["rejected"].strip()]
    if ties := sorted({row[ROW_COLUMN] for row in rows} - {row[ROW_COLUMN] for row in kept}):
        found = f'{source}: "chosen" and "rejected" are the same text in {name_rows(ties)} (counting from 0)'
        if not kept:
            raise UsageError(f"{found}, so nothing can be learned. Give pairs that differ.")
        logger.warning("%s. They are left out.", found)
    return kept


def _steps(cells: Row) -> Row:
    steps, labels = _list(cells, "completions"), _list(cells, "labels")
    if not steps or len(steps) != len(labels):
        raise _BadRow(
            f"it has {len(steps)} completions and {len(labels)} labels. Give it steps, with a label for each."
        )
    for step, label in zip(steps, labels, strict=True):
        if not isinstance(step, str) or not step.strip():
            raise _BadRow(f'"completions" holds {step!r:.60}. Give each step as text that is not blank.')
        if label not in (0, 1):
            raise _BadRow(
                f'"labels" holds {label!r:.60}. Write true or 1 for a sound step, and false or 0 for a flawed.'
            )
    return _context(cells) | {"completions": steps, "labels": [bool(label) for label in labels]}


def _spans(cells: Row) -> Row:
    context = _context(cells) if "document" in cells else {}
    prompt, text = _reply(cells | context, "completion")
    if not text.strip():
        raise _BadRow('"completion" is empty. Give it text, or remove the row.')
    marked = {place for span in _list(cells, "spans") for place in range(*_ends(span, text))}
    sentences = split_sentences(text)
    labels = [marked.isdisjoint(range(start, end)) for start, end in visible_spans(sentences)]
    return {"prompt": prompt, "completions": sentences, "labels": labels} | context


def _ends(span: object, text: str) -> tuple[int, int]:
    fields = dict(zip(("start", "end"), span, strict=False)) if isinstance(span, list) else span  # [start, end, label]
    if not isinstance(fields, Mapping) or not all(_is_whole(fields.get(key)) for key in ("start", "end")):
        raise _BadRow(f'"spans" holds {span!r:.80}. Give each span a "start" and an "end", as whole numbers.')
    start, end = int(fields["start"]), int(fields["end"])
    if not 0 <= start <= end <= len(text):
        raise _BadRow(
            f"the span from {start} to {end} is not inside the completion, which has {len(text)} characters. Count "
            "characters from 0 at the completion's start, with the end after the start."
        )
    quoted = fields.get("text")  # some tools export it, and count an emoji or a line break as two characters
    if isinstance(quoted, str) and quoted.replace("\\n", "\n").split() != text[start:end].replace("\\n", "\n").split():
        raise _BadRow(
            f"the span from {start} to {end} quotes {quoted!r:.60}, and the completion has {text[start:end]!r:.60} "
            "there. Count Unicode characters, in the very text that was annotated."
        )
    return start, end


def _is_whole(value: object) -> bool:
    if isinstance(value, str):  # a table holds a list of numbers and text as text
        return value.isdecimal() and len(value) < 20
    return isinstance(value, int | float) and not isinstance(value, bool) and value % 1 == 0
