"""A run's `report.json`."""

from pathlib import Path
from typing import Any

from trl_ext.data.stored import read_json, write_json
from trl_ext.models.files import find_file

REPORT_FILE = "report.json"
_REPORT_VERSION = 1


def store_report(folder: Path, report: dict[str, Any]) -> None:
    write_json(folder / REPORT_FILE, report, _REPORT_VERSION)


def read_report(path: Path) -> dict[str, Any]:
    return read_json(path, _REPORT_VERSION)


def report_of(model: str, revision: str | None = None) -> dict[str, Any]:
    """The report of a model's run, or nothing. A checkpoint has its run's settings, and not the scores at its end."""
    is_checkpoint = Path(model).is_dir() and Path(model).name.startswith("checkpoint-")
    path = find_file(str(Path(model).parent) if is_checkpoint else model, REPORT_FILE, revision)
    report = read_report(path) if path else {}
    settings: dict[str, Any] = {key: report[key] for key in ("config", "versions", "local_names") if key in report}
    return settings if is_checkpoint else report
