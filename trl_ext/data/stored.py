"""The JSON files that this package writes: versioned, and whole or absent."""

import json
import math
import os
from pathlib import Path
from typing import Any

from trl_ext.errors import UsageError, check_format_version


def write_json(path: Path, content: dict[str, Any], version: int) -> None:
    """Replace `path` in one step, so that a kill or a full disk never leaves half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    with draft.open("w", encoding="utf-8") as file:
        json.dump(_standard({"format_version": version, **content}), file, indent=1, ensure_ascii=False, default=str)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def read_json(path: Path, newest_version: int) -> dict[str, Any]:
    try:
        content: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise UsageError(f"{path} cannot be read ({error}). Pass a folder that trl_ext wrote.") from error
    check_format_version(content.get("format_version") if isinstance(content, dict) else None, newest_version, path)
    return content


def _standard(value: Any) -> Any:
    """NaN is not JSON; other programs expect null."""
    if isinstance(value, dict):
        return {key: _standard(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_standard(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value
