"""Ctrl-C and SIGTERM save a checkpoint at the next step boundary, and then exit."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
import wandb
from accelerate import Accelerator
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from trl_ext.errors import warn_once
from trl_ext.options.fields import overridden
from trl_ext.runs.launcher import launcher_kept_waiting

logger = logging.getLogger(__name__)


class SaveOnSignal(TrainerCallback):
    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._received = 0
        self._agreed = 0

    @contextmanager
    def listening(self) -> Iterator[None]:
        self._received = self._agreed = 0
        can_listen = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if can_listen else ()
        previous = {number: signal.signal(number, self._note) for number in numbers}
        try:
            with launcher_kept_waiting(numbers), self._outliving_wandb():
                yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == self._received == signal.SIGINT:
            raise KeyboardInterrupt
        if not self._received:  # a launcher follows a Ctrl-C with a SIGTERM
            self._received = number
            logger.warning("Saving a checkpoint at the end of this step, then stopping. A second Ctrl-C stops at once.")
            if hasattr(signal, "SIGCHLD"):  # torch would raise there, since the signal has ended the loader's workers
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    @contextmanager
    def _outliving_wandb(self) -> Iterator[None]:
        """The signal may end W&B's own process too. The next `log`, which TRL calls inside a step, would then raise."""
        run = wandb.run
        if run is None:
            yield
            return
        log = run.log

        def log_if_alive(*args: Any, **kwargs: Any) -> None:
            try:
                log(*args, **kwargs)
            except Exception:
                if not self._received:
                    raise
                warn_once("W&B has stopped, so it lacks this last step.")

        with overridden(run, log=log_if_alive), overridden(wandb, log=log_if_alive):
            yield

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # A signal may reach one rank alone, or the ranks at different steps.
        received = torch.tensor([self._received], device=self._accelerator.device)
        self._agreed = int(self._accelerator.gather(received).max())
        if self._agreed:
            control.should_save = True
            if args.save_strategy == "best":  # an evaluation that is no new best would cancel the save
                control.should_evaluate = False

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._agreed:
            logger.warning("Stopped at step %d. Add resume_from_checkpoint to go on.", state.global_step)
            raise SystemExit(128 + self._agreed)
