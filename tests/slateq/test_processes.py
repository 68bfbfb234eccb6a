"""The recipe, two ranks and serving, in real processes."""

import json
import runpy
import subprocess
import sys

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file

from tests import processes
from tests.slateq.helpers import bait_logs, simulator, train
from tests.slateq.two_ranks import ON_LOGS
from trl_ext.errors import UsageError
from trl_ext.slateq import Ranker

RECIPE = "recipes/slateq_rank.py"
SMALL = ("--max_steps", "4", "--num_envs", "8", "--learning_starts", "8", "--replay_size", "64", "--eval_episodes", "8")
SMALL += ("--time_limit", "5", "--per_device_train_batch_size", "16")


def run_here(monkeypatch, folder, *flags):
    monkeypatch.setattr(sys, "argv", [RECIPE, "--output_dir", str(folder), "--report_to", "none", *map(str, flags)])
    runpy.run_path(str(processes.ROOT / RECIPE))["main"]()
    return json.loads((folder / "report.json").read_text())


def test_the_recipe_reports_on_logs_beside_the_baselines(tmp_path, monkeypatch, capsys):
    path = tmp_path / "logs.jsonl"
    path.write_text("\n".join(json.dumps(row | {"propensity": 0.5}) for row in bait_logs()).replace("clicks", "taps"))
    flags = ("--train_file", path, "--log_columns", "clicks=taps", "--max_steps", 2, "--save_strategy", "no")
    report = run_here(monkeypatch, tmp_path / "run", *flags)
    assert report["after"]["log_likelihood"] != report["before"]["log_likelihood"]
    assert report["after"].keys() >= {"ndcg", "logged_order_ndcg", "popularity_ndcg", "snips_reward_low"}
    assert "popularity" in capsys.readouterr().out


def test_the_recipe_takes_a_data_set_by_name(tmp_path, monkeypatch):
    unclicked = [row | {"clicks": [0], "reward": 0} for row in bait_logs(2)]
    for split, rows in (("train", bait_logs(8)), ("validation", unclicked)):
        Dataset.from_list([row | {"propensity": 0.5} for row in rows]).to_parquet(tmp_path / "hub" / f"{split}.parquet")
    flags = ("--dataset_name", tmp_path / "hub", "--max_steps", 1, "--save_strategy", "no")
    assert run_here(monkeypatch, tmp_path / "run", *flags)["after"]["logged_reward"] == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--slate_size", 11), "slate of 11 cannot be filled from 10"),
        (("--train_file", "x.csv", "--num_candidates", 5), "num_candidates has no effect without the simulator"),
        (("--items_file", "x.csv"), "items_file has no effect without train_file"),
        (("--lora_r", 4), "lora_r has no effect"),
    ],
)
def test_the_recipe_refuses_flags_that_cannot_work(tmp_path, monkeypatch, flags, message):
    with pytest.raises(UsageError, match=message):
        run_here(monkeypatch, tmp_path, *flags)


@pytest.mark.matrix
def test_the_recipe_logs_to_wandb_and_resumes_in_a_new_process(tmp_path, monkeypatch):
    printed = processes.run(RECIPE, "--output_dir", tmp_path / "whole", *SMALL)
    assert "myopic" in printed and "random" in printed
    (record,) = (tmp_path / "whole").glob("wandb/offline-run-*/*.wandb")
    assert b"train/q_clicked" in record.read_bytes() and b"eval/mean_return" in record.read_bytes()
    whole = json.loads((tmp_path / "whole" / "report.json").read_text())
    resumed = run_here(
        monkeypatch, tmp_path / "on", *SMALL, "--resume_from_checkpoint", tmp_path / "whole/checkpoint-3"
    )
    assert (resumed["before"], resumed["after"]) == (whole["before"], whole["after"])
    weights = [load_file(tmp_path / run / "model.safetensors") for run in ("whole", "on")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.slow
def test_the_text_config_trains_a_ranker_of_strings(tmp_path, monkeypatch):
    config = processes.ROOT / "recipes/configs/slateq_text.yaml"
    run_here(monkeypatch, tmp_path, "--config", config, *SMALL, "--save_strategy", "no")
    ranker = Ranker.from_pretrained(tmp_path)
    assert ranker.config.backbone["hidden_size"] == 384
    assert sorted(ranker.rank(["I like pets and cars"], [["kittens", "black holes"]], 2)[0].tolist()) == [0, 1]


@pytest.mark.slow
def test_plain_transformers_serves_without_the_trainer_or_the_simulator(tmp_path):
    trainer = train(tmp_path, env=simulator())
    trainer.save_model()
    code = (
        "import sys, torch; from transformers import AutoModel;"
        "ranker = AutoModel.from_pretrained(sys.argv[1], trust_remote_code=True);"
        "ranker.save_pretrained(sys.argv[1] + '/again');"
        "print(ranker.rank(torch.ones(1, 20), torch.eye(20)[None], 5).tolist());"
        "assert not {'gymnasium', 'trl', 'trl_ext.slateq.envs.simulator'} & set(sys.modules)"
    )
    environment = processes.ENVIRONMENT | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path], env=environment, text=True)
    assert [path.name for path in (tmp_path / "again").glob("*.py")] == ["modeling_slateq.py"]
    assert (
        json.loads(printed.splitlines()[-1]) == trainer.model.rank(torch.ones(1, 20), torch.eye(20)[None], 5).tolist()
    )


@pytest.mark.matrix
@pytest.mark.parametrize("config", ["multi_gpu", "deepspeed_zero2"])
def test_two_ranks_agree_resume_and_equal_one_process(tmp_path, config):
    processes.run("tests/slateq/two_ranks.py", tmp_path, config=config)
    for name in ("online", "text", "logs"):
        first = load_file(tmp_path / f"{name}-whole-0.safetensors")
        for other in ("whole-1", "resumed-0", "resumed-1"):
            torch.testing.assert_close(load_file(tmp_path / f"{name}-{other}.safetensors"), first, rtol=0, atol=1e-6)
    assert (tmp_path / "users-0.txt").read_text() != (tmp_path / "users-1.txt").read_text()
    alone = train(tmp_path / "alone", per_device_train_batch_size=8, **ON_LOGS)
    torch.testing.assert_close(alone.model.state_dict(), first, rtol=0, atol=1e-6)
    for rank in (0, 1):
        assert float((tmp_path / f"likelihood-{rank}.txt").read_text()) == pytest.approx(
            alone.measure()["log_likelihood"]
        )


@pytest.mark.matrix
def test_the_rank_command_prints_nothing_but_its_lines(tmp_path):
    train(tmp_path, train_dataset=bait_logs()).save_model()
    path = tmp_path / "requests.csv"
    path.write_text('user_features,candidates\n[0],"[""bait"", ""new""]"\n')
    command = [sys.executable, "-m", "trl_ext.cli", "rank", "--model_name_or_path", tmp_path, "--input_file", path]
    printed = subprocess.check_output(command, env=processes.ENVIRONMENT)
    assert sorted(json.loads(printed)["slate"]) == ["bait", "new"]
