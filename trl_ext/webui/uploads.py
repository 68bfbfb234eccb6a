"""Data files that arrive from the browser. They are stored byte for byte, for the recipes' own reader."""

import hashlib
import re
import tempfile
from collections.abc import AsyncIterable
from pathlib import Path

from trl_ext.errors import UsageError

MOST_MEGABYTES = 200
_FOLDER = "_uploads"
_MOST_NAME_CHARACTERS = 60  # of up to four bytes each


async def store(runs_dir: Path, name: str, chunks: AsyncIterable[bytes]) -> Path:
    """In a folder named after its content, so that a second file of that name never replaces a run's data."""
    name = re.sub(r"[^\w.-]+", "_", name)[-_MOST_NAME_CHARACTERS:].lstrip(".") or "data"
    (uploads := runs_dir / _FOLDER).mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=uploads) as scratch:
        draft, digest = Path(scratch, name), hashlib.sha256()
        with draft.open("wb") as file:
            async for chunk in chunks:
                if file.tell() + len(chunk) > MOST_MEGABYTES * 10**6:
                    raise UsageError(f"{name} is over {MOST_MEGABYTES} MB. Copy it to the server, and type its path.")
                digest.update(chunk)
                file.write(chunk)
        path = uploads / digest.hexdigest()[:8] / name
        path.parent.mkdir(exist_ok=True)
        return draft.replace(path)
