"""A run that is stepped through from outside, and may have no set end."""

from contextlib import ExitStack
from typing import Any
from weakref import finalize

from transformers import SchedulerType, TrainingArguments

from trl_ext.errors import UsageError

ENDLESS = {"lr_scheduler_type": SchedulerType.CONSTANT_WITH_WARMUP}


class LoopIsOpen(Exception):
    """Leaves `Trainer.train` once all is set up, with the arguments of its first epoch."""


class Loop:
    """A run whose epochs the user calls for. It holds `lock` and `signals` until it ends or is dropped."""

    def __init__(self, arguments: dict[str, Any], lock: object, signals: ExitStack) -> None:
        self.arguments, self.is_in_epoch, self._lock = arguments, True, lock
        self.stop_listening = finalize(self, signals.close)


def check_open_ended(args: TrainingArguments) -> None:
    """Refuse the options that are shares of the whole run, unless `max_steps` says how long that is."""
    shares = [
        name
        for name in ("warmup_steps", "logging_steps", "eval_steps", "save_steps")
        if 0 < (getattr(args, name) or 0) < 1
    ]
    if args.lr_scheduler_type not in ("linear", "constant", "constant_with_warmup"):  # the first is the default
        shares.append("lr_scheduler_type")
    if shares and args.max_steps < 0:
        raise UsageError(f"{shares[0]} needs the length of the run, which your own loop decides. Set max_steps too.")
