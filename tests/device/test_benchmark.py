"""The rehearsal of benchmarks/gpu.py on a CPU."""

import json
import os
from importlib import import_module

import pytest
import torch

from tests import processes
from tests.processes import ROOT
from trl_ext.models.fast.packing import Packing

pytestmark = pytest.mark.matrix
BENCHMARKS = ROOT / "benchmarks"
FAILING_WORKER = """
import pathlib, sys, time
job, model, _, result = sys.argv[1:5]
input()
if (job, model) == ("check", "qwen-0.5b"):
    raise MemoryError("CUDA out of memory")
pathlib.Path(result).write_text('{"warm_up_seconds": 1}')
time.sleep(600 if job == "attention" else 0)
"""


@pytest.fixture
def load(monkeypatch):
    for folder in (BENCHMARKS, BENCHMARKS / "loops"):
        monkeypatch.syspath_prepend(folder)
    return import_module


def test_every_row_runs(tmp_path):
    flags = ("--small", "--rounds", 1, "--seconds", 580, "--output", tmp_path / "gpu.json")
    processes.run("benchmarks/gpu.py", *flags, env={"PYTHONPATH": os.pathsep.join(map(str, (ROOT, BENCHMARKS)))})
    rows = json.loads((tmp_path / "gpu.json").read_text())["rows"]
    trainings = [result for row in rows.values() for result in row.values() if "rounds" in result]
    assert len(trainings) == 11 and sum("over_ours" in result for result in trainings) == 5
    for result in trainings:
        assert result["rounds"][0]["work"]["tokens"] == 32 * 8 and result["shortcuts_off"] == []
        assert min(result["shares"].values()) > 0 and len(result["shares"]) == 4
    assert len(rows["qwen-0.5b/attention"]["attention"]["milliseconds"]) == 4
    assert 0 < rows["t5-base/check"]["check"]["errors"]["gradient"]["shortcuts"] < 0.2


def test_a_job_that_runs_out_of_memory_or_hangs_loses_no_other(tmp_path, load, monkeypatch):
    gpu, worker, output = load("gpu"), tmp_path / "worker.py", tmp_path / "gpu.json"
    worker.write_text(FAILING_WORKER)
    monkeypatch.setattr(gpu, "_WORKER", worker)
    monkeypatch.setattr("sys.argv", ["gpu.py", "--small", "--seconds", "30", "--output", str(output)])
    with pytest.raises(SystemExit, match="True"):
        gpu.main()
    rows = json.loads(output.read_text())["rows"]
    assert rows["qwen-0.5b/check"]["check"]["error"] == "exit status 1. MemoryError: CUDA out of memory"
    hung = rows["qwen-0.5b/attention"]["attention"]
    assert hung["error"].startswith("out of time") and hung["warm_up_seconds"] == 1
    assert sum("error" in result for row in rows.values() for result in row.values()) == 2


@pytest.mark.parametrize(("name", "millions"), [("qwen-0.5b", 494), ("qwen-1.5b", 1544), ("t5-base", 223)])
def test_the_models_have_their_published_sizes(load, name, millions):
    shapes = load("shapes")
    assert round(shapes.random_model(shapes.model_config(name, False), "meta").num_parameters() / 1e6) == millions


@pytest.mark.parametrize("name", ["qwen-0.5b", "t5-base"])
def test_the_check_passes_on_a_device_and_finds_a_wrong_shortcut(gpu, load, monkeypatch, name):
    shapes, checks = load("shapes"), load("gpu_checks")
    monkeypatch.setattr(checks, "DEVICE", "cuda")
    model, lengths = shapes.random_model(shapes.model_config(name, True), "cpu").cuda(), shapes.Lengths(48, 8)
    assert "error" not in checks.check_shortcuts(model, lengths)
    right = Packing.attention_mask
    monkeypatch.setattr(Packing, "attention_mask", lambda *args: torch.ones_like(right(*args)).tril())
    assert "scoring" in checks.check_shortcuts(model, lengths)["error"]
