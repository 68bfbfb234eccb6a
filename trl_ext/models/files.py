"""The files that lie beside a model's weights."""

from contextlib import suppress
from pathlib import Path

from transformers.utils import cached_file


def find_file(model: str, name: str, revision: str | None = None) -> Path | None:
    """In a folder or on the Hub."""
    with suppress(OSError, ValueError):  # loading the model will say what is wrong with its name
        return Path(found) if (found := cached_file(model, name, revision=revision)) else None
    return None
