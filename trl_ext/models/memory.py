"""Saying what would help when memory runs out."""

from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from trl_ext.errors import UsageError, worded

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


@contextmanager
def fitting_in_memory(size: int, thing: str, way_out: str) -> Iterator[None]:
    """Around the making of about `size` bytes. The system may promise more than it has, and kill the run later."""
    needs, free = f"{thing} needs {size / 2**30:.1f} GiB of memory", psutil.virtual_memory().available
    if size > free:
        raise UsageError(f"{needs}, and {free / 2**30:.1f} GiB are free. {way_out}")
    try:
        yield
    except MemoryError as error:
        raise UsageError(f"{needs}, which is more than this process may take. {way_out}") from error
