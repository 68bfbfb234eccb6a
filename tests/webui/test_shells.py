"""Exported commands, run by real shells."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.processes import ROOT
from tests.webui.forms import AWKWARD, parsed, plan
from tests.webui.serving import ENVIRONMENT, PATIENCE, program
from trl_ext.webui.form.commands import launch_lines, write_command

pytestmark = pytest.mark.slow

ECHO = "import json, sys\nprint(json.dumps(sys.argv[1:]))\n"


def printed_by(command, folder):
    path = os.pathsep.join([str(folder), ENVIRONMENT["PATH"]])
    result = subprocess.run(
        command, cwd=folder, env=ENVIRONMENT | {"PATH": path}, capture_output=True, timeout=PATIENCE
    )
    assert result.returncode == 0 and not result.stderr, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.parametrize(("shell", "runner"), [("bash", ["bash"]), ("powershell", ["pwsh", "-NoProfile", "-File"])])
def test_awkward_values_arrive_unchanged(shell, runner, tmp_path):
    (tmp_path / "accelerate").write_text(f"#!{sys.executable} -S\n{ECHO}")
    (tmp_path / "accelerate").chmod(0o755)
    others = {"reward_funcs": "my rewards.py:f\nrouge2", "reward_weights": "-1e-5\n2", "learning_rate": "1.5e-7"}
    plans = [plan(run_name=text, **others) for text in AWKWARD]
    plans.append(plan(generation_kwargs=json.dumps({"stop_strings": AWKWARD[:5]}, ensure_ascii=False)))
    script = "\n".join(write_command(launch_lines(each, is_portable=True)[0], shell) for each in plans)
    (tmp_path / "train.ps1").write_text(script, encoding="utf-8")
    calls = printed_by([program(runner[0]), *runner[1:], "train.ps1"], tmp_path)
    launcher = ["launch", "--config_file", "accelerate_configs/single_gpu.yaml", "recipes/summarize_ppo.py"]
    assert [call[:4] for call in calls] == [launcher] * len(plans)
    *plain, with_json = (parsed("summarize", call[4:]) for call in calls)
    assert plain == [each.changed for each in plans[:-1]] and [each["run_name"] for each in plain] == AWKWARD
    assert json.loads(with_json["generation_kwargs"]) == {"stop_strings": AWKWARD[:5]}
    assert not (tmp_path / "pwned").exists()


def test_the_powershell_launcher_passes_its_flags_on(tmp_path):
    """To a program that prints them: the real one would open a public link."""
    folder = tmp_path / "my [checkout]"
    folder.mkdir()
    shutil.copy(ROOT / "run_webui.ps1", folder)
    (folder / "webui.py").write_text(ECHO)
    command = [program("pwsh"), "-NoProfile", "-File", folder / "run_webui.ps1"]
    assert printed_by(command, tmp_path) == [["--port", "7860"]]
    flags = ["-Port", "8000", "-Share", "--runs_dir", "my runs"]
    assert printed_by([*command, *flags], tmp_path) == [["--port", "8000", "--runs_dir", "my runs", "--share"]]
