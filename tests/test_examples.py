"""The examples of an own loop and of tools. On tiny models they run, and under `make test-matrix` real ones learn."""

import ast
import re
import runpy
import sys

import pytest
import transformers as hf

from tests import tiny
from tests.ppo.test_tools import tokenizer_with
from tests.processes import ROOT


@pytest.fixture
def example(tmp_path, monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def rewards_in(output):
    return [float(reward) for reward in re.findall(r"^step \d+: reward (\S+),", output, re.MULTILINE)]


@pytest.mark.slow
def test_the_sentiment_loop_runs_and_saves(example, tmp_path):
    judge = tiny.saved(tmp_path / "judge", tiny.classifier(labels=2, id2label={0: "NEGATIVE", 1: "POSITIVE"}))
    assert len(rewards_in(example("sentiment_loop.py", tiny.saved(tmp_path / "model", tiny.model()), 2, judge))) == 2
    trained = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "runs" / "sentiment")
    assert tiny.changed(tiny.weights(tiny.model()), tiny.weights(trained))


@pytest.mark.slow
def test_the_calculator_runs(example, tmp_path):
    tiny.model("llama", vocab_size=384).save_pretrained(tmp_path / "model")
    tokenizer_with("bare").save_pretrained(tmp_path / "model")
    scores = ast.literal_eval(example("calculator.py", tmp_path / "model", 1).splitlines()[-1])
    assert scores == {"reward": [0, 0], "tool_calls": [0, 0]}


@pytest.mark.slow
def test_the_search_example_pays_for_the_right_city_alone():
    module = runpy.run_path(str(ROOT / "examples" / "search.py"))
    row = module["questions"](module["NAMES"][-1:])[0]
    document = module["search"](row["prompt"][-1]["content"])
    assert f"born in {row['city']}" in document and document.startswith(module["NAMES"][-1])
    said = [[{"content": text}] for text in (f"In {row['city']}.", document, "")]
    assert module["is_right"](said, [row["city"]] * 3) == [1, 0, 0]


@pytest.mark.matrix
def test_the_clerk_who_looks_ahead_promises_less(example):
    myopic, q_learning = map(float, re.findall(r"mean return (\S+),", example("honest_clerk.py")))
    assert myopic < q_learning


@pytest.mark.matrix
def test_distilgpt2_learns_to_be_positive(example):
    rewards = rewards_in(example("sentiment_loop.py", "distilbert/distilgpt2", 20))
    assert sum(rewards[-4:]) / 4 > sum(rewards[:4]) / 4 + 0.2


@pytest.mark.matrix
def test_smollm2_learns_to_call_the_calculator(example):
    scores = ast.literal_eval(example("calculator.py").splitlines()[-1])
    assert all(after > before + 0.3 for before, after in scores.values())
