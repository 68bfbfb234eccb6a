"""Saying what would help when a device runs out of memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from trl_ext.errors import worded

SMALLER_MODEL = "train a LoRA adapter on bfloat16 weights, or shard the model with deepspeed_zero3.yaml"
_OPENING = "Memory ran out while "


@contextmanager
def advising(doing: str, advice: str) -> Iterator[None]:
    """Add a note to PyTorch's error, unless a stage within this one has."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        if not any(note.startswith(_OPENING) for note in getattr(error, "__notes__", ())):
            error.add_note(f"{_OPENING}{doing}. {worded(advice)}")
        raise
