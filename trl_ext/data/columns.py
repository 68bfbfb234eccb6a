"""Checking a table's column of texts, and making prompts of it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from datasets import Dataset, Value, concatenate_datasets

from trl_ext.data.arrow import BATCH_ROWS, cache_path
from trl_ext.errors import UsageError, name_rows


def require_texts(table: Dataset, column: str, source: str, content: Callable[[Any], object] | None = None) -> None:
    """Refuse a column with empty cells, or with objects in place of texts. `content` is what counts of a cell."""
    keys = table.features[column]
    if isinstance(keys := getattr(keys, "feature", keys) if content else keys, dict):  # a prompt may be a chat
        raise UsageError(
            f'{source}: "{column}" holds objects (with the keys {", ".join(list(keys)[:3])}), not texts. Give each '
            'text a row of its own; from pandas, that is to_json(orient="records").'
        )
    if isinstance(keys, Value) and "binary" in keys.dtype:
        raise UsageError(f'{source}: "{column}" holds bytes, not texts. Decode them, and save it as strings.')
    content = content or (lambda cell: cell.strip() if isinstance(cell, str) else cell)
    cells = (cell for batch in table.select_columns(column).iter(BATCH_ROWS) for cell in batch[column])
    if empty := [row for row, cell in enumerate(cells) if cell != cell or (cell != 0 and not content(cell))]:
        raise UsageError(
            f'{source}: "{column}" is empty in {name_rows(empty)} (counting from 0, without the header). '
            "Fill it in, or remove the row."
        )


def with_prompts(table: Dataset, column: str, source: str, as_chat: bool) -> Dataset:
    """Copy `column` to "prompt"; with `as_chat`, a text becomes a user's message."""
    require_texts(table, column, source)
    feature = table.features[column]
    if isinstance(feature, Value) and (as_chat or "string" not in feature.dtype):
        prompts = _converted(table.select_columns(column), as_chat)
    elif column == "prompt":
        return table
    else:
        prompts = table.select_columns(column).rename_column(column, "prompt")  # the same memory under another name
    others = [name for name in table.column_names if name != "prompt"]
    return concatenate_datasets([table.select_columns(others), prompts], axis=1) if others else prompts


def _converted(texts: Dataset, as_chat: bool) -> Dataset:
    def convert(cells: list[Any]) -> dict[str, list[Any]]:
        return {"prompt": [[{"role": "user", "content": str(cell)}] if as_chat else str(cell) for cell in cells]}

    # By itself, datasets would write beside the rows: into a user's saved folder, which may be read-only.
    files = [(each["filename"], Path(each["filename"]).stat().st_mtime_ns) for each in texts.cache_files]
    target = str(cache_path(files, texts._fingerprint, as_chat)) if files else None
    (column,) = texts.column_names
    return texts.map(convert, input_columns=column, batched=True, remove_columns=column, cache_file_name=target)
