"""Real processes for tests: plain, or two CPU ranks through a shipped accelerate config."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
ENVIRONMENT = os.environ | {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",  # DeepSpeed looks for ninja there
    "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    "CUDA_VISIBLE_DEVICES": "",
    "DS_ACCELERATOR": "cpu",
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def command(script, *flags, config=None, ranks=2):
    """`python script flags`, or the same under `accelerate launch` with `accelerate_configs/<config>.yaml`."""
    launcher = ["-P"]  # the script's folder is no place to import from
    if config:
        launcher = [
            *("-m", "accelerate.commands.launch", "--config_file", ROOT / "accelerate_configs" / f"{config}.yaml"),
            *("--num_processes", ranks, "--main_process_ip", "127.0.0.1", "--main_process_port", free_port()),
        ]
    return [str(part) for part in (sys.executable, *launcher, ROOT / script, *flags)]


def run(script, *flags, config=None, ranks=2, succeeds=True, env=None, cwd=None):
    """Run to the end, and return all that was printed."""
    result = subprocess.run(
        command(script, *flags, config=config, ranks=ranks),
        env=ENVIRONMENT | (env or {}),
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    assert (result.returncode == 0) == succeeds, result.stdout.split("failed (exitcode")[0][-5000:]
    return result.stdout
