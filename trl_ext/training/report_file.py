"""A run's `report.json`."""

from pathlib import Path
from typing import Any

from trl_ext.data.stored import read_json, write_json

REPORT_FILE = "report.json"
_REPORT_VERSION = 1


def store_report(folder: Path, report: dict[str, Any]) -> None:
    write_json(folder / REPORT_FILE, report, _REPORT_VERSION)


def read_report(path: Path) -> dict[str, Any]:
    return read_json(path, _REPORT_VERSION)
