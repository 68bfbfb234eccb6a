"""Ctrl-C and SIGTERM save a checkpoint as soon as the weights are between two steps, and then exit."""

import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any
from weakref import WeakMethod

import torch
import wandb
from accelerate import Accelerator
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from trl_ext.errors import warn_once
from trl_ext.options.fields import overridden
from trl_ext.runs.launcher import launcher_kept_waiting

logger = logging.getLogger(__name__)


class SaveOnSignal(TrainerCallback):
    """`save` is a trainer's method that writes a checkpoint between steps, and gives the step."""

    def __init__(self, accelerator: Accelerator, save: Callable[[], int]) -> None:
        self._accelerator, self._save = accelerator, WeakMethod(save)
        self._received = self._agreed = self._calls = 0

    @contextmanager
    def listening(self) -> Iterator[None]:
        """For as long as a run lasts. Outside `busy`, that is in a loop of the user's own, it saves at once."""
        can_listen, is_listening, process = threading.current_thread() is threading.main_thread(), True, os.getpid()

        def handle(number: int, frame: FrameType | None) -> None:
            save = self._save() if is_listening and os.getpid() == process else None
            if save and (self._calls or self._accelerator.num_processes > 1):  # ranks can only save together
                self._note(number)
                return
            if save:
                with self.busy():
                    save()
            _pass_on(previous[number], number, frame)

        numbers = (signal.SIGINT, signal.SIGTERM) if can_listen else ()
        previous = {number: signal.signal(number, handle) for number in map(int, numbers)}
        try:
            with launcher_kept_waiting(numbers):
                yield
        finally:
            is_listening = False
            for number, handler in previous.items() if threading.current_thread() is threading.main_thread() else ():
                if signal.getsignal(number) is handle:  # else a later run listens, and passes signals on to ours
                    signal.signal(number, handler)

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Around the trainer's own work, which a signal waits for."""
        self._calls += 1
        try:
            with self._outliving_wandb():
                yield
        finally:
            self._calls -= 1
        if self._received and not self._calls and self._accelerator.num_processes == 1:
            self.stop_if_asked()

    @property
    def is_busy(self) -> bool:
        return bool(self._calls)

    def stop_if_asked(self) -> None:
        """Between steps, on every rank."""
        if self._agree() and (save := self._save()):
            with overridden(self, _calls=1, _agreed=0):
                step = save()
            self._stop(step)

    def _note(self, number: int) -> None:
        if number == self._received == signal.SIGINT:
            self._received = 0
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

    def _agree(self) -> int:
        """A signal may reach one rank alone, or the ranks at different steps."""
        received = torch.tensor([self._received], device=self._accelerator.device)
        self._agreed = int(self._accelerator.gather(received).max())
        return self._agreed

    def _stop(self, step: int) -> None:
        number, self._received, self._agreed = self._agreed, 0, 0
        logger.warning("Stopped at step %d. Add resume_from_checkpoint to go on.", step)
        raise SystemExit(128 + number)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._agree():
            control.should_save = True
            if args.save_strategy == "best":  # an evaluation that is no new best would cancel the save
                control.should_evaluate = False

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._agreed:
            self._stop(state.global_step)


def _pass_on(handler: Any, number: int, frame: FrameType | None) -> None:
    """As if nobody had listened, except that `finally` blocks still run."""
    if callable(handler):
        handler(number, frame)
    elif handler != signal.SIG_IGN:
        raise SystemExit(128 + number)
