"""The worker's side of `trl_ext.webui.worker`: it reads questions on standard input, and writes their answers."""

import gc
import json
import os
import signal
import sys
import threading
from pathlib import Path
from typing import Any


def _work(is_trusted: bool, runs_dir: str) -> None:
    """Until the server's end of the pipe closes."""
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


if __name__ == "__main__":
    _work(*json.loads(sys.argv[1]))
