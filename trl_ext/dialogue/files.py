"""A task's files: dialogues as JSON, zipped or not, and a table for each domain, as `<domain>_db.csv` or the like."""

import json
import math
import re
import zipfile
import zlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from trl_ext.data.files import rows_as_written
from trl_ext.data.json_rows import distinct_keys
from trl_ext.data.text import read_pieces
from trl_ext.dialogue.ontology import MULTIWOZ
from trl_ext.dialogue.values import fold
from trl_ext.errors import UsageError, warn_once

SAMPLE_DIR = Path(__file__).parent / "sample_town"
UNIFIED_DIALOGUES = "dialogues.json"

File = Path | zipfile.Path

_ENDINGS = ("json", "json.zip", "csv", "tsv", "xlsx")
_TOTALS = ("total", "totals", "grandtotal", "sum")


def read_tables(data_dir: str | Path | None, known: Mapping[str, Collection[str]]) -> dict[str, list[dict[str, Any]]]:
    """The files in `data_dir/db`, or in `data_dir` itself, or of a unified set. With None, those of the built-in town.

    The columns that are `known` of each folded domain help to find its sheet and its header.
    """
    root = SAMPLE_DIR if data_dir is None else Path(data_dir).expanduser()
    paths = _table_files(root / "db" if (root / "db").is_dir() else root)
    if unified := find_unified(root):
        paths = _table_files(unified) | paths
    if not paths:
        raise UsageError(f"{root} holds no database. Give each domain a file such as db/hotel_db.json or .csv.")
    return {name: _read_rows(name, path, known.get(fold(name), ())) for name, path in paths.items()}


def _table_files(folder: File) -> dict[str, File]:
    paths: dict[str, File] = {}
    files: list[File] = list(folder.iterdir()) if folder.is_dir() else []
    for path in sorted(files, key=str):
        name, _, ending = path.name.lower().rpartition("_db.")
        if not name or name.startswith((".", "~")) or ending not in _ENDINGS:  # macOS and Excel leave shadow files
            continue
        if paths.setdefault(name, path).name not in (path.name, path.stem):
            raise UsageError(f"{paths[name]} and {path.name} are tables of one domain. Remove one.")
    return paths


def _read_rows(name: str, path: File, known: Collection[str]) -> list[dict[str, Any]]:
    try:
        if name == "taxi" and (cars := _taxis(path.read_bytes().decode(errors="replace"))):
            return cars
        if isinstance(path, zipfile.Path) or path.suffix == ".zip":
            rows = load_json(path)
        else:
            stock = MULTIWOZ[name.capitalize()].facts.values() if name.capitalize() in MULTIWOZ else ()
            rows = list(rows_as_written(path, ["name", f"{name} name", *stock, *known], path.suffix.lower()))
    except (OSError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} cannot be read ({error}). Mend it, or fetch it again.") from error
    if name == "taxi" and not (isinstance(rows, list) and rows):
        if cars := _taxis(json.dumps(rows)):
            return cars
        raise UsageError(f'{path} must hold an object with the lists "taxi_colors" and "taxi_types".')
    if not isinstance(rows, list) or not rows or not all(isinstance(row, dict) for row in rows):
        raise UsageError(f"{path} must hold a list of entries: rows under a header, or JSON objects.")
    *entries, last = [{column.strip(): cell for column, cell in row.items() if column.strip()} for row in rows]
    if entries and _is_total(last, entries):
        warn_once(f"The last row of {path} is a total, and is passed over.")
        return entries
    return [*entries, last]


def _is_total(row: Mapping[str, Any], above: Sequence[Mapping[str, Any]]) -> bool:
    """Its label alone does not say so: a petrol station may be called Total."""
    cells = {column: str(cell).strip() for column, cell in row.items() if cell not in (None, "")}
    words = [fold(cell) for cell in cells.values() if re.search(r"[^\W\d]", cell)]
    is_labelled = bool(words) and words[0] in _TOTALS
    if is_labelled and len(words) == 1 and len(cells) < len(row):
        return True
    sums = {column: sum(_amount(entry.get(column)) for entry in above) for column in cells}
    adds_up = any(total and math.isclose(_amount(cells[column]), total) for column, total in sums.items())
    return adds_up and (is_labelled or (not words and next(iter(row)) not in cells))


def _amount(cell: object) -> float:
    """Of `£1,200.50` or `1200,5`; 0 for what is no number."""
    with suppress(ValueError):
        return float(re.sub(r"[^\d.,-]|,(?=\d{3})", "", str(cell)).replace(",", "."))
    return 0.0


def _taxis(text: str) -> list[dict[str, str]]:
    """MultiWOZ lists colours and makes alone, and not in valid JSON. Each pair becomes a car with a fixed number."""
    lists = dict(re.findall(r'"taxi_(colors|types)"\s*:\s*\[([^]]*)', text))
    colors, makes = (re.findall(r"""["'](.*?)["']""", lists.get(name, "")) for name in ("colors", "types"))
    cars = [f"{color} {make}" for color in colors for make in makes]
    return [{"car": car, "phone": f"07{zlib.crc32(car.encode()) % 10**9:09d}"} for car in cars]


def find_json(folder: Path, name: str) -> Path | None:
    return next((path for end in (".json", ".json.zip") if (path := folder / f"{name}{end}").is_file()), None)


def find_unified(folder: Path) -> File | None:
    """The folder of a set in ConvLab-3's unified format, which comes as `data.zip` and may have been unpacked."""
    places: list[File] = [folder, folder / "data"]
    if zipfile.is_zipfile(folder / "data.zip"):
        places.append(zipfile.Path(folder / "data.zip", "data/"))
    return next((place for place in places if (place / UNIFIED_DIALOGUES).exists()), None)


def load_json(path: File) -> Any:
    try:
        if isinstance(path, Path) and path.suffix == ".zip":
            path = zipfile.Path(path, path.stem)
        content = "".join(read_pieces(path)) if isinstance(path, Path) else path.read_bytes()
        return json.loads(content, object_pairs_hook=distinct_keys)
    except UsageError:
        raise
    except json.JSONDecodeError as error:
        line = error.doc.split("\n")[error.lineno - 1][max(error.colno - 30, 0) :][:60]
        raise UsageError(f"{path} is not plain JSON: {error}, near {line!r}. Mend it, or fetch it again.") from error
    except (OSError, EOFError, ValueError, zlib.error, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} cannot be read ({error}). Mend it, or fetch it again.") from error
