"""A task's files: JSON, zipped or not, and a table for each domain, as `<domain>_db.json` or a spreadsheet."""

import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

from trl_ext.data.files import read_table
from trl_ext.errors import UsageError

SAMPLE_DIR = Path(__file__).parent / "sample_town"

_JSON = ("json", "json.zip")
_ENDINGS = (*_JSON, "csv", "tsv", "xlsx")


def read_tables(data_dir: str | Path | None) -> dict[str, list[dict[str, Any]]]:
    """The files in `data_dir/db`, or in `data_dir` itself. With None, those of the built-in town."""
    root = SAMPLE_DIR if data_dir is None else Path(data_dir).expanduser()
    folder = root / "db" if (root / "db").is_dir() else root
    paths: dict[str, Path] = {}
    for path in sorted(folder.glob("[!.~]*")):  # not the shadow files of macOS and Excel
        name, _, ending = path.name.lower().rpartition("_db.")
        if name and ending in _ENDINGS and paths.setdefault(name, path) not in (path, path.with_suffix("")):
            raise UsageError(f"{paths[name]} and {path.name} are tables of one domain. Remove one.")
    if not paths:
        raise UsageError(f"{root} holds no database. Give each domain a file such as db/hotel_db.json or .csv.")
    return {name: _read_rows(name, path) for name, path in paths.items()}


def _read_rows(name: str, path: Path) -> list[dict[str, Any]]:
    rows = load_json(path) if path.name.lower().endswith(_JSON) else read_table(path).to_list()
    if name == "taxi" and not (isinstance(rows, list) and rows):
        return _taxis(rows, path)
    if not isinstance(rows, list) or not rows or not all(isinstance(row, dict) for row in rows):
        raise UsageError(f"{path} must hold a list of entries, each a JSON object.")
    return rows


def _taxis(content: Any, path: Path) -> list[dict[str, str]]:
    """MultiWOZ lists colours and makes alone. Each pair becomes a car with a fixed number, which can be checked."""
    lists = [content.get(name) if isinstance(content, dict) else None for name in ("taxi_colors", "taxi_types")]
    colors, makes = (each if isinstance(each, list) else [] for each in lists)
    if not (cars := [f"{color} {make}" for color in colors for make in makes]):
        raise UsageError(f'{path} must hold an object with the lists "taxi_colors" and "taxi_types".')
    return [{"car": car, "phone": f"07{zlib.crc32(car.encode()) % 10**9:09d}"} for car in cars]


def find_json(folder: Path, name: str) -> Path | None:
    return next((path for end in (".json", ".json.zip") if (path := folder / f"{name}{end}").is_file()), None)


def load_json(path: Path) -> Any:
    try:
        if path.suffix != ".zip":
            return json.loads(path.read_bytes())
        with zipfile.ZipFile(path) as archive:
            return json.loads(archive.read(path.stem))
    except json.JSONDecodeError as error:
        line = error.doc.split("\n")[error.lineno - 1][max(error.colno - 30, 0) :][:60]
        raise UsageError(f"{path} is not plain JSON: {error}, near {line!r}. Mend it, or fetch it again.") from error
    except (OSError, ValueError, KeyError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} cannot be read ({error}). Mend it, or fetch it again.") from error
