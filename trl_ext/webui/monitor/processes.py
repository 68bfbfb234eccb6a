"""Starting a run's process, and stopping it."""

import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from trl_ext.data.stored import write_json
from trl_ext.errors import UsageError
from trl_ext.scripts.run_files import CONTROL_VARIABLE
from trl_ext.shipped import RECIPES
from trl_ext.webui.monitor.run import RECORD_VERSION, Run, changed_at


def child_environment() -> dict[str, str]:
    # DeepSpeed looks for ninja on the PATH, which lacks an environment that was not activated.
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)])
    environment = os.environ | {"PATH": path, "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
    if (RECIPES.parent / "webui.py").exists():  # that script runs a checkout's own package, installed or not
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(RECIPES.parent), os.environ.get("PYTHONPATH")]))
    return environment


def spawn(run: Run, command: list[str], recipe: str, config: str) -> None:
    """Start `command` apart from the server, out of reach of its Ctrl-C. Its last word must name the run."""
    for stale in (run.stop_file, run.progress_file):
        stale.unlink(missing_ok=True)
    record = {"recipe": recipe, "config": config, "command": command, "earlier_report": changed_at(run.report_file)}
    with run.log_file.open("ab") as log:
        record |= {"host": socket.gethostname(), "log_start": log.tell()}
        child = subprocess.Popen(
            command,
            env=child_environment() | {CONTROL_VARIABLE: str(run.control.resolve())},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
    with suppress(psutil.Error):  # for an instant, a new process has no command to be known by
        while child.poll() is None and not psutil.Process(child.pid).cmdline():
            time.sleep(0.005)
    threading.Thread(target=child.wait, daemon=True).start()  # else it would stay behind as a zombie
    try:
        write_json(run.record_file, record | {"pid": child.pid}, RECORD_VERSION)
    except OSError:  # nobody could see or stop it
        _kill(psutil.Process(child.pid))
        raise


def stop(run: Run, at_once: bool = False) -> None:
    """Ask for a checkpoint and an exit. A run that has not begun to train has nothing to save, and ends at once."""
    if run.process is None:
        raise UsageError(f"{run.name} is not running, so there is nothing to stop.")
    has_begun = run.progress_file.exists()
    run.stop_file.touch()
    if at_once or not has_begun:
        _kill(run.process)


def _kill(launcher: psutil.Process) -> None:
    family = [launcher]
    with suppress(psutil.NoSuchProcess):
        launcher.suspend()  # else it could start a worker that is not on the list
        family += launcher.children(recursive=True)
    for process in reversed(family):
        with suppress(psutil.NoSuchProcess):
            process.kill()
