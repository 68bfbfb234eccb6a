"""What version 1 stored must open in every later release. A new version adds fixtures, and replaces none."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests import processes
from tests.scripts.recipes import call, report
from trl_ext import PPOConfig

STORED = processes.ROOT / "tests" / "fixtures" / "format_1"


def test_a_version_1_checkpoint_and_config_resume_to_the_version_1_report(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    call("recipes/summarize_ppo.py", "--config", "config.yaml", "--resume_from_checkpoint")
    then, now = report(STORED / "run"), report(tmp_path / "copy" / "run")
    assert now.keys() >= then.keys() and now["config"].keys() >= then["config"].keys()
    assert now["before"] == then["before"]
    assert [now["config"][name] for name in ("junk_penalty", "allow_new_names", "sft_coef")] == [0, True, 0]
    assert {name: now["after"][name] for name in then["after"]} == pytest.approx(then["after"])
    critics = (load_file(folder / "run" / "critic.safetensors") for folder in (tmp_path / "copy", STORED))
    torch.testing.assert_close(*critics, atol=1e-4, rtol=0)


def test_version_1_options_load():
    config = PPOConfig.load(STORED / "run" / "checkpoint-3")
    assert (config.kl_ctrl, config.steps_per_generation, config.nlpo_top_p) == ("adaptive", 4, 0.9)
