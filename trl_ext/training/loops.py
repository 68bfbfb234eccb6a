"""The state of a run that is stepped through from outside."""

from dataclasses import dataclass
from typing import Any


class LoopIsOpen(Exception):
    """Leaves `Trainer.train` once all is set up, with the arguments of its first epoch."""


@dataclass
class Loop:
    """A run whose epochs the user calls for, one at a time."""

    arguments: dict[str, Any]
    lock: object
    is_in_epoch: bool = True
