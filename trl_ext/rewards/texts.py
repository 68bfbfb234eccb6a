"""The forms in which TRL hands completions and columns to a reward function."""

from collections.abc import Callable, Sequence
from typing import Any

from trl_ext.data.messages import is_chat
from trl_ext.data.prompts import Prompt, whole_text
from trl_ext.errors import RewardError
from trl_ext.generation.texts import Completion
from trl_ext.rewards.passages import document_text

RewardFunction = Callable[..., Any]


def completion_text(completion: Completion) -> str:
    return completion if isinstance(completion, str) else str(completion[-1].get("content") or "")


def select_rows(columns: dict[str, Any], rows: Sequence[int], num_rows: int) -> dict[str, Any]:
    """The named rows of each column; what is no column, such as `trainer_state`, passes whole."""
    return {
        name: [value[row] for row in rows] if isinstance(value, list) and len(value) == num_rows else value
        for name, value in columns.items()
    }


def get_column(columns: dict[str, Any], name: str, reader: object, option: str) -> list[Any]:
    if name not in columns:
        known = [key for key, value in columns.items() if isinstance(value, list) and key != "prompts"]
        raise RewardError(
            f'{type(reader).__name__} reads the column "{name}", which the data lacks '
            f"(it has: {', '.join(['prompt', *known])}). Pass {option}."
        )
    return list(columns[name])


def get_documents(prompts: list[Prompt], columns: dict[str, Any], column: str | None, owner: object) -> list[Prompt]:
    """The cells of `column`; without one, what any tools returned, or else the prompts. Records become text."""
    cells = prompts if column in (None, "prompt") else get_column(columns, str(column), owner, "document_column")
    if column is None and "turns" in columns and "tool_replies" in columns:
        cells = [own if found is None else found for own, found in zip(prompts, columns["tool_replies"], strict=True)]
    return [cell if isinstance(cell, str) or is_chat(cell) else document_text(cell) for cell in cells]


def get_sources(
    prompts: list[Prompt], columns: dict[str, Any], column: str | None, reference_column: str | None, owner: object
) -> list[list[str]]:
    """The texts that each output may draw on: `column`, or else the prompt and any that a template could add."""
    documents = list(map(whole_text, get_documents(prompts, columns, column or "prompt", owner)))
    others = [cells for name, cells in columns.items() if name != reference_column and isinstance(cells, list)]
    rows = zip(documents, *(cells for cells in others if len(cells) == len(prompts) and not column), strict=True)
    return [list(dict.fromkeys(cell for cell in row if isinstance(cell, str))) for row in rows]
