"""MultiWOZ's files, which come as JSON or as zipped JSON."""

import json
import zipfile
from pathlib import Path
from typing import Any

from trl_ext.errors import UsageError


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
