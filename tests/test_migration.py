"""Our side of the verl and RL4LMs jobs in docs/migration.md trains. tests/test_docs.py runs its Python."""

import re
import shlex
from pathlib import Path

import pytest
import yaml
from datasets import Dataset

from tests import tiny
from tests.processes import ROOT
from tests.scripts.recipes import QUICK, call, report
from trl_ext.verl import from_verl

SMALL = [*QUICK, "--output_dir", "run", "--eval_strategy", "no", "--save_strategy", "no", "--max_eval_samples", 2]
pytestmark = pytest.mark.slow


def block(holding):
    blocks = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs" / "migration.md").read_text(encoding="utf-8"), re.DOTALL)
    return next(each for each in blocks if holding in each)


def test_our_command_trains_on_verls_files_with_the_settings_of_verls_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("reward.py").write_text(block("def compute_score"))
    shared = {"data_source": "pets", "reward_model": {"style": "rule", "ground_truth": "cat"}}
    rows = [{"prompt": [{"role": "user", "content": text}], **shared} for text in tiny.prompts()["prompt"]]
    for name in ("train.parquet", "test.parquet"):
        Dataset.from_list(rows).to_parquet(name)
    flags = shlex.split(block("trl-ext ppo --").replace("\\\n", " "))[2:]
    converted = from_verl(block("main_ppo \\")).options
    tiny.saved(Path(converted["model_name_or_path"]), tiny.model("llama"), chat=True)
    call("recipes/rlhf_ppo.py", *flags, *SMALL)
    ran = report(tmp_path / "run")
    differing = {name for name, value in converted.items() if ran["config"][name] != value}
    of_this_test = {"max_steps", "max_completion_length", "report_to"}
    of_housekeeping = {"logging_steps", "save_total_limit"}
    assert ran["steps"] == 2 and all("vllm" in name for name in differing - of_this_test - of_housekeeping)


def test_our_config_for_rl4lms_job_trains_and_counts_as_it_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    theirs, ours = (yaml.safe_load(block(opening)) for opening in ("--config_path", "trl-ext summarize"))
    alg, length = theirs["alg"]["args"], theirs["env"]["args"]["max_episode_length"]
    tokens = theirs["env"]["n_envs"] * alg["n_steps"]
    assert ours["generation_batch_size"] * length == tokens
    assert ours["max_steps"] == theirs["train_evaluation"]["n_iters"] * alg["n_epochs"] * tokens / alg["batch_size"]
    tiny.saved(Path(ours["model_name_or_path"]), tiny.model("t5"))
    tiny.prompts(24).rename_columns({"prompt": "article", "summary": "highlights"}).to_json("rows.jsonl")
    Path("t5.yaml").write_text(re.sub(r"dataset_.*\n", "", block("trl-ext summarize")), encoding="utf-8")
    call("recipes/summarize_ppo.py", "--config", "t5.yaml", "--train_file", "rows.jsonl", *SMALL)
    assert report(tmp_path / "run")["steps"] == 2 and Path("run/critic.safetensors").exists()
