"""Mistakes that every trainer here refuses in one message."""

from pathlib import Path

import pytest

from tests import tiny
from trl_ext.errors import UsageError
from trl_ext.models.loading import load_policy
from trl_ext.options.run import RunOptions
from trl_ext.rewards.named import RewardLoader


def test_a_run_without_a_step():
    with pytest.raises(UsageError, match="would take no step"):
        RunOptions(num_train_epochs=0)


def test_a_scheduler_argument_that_does_not_exist(tmp_path):
    with pytest.raises(UsageError, match=r"lr_scheduler_kwargs do not fit.*zzz"):
        tiny.trained(tmp_path, lr_scheduler_type="cosine", lr_scheduler_kwargs={"zzz": 1})


def test_a_model_folder_that_is_missing_or_cut(tmp_path):
    with pytest.raises(UsageError, match="no such folder"):
        load_policy(str(tmp_path / "mien"))
    weights = Path(tiny.saved(tmp_path / "mine", tiny.model()), "model.safetensors")
    weights.write_bytes(weights.read_bytes()[:100])
    with pytest.raises(UsageError, match='mine" cannot be loaded'):
        load_policy(str(weights.parent))


def test_a_class_that_needs_arguments(tmp_path):
    (tmp_path / "needy.py").write_text("class Mine:\n    def __init__(self, size): ...\n")
    with pytest.raises(UsageError, match=r"Mine cannot be built without arguments.*size"):
        RewardLoader(reference_column="summary").load(f"{tmp_path}/needy.py:Mine")


def test_a_reward_file_that_is_not_python(tmp_path):
    (tmp_path / "mine.py").write_text("\ndef reward(:\n")
    with pytest.raises(UsageError, match=r"mine\.py, line 2, is not valid Python"):
        RewardLoader(reference_column="summary").load(f"{tmp_path}/mine.py:reward")
