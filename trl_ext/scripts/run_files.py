"""The files through which a running recipe is watched. Reading them needs no trainer."""

import json
from pathlib import Path
from typing import Any

from trl_ext.errors import check_format_version

METRICS_FILE, METRICS_VERSION = "metrics.jsonl", 1

# The web UI names a folder in this variable. The run reports its step there, and stops once the stop file appears.
CONTROL_VARIABLE = "TRL_EXT_CONTROL_DIR"
PROGRESS_FILE, PROGRESS_VERSION = "progress.json", 1
STOP_FILE = "stop"


def read_lines(path: Path, newest_version: int) -> list[dict[str, Any]]:
    """The records of a JSONL file that may be growing. A line that is half written, or that a kill cut, is none."""
    records = []
    for line in path.read_bytes().split(b"\n") if path.is_file() else []:
        try:
            record = json.loads(line)
        except ValueError:
            continue
        check_format_version(record.get("format_version") if isinstance(record, dict) else None, newest_version, path)
        records.append(record)
    return records
