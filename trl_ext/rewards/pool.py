"""Worker processes with a time limit, for the `prime` reward manager."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import torch
from pebble import ProcessExpired, ProcessPool

_PARENT_CHECK_SECONDS = 0.5
_function: Callable[..., Any]


class WorkerPool:
    """Runs one function on many inputs. A worker that hangs or dies fails its own call alone, and is replaced."""

    def __init__(self, function: Callable[..., Any], workers: int, timeout: float) -> None:
        self._function, self._workers, self._timeout = function, workers, timeout
        self._pool: ProcessPool | None = None

    def map(self, calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Each call's result, or the exception that ended it."""
        futures = self._schedule(calls)
        # A scheduler's SIGTERM reaches every process of a job. That is no fault of the row, which gets another try.
        ended = [row for row, future in enumerate(futures) if _was_terminated(future.exception())]
        if ended:
            self.close()
            for row, future in zip(ended, self._schedule([calls[row] for row in ended]), strict=True):
                futures[row] = future
        return [self._outcome(future) for future in futures]

    def _schedule(self, calls: Sequence[tuple[Any, ...]]) -> list[Future[Any]]:
        if self._pool is None:
            # Forked workers need no import of torch, and take closures and functions loaded from a file.
            method = "fork" if "fork" in multiprocessing.get_all_start_methods() else "spawn"
            self._pool = ProcessPool(
                self._workers,
                initializer=_start_worker,
                initargs=(self._function, os.getpid()),
                context=multiprocessing.get_context(method),
            )
        return [self._pool.schedule(_call, arguments, timeout=self._timeout) for arguments in calls]

    def _outcome(self, future: Future[Any]) -> Any:
        error = future.exception()
        if isinstance(error, ProcessExpired):
            return ChildProcessError(f"its worker died with exit code {error.exitcode}")
        if isinstance(error, TimeoutError) and error.args[1:] == (self._timeout,):
            return TimeoutError(f"no answer within reward_timeout={self._timeout:g} seconds")
        return error or future.result()

    def close(self) -> None:
        if self._pool is not None:
            self._pool.stop()
            self._pool.join()
            self._pool = None


def _was_terminated(error: BaseException | None) -> bool:
    return isinstance(error, ProcessExpired) and abs(error.exitcode) == signal.SIGTERM


def _start_worker(function: Callable[..., Any], parent: int) -> None:
    global _function
    _function = function
    torch.set_num_threads(1)
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()


def _exit_with(parent: int) -> None:
    """A trainer that is killed cannot stop its workers, so they watch for that themselves."""
    while os.getppid() == parent:
        time.sleep(_PARENT_CHECK_SECONDS)
    os._exit(1)


def _call(*arguments: Any) -> Any:
    return _function(*arguments)
