import os

import psutil
import pytest

from tests import processes

SCRIPT = """
import torch
from trl_ext.scripts.threads import undo_launchers_thread_limit
undo_launchers_thread_limit()
print(torch.get_num_threads())
"""
CORES = min(psutil.cpu_count(logical=False), len(os.sched_getaffinity(0)))


@pytest.mark.slow
@pytest.mark.parametrize("user_limit", [False, pytest.param(True, marks=pytest.mark.matrix)])
def test_a_launch_on_the_cpu_uses_every_core_unless_the_user_limits_it(tmp_path, monkeypatch, user_limit):
    if not user_limit:
        monkeypatch.delitem(processes.ENVIRONMENT, "OMP_NUM_THREADS")
    (tmp_path / "script.py").write_text(SCRIPT)
    output = processes.run(tmp_path / "script.py", config="single_gpu", ranks=1)
    assert int(output.split()[-1]) == (1 if user_limit else CORES)
