import psutil
import pytest

from tests.webui.forms import plan
from trl_ext.webui.form import rehearsal
from trl_ext.webui.monitor.library import Library
from trl_ext.webui.monitor.processes import stop


@pytest.fixture
def library(tmp_path):
    """Runs outlive whatever started them, so those of a failed test are ended here."""
    yield Library(tmp_path / "runs")
    for run in Library(tmp_path / "runs").all().values():
        if (process := run.process) is not None:
            stop(run, at_once=True)
            psutil.wait_procs([process])


@pytest.fixture(scope="module")
def rehearsals():
    """Their process is forked now, so that it holds neither a test's patches, its sockets nor the browser's pipes."""
    rehearsal.rehearse(plan("slateq", num_envs="1"))
    yield
    rehearsal._POOL.close()
