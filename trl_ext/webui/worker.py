"""The form's own process, and the lines of JSON that reach it.

The page is served while this process still imports the trainers. And a user's reward that crashes it does not take
the page down.
"""

import gc
import itertools
import json
import os
import signal
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any

from trl_ext.webui.monitor.processes import child_environment

Message = dict[str, Any]

_START = "from trl_ext.webui.worker import work; work()"
_ENDED = {"failure": "The form's process ended while it was answering; the server's terminal may say why. Try again."}


class Worker:
    """Answers as `form.service.Service` does, from a process that is started again if it has ended."""

    def __init__(self, is_trusted: bool, runs_dir: Path) -> None:
        self._command = [sys.executable, "-P", "-c", _START, json.dumps([is_trusted, str(runs_dir)])]
        self._lock, self._numbers = threading.Lock(), itertools.count()
        self._waiting: dict[int, Future[Message]] = {}
        self._start()

    def answer(self, question: Any) -> Message:
        answer: Future[Message] = Future()
        with self._lock:
            if self._has_ended:
                self._start()
            self._waiting[number := next(self._numbers)] = answer
            assert self._process.stdin is not None
            with suppress(OSError):  # if the pipe is broken, `_listen` is about to say so
                self._process.stdin.write(json.dumps([number, question]).encode() + b"\n")
                self._process.stdin.flush()
        return answer.result()

    def close(self) -> None:
        self._process.kill()

    def _start(self) -> None:
        self._process = Popen(self._command, stdin=PIPE, stdout=PIPE, env=child_environment())
        self._has_ended = False
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        for line in self._process.stdout or ():
            if line.endswith(b"\n"):
                number, answer = json.loads(line)
                self._waiting.pop(number).set_result(answer)
        self._process.kill()
        self._process.wait()
        with self._lock:
            self._has_ended = True
            while self._waiting:
                self._waiting.popitem()[1].set_result(_ENDED)


def work() -> None:
    """In the form's process: answer the questions on standard input, until the server's end of the pipe closes."""
    is_trusted, runs_dir = json.loads(sys.argv[1])
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is the server's; runs would inherit SIG_IGN
    # Libraries and users' rewards print, and may read. They get other streams than ours.
    questions, answers, one_at_a_time = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"), threading.Lock()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    gc.disable()  # collections take a quarter of the imports' time, and find nothing
    from trl_ext.webui.form.service import Service

    service = Service(is_trusted, Path(runs_dir))
    gc.freeze()  # else a full collection walks every module, in the middle of an edit
    gc.enable()

    def reply(number: int, question: Any) -> None:
        line = json.dumps([number, service.answer(question)]).encode() + b"\n"
        with one_at_a_time:
            answers.write(line)
            answers.flush()

    for line in questions:  # a thread each, so that an edit does not wait for a check
        threading.Thread(target=reply, args=json.loads(line), daemon=True).start()
