"""Real processes: a signal to a single-process `accelerate launch`, and a kill of the run that holds a folder."""

import json
import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests import processes, tiny
from trl_ext.errors import UsageError
from trl_ext.runs import checkpoints

pytestmark = pytest.mark.slow
LAUNCHERS_PATIENCE = 5


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("It never happened.")


@contextmanager
def in_second_step(folder, config="single_gpu", **options):
    command = processes.command("tests/training/stopped_run.py", folder, json.dumps(options), config=config, ranks=1)
    with (folder / "log").open("w") as log:
        started = psutil.Popen(
            command, env=processes.ENVIRONMENT, stdout=subprocess.DEVNULL, stderr=log, start_new_session=True
        )
    try:
        wait_until(lambda: (folder / "pid").exists() or started.poll() is not None)
        yield started, psutil.Process(int((folder / "pid").read_text()))
    finally:
        with suppress(ProcessLookupError):
            os.killpg(started.pid, signal.SIGKILL)
        started.wait()


LIGHT_RUN = """
import pathlib, signal, sys, time
from trl_ext.runs.launcher import launcher_kept_waiting

signal.signal(signal.SIGTERM, lambda *_: None)
with launcher_kept_waiting([signal.SIGTERM]):
    print("listening", flush=True)
    sys.stdin.read()
    print("more than a pipe holds" * 10_000, "saved", file=sys.stderr)
"""


def test_the_launcher_waits_for_a_process_that_is_still_saving(tmp_path):
    (tmp_path / "light.py").write_text(LIGHT_RUN)
    command = processes.command(tmp_path / "light.py", config="single_gpu", ranks=1)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, env=processes.ENVIRONMENT, text=True, **pipes) as launcher:
        assert "listening\n" in launcher.stdout
        launcher.terminate()
        time.sleep(LAUNCHERS_PATIENCE + 1)
        _, said = launcher.communicate(timeout=120)
    assert said.endswith("saved\n") and launcher.returncode == 143


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("send", "number", "options"),
    [
        (os.kill, signal.SIGTERM, {"dataloader_num_workers": 1}),
        (os.killpg, signal.SIGTERM, {"report_to": "wandb"}),
        (os.killpg, signal.SIGINT, {"report_to": "wandb", "dataloader_num_workers": 1}),
    ],
)
def test_a_step_that_outlasts_the_launchers_patience_is_saved(tmp_path, send, number, options):
    with in_second_step(tmp_path, **options) as (launcher, _):
        send(launcher.pid, number)
        time.sleep(LAUNCHERS_PATIENCE + 1)
        (tmp_path / "go").touch()
        assert launcher.wait(120) == 128 + number
    said = (tmp_path / "log").read_text()
    assert said.count("more than a pipe holds") == 10_000 and "Stopped at step 2" in said, said[-3000:]
    assert checkpoints.resolve_resume(True, tmp_path / "run").name == "checkpoint-2"


@pytest.mark.matrix
def test_the_paused_launcher_ends_when_the_run_is_killed(tmp_path):
    with in_second_step(tmp_path) as (launcher, run):
        launcher.terminate()
        wait_until(lambda: launcher.status() == psutil.STATUS_STOPPED)
        run.kill()
        assert launcher.wait(120) == 143


@pytest.mark.matrix
def test_a_killed_run_frees_its_folder_though_its_forked_worker_lives(tmp_path):
    with in_second_step(tmp_path, config=None, dataloader_num_workers=1) as (started, run):
        with pytest.raises(UsageError, match="still going"):
            tiny.trained(tmp_path / "run")
        (worker,) = run.children()
        worker.suspend()
        run.kill()
        started.wait()
        assert tiny.trained(tmp_path / "run").state.global_step == 2 and worker.is_running()
