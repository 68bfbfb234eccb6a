"""Refusing arrays that cannot fit."""

from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from trl_ext.errors import UsageError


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
