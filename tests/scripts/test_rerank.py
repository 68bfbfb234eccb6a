"""`trl-ext summarize-rank`, and the commands that take its folder."""

import json
from unittest.mock import patch

import pytest

from tests import processes, tiny
from tests.scripts.recipes import QUICK, call, inputs, report
from trl_ext.commands.table import COMMANDS
from trl_ext.errors import UsageError

pytestmark = pytest.mark.slow
FLAGS = [*QUICK, "--max_steps", "8", "--max_completion_length", "4", "--junk_penalty", "0"]


def command(name, *flags):
    with patch("sys.argv", [name, *map(str, flags)]):
        COMMANDS[name].load()["main"]()


def predictions(path):
    return [json.loads(line)["prediction"].strip() for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rerank")
    flags = [*inputs(folder, "gpt2", chat=True), "--eval_file", folder / "rows.jsonl", *FLAGS]
    call("recipes/summarize_rank.py", *flags, "--output_dir", folder / "run")
    return folder, flags


def test_the_report_compares_five_ways_and_gives_a_verdict(run):
    found = report(run[0] / "run")
    assert list(found["ways"]) == ["greedy", "random", "most_likely", "pick", "oracle"]
    assert (found["before"], found["after"]) == (found["ways"]["greedy"], found["ways"]["pick"])
    assert found["ways"]["oracle"]["reward"] == max(each["reward"] for each in found["ways"].values())
    assert found["verdict"] in ("better", "worse", "unclear")


@pytest.mark.parametrize("names_the_model", [False, True])
def test_predict_writes_the_evaluated_picks_without_references(run, tmp_path, names_the_model):
    folder, model = run[0], ["--model_name_or_path", run[0] / "gpt2"] * names_the_model
    (tmp_path / "new.txt").write_text("\n".join(tiny.prompts(40)["prompt"]))
    files = ["--input_file", tmp_path / "new.txt", "--output_file", tmp_path / "out.jsonl"]
    command("predict", "--ranker", folder / "run", *model, *files, "--bf16", "false")
    assert predictions(tmp_path / "out.jsonl") == predictions(folder / "run" / "predictions" / "eval-step-8.jsonl")


def test_evaluate_scores_the_picks(run, tmp_path):
    files = ["--eval_file", run[0] / "rows.jsonl", "--output_dir", tmp_path, "--bf16", "false"]
    command("evaluate", "--model_name_or_path", run[0] / "run", *files)
    assert report(tmp_path)["after"]["rouge1"] == report(run[0] / "run")["after"]["rouge1"]


@pytest.mark.parametrize("form", ["", "ranker:"])
def test_the_folder_is_a_reward_on_the_command_line(run, tmp_path, form):
    reward = ["--reward_funcs", f"{form}{run[0] / 'run'}"]
    call("recipes/summarize_ppo.py", *inputs(tmp_path), *QUICK, *reward, "--output_dir", tmp_path / "ppo")
    assert "rewards/ranker/mean" in (tmp_path / "ppo" / "metrics.jsonl").read_text()


def test_a_folder_of_the_wrong_kind_is_told_where_it_belongs(run):
    with pytest.raises(UsageError, match="predict --ranker"):
        command("predict", "--model_name_or_path", run[0] / "run")
    with pytest.raises(UsageError, match="predict --ranker"):
        command(
            "rank", "--model_name_or_path", run[0] / "run", "--input_file", run[0] / "rows.jsonl", "--slate_size", 1
        )
    with pytest.raises(UsageError, match="holds no ranker of samples"):
        command("predict", "--ranker", run[0] / "gpt2")


def test_a_run_s_folder_brings_its_prompt_and_its_stops(tmp_path):
    own = ["--prompt_template", "d {document}", "--generation_kwargs", '{"stop_strings": ["yes"]}']
    flags = inputs(tmp_path, "gpt2", rows=20)
    call("recipes/summarize_ppo.py", *flags, *QUICK, *own, "--output_dir", tmp_path / "ppo")
    model = ["--model_name_or_path", tmp_path / "ppo"]
    call("recipes/summarize_rank.py", *flags[2:], *model, *FLAGS, "--output_dir", tmp_path / "run")
    config = report(tmp_path / "run")["config"]
    assert (config["prompt_template"], config["generation_kwargs"]) == ("d {document}", {"stop_strings": ["yes"]})


def test_two_ranks_draw_the_samples_of_one(run, tmp_path):
    processes.run("recipes/summarize_rank.py", *run[1], "--output_dir", tmp_path, config="multi_gpu")
    for way in ("greedy", "random", "most_likely", "oracle"):
        assert report(tmp_path)["ways"][way] == pytest.approx(report(run[0] / "run")["ways"][way])
