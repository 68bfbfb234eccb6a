"""The files that lie beside a model's weights."""

import os
from contextlib import suppress
from pathlib import Path

from transformers.utils import cached_file


def find_file(model: str, name: str, revision: str | None = None) -> Path | None:
    """In a folder or on the Hub."""
    with suppress(OSError, ValueError):  # loading the model will say what is wrong with its name
        return Path(found) if (found := cached_file(model, name, revision=revision)) else None
    return None


def follow_umask(folder: str | Path) -> None:
    """Give the weights under `folder` the mode of any new file. safetensors lets only their owner read them."""
    umask = os.umask(0o077)  # it can only be read by setting it
    os.umask(umask)
    for path in Path(folder).rglob("*.safetensors"):
        if not path.is_symlink():
            with suppress(OSError):  # a mounted bucket has no modes, and another user's file is not ours to change
                path.chmod(0o666 & ~umask)
