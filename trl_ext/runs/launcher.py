"""Time to save under a single-process `accelerate launch`, which kills its child five seconds after a signal.

That limit is no setting. So a run that needs longer pauses the launcher, which goes on once this process has exited.
"""

import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

_LAUNCHER_SPELLINGS = ({"accelerate", "launch"}, {"accelerate-launch"}, {"accelerate.commands.launch"})
_SECONDS_BEFORE_PAUSING = 3.0
# A process of its own, so that the launcher wakes even if this one is killed. A paused launcher does not read our
# stderr, and a full pipe would block the save: `cat` takes it over, and its end of input tells that we have exited.
_PAUSE = 'trap "" INT TERM HUP; kill -STOP "$0"; said=$(cat); kill -CONT "$0"; printf "%s\\n" "$said" >&2'


@contextmanager
def launcher_kept_waiting(numbers: Collection[int]) -> Iterator[None]:
    """While the main thread has handlers for the signals `numbers`."""
    if not numbers or not _is_only_child_of_launcher():
        yield
        return
    # Python's handlers wait for the main thread, which one backward pass may keep for longer than five seconds.
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    threading.Thread(target=_pause_after_signal, args=(reader, numbers, os.getppid()), daemon=True).start()
    previous = signal.set_wakeup_fd(writer.fileno())
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)
        writer.close()


def _is_only_child_of_launcher() -> bool:
    if os.name != "posix" or "TORCHELASTIC_RUN_ID" in os.environ:  # torch's launcher of ranks has a setting for this
        return False
    try:
        words = {Path(word).name for word in psutil.Process(os.getppid()).cmdline()}
    except psutil.Error:
        return False
    is_launcher = any(spelling <= words for spelling in _LAUNCHER_SPELLINGS)
    return is_launcher and "ACCELERATE_USE_CPU" in os.environ  # which only the single-process launch sets


def _pause_after_signal(signals: socket.socket, numbers: Collection[int], launcher: int) -> None:
    with signals:
        while True:
            received = signals.recv(1)
            if not received:
                return
            if received[0] in numbers:
                break
        time.sleep(_SECONDS_BEFORE_PAUSING)
        if os.getppid() == launcher:
            reading, writing = os.pipe()
            subprocess.Popen(["/bin/sh", "-c", _PAUSE, str(launcher)], stdin=reading, start_new_session=True)
            os.dup2(writing, 2)
            os.close(reading)
            os.close(writing)
