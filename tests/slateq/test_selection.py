"""What a ranker trained on logs serves."""

import json
import sys

import numpy as np
import pytest
from datasets import Dataset

from benchmarks.slate_click_only import click_only_rows
from tests.slateq.helpers import bait_logs, make_trainer, simulator, train
from tests.slateq.test_serving import run_rank
from trl_ext.commands import evaluate
from trl_ext.slateq import Ranker
from trl_ext.slateq.evaluation.reports import judge_logs, judge_returns

QUICK = {"max_steps": 40, "learning_rate": 0.05, "per_device_train_batch_size": 128}
NEW = click_only_rows(60, 2.0, seed=1)


def served_auc(ranker, rows):
    """From `rank` itself."""
    shares = []
    for row in rows:
        order = ranker.rank([row["user_features"]], [row["item_features"]], len(row["slate"]))[0].tolist()
        shares.append(1 - order.index(row["slate"].index(row["clicked"][0])) / (len(order) - 1))
    return np.mean(shares)


@pytest.fixture(scope="module")
def of_tastes(tmp_path_factory):
    trainer = train(tmp_path_factory.mktemp("tastes"), train_dataset=click_only_rows(400, 2.0, seed=0), **QUICK)
    trainer.save_model()
    return trainer


def test_click_only_logs_are_served_by_choice_as_the_report_measures(of_tastes):
    ranker, metrics = Ranker.from_pretrained(of_tastes.args.output_dir), of_tastes.measure(Dataset.from_list(NEW))
    assert ranker.serving.by == "choice" and "Q is left out" in ranker.serving.reasons[-1]
    assert served_auc(ranker, NEW) == pytest.approx(metrics["auc"])
    assert metrics["auc"] - metrics["linear_auc"] == pytest.approx(metrics["auc_gain"])
    assert metrics["auc_gain_low"] > 0.05


def test_the_last_sessions_are_held_out_whole(of_tastes):
    parts = of_tastes.train_dataset, of_tastes._logs.deciding, of_tastes.eval_dataset
    assert [set(logs.session) for logs in parts] == [set(range(320)), set(range(320, 360)), set(range(360, 400))]


def test_evaluate_scores_a_saved_ranker_on_new_logs(of_tastes, tmp_path, monkeypatch, capsys):
    (tmp_path / "new.jsonl").write_text("\n".join(map(json.dumps, NEW)))
    flags = ["--model_name_or_path", of_tastes.args.output_dir, "--eval_file", str(tmp_path / "new.jsonl")]
    monkeypatch.setattr(sys, "argv", ["evaluate", *flags, "--output_dir", str(tmp_path / "out")])
    evaluate.main()
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    assert report["after"] == pytest.approx(of_tastes.measure(Dataset.from_list(NEW)))
    assert (report["verdict"], report["serving"]["by"]) == ("better", "choice")
    assert "a linear model" in capsys.readouterr().out


def test_heads_that_learned_noise_give_way_to_the_linear_model(tmp_path, monkeypatch, capsys):
    settings = QUICK | {"learning_rate": 0.3, "max_steps": 10, "save_strategy": "steps", "save_steps": 10}
    train(tmp_path, train_dataset=click_only_rows(150, 0.0, seed=0), **settings)
    ranker = Ranker.from_pretrained(tmp_path / "checkpoint-10")
    expected = np.argsort(-np.dot(NEW[0]["item_features"], ranker.baselines.models["linear"].slopes))
    (line,) = run_rank(monkeypatch, capsys, tmp_path / "checkpoint-10", NEW[:1], tmp_path / "in.jsonl")
    assert (ranker.serving.by, line["indices"]) == ("linear", expected.tolist())


def test_served_counts_include_the_held_out_sessions_and_their_own_score_does_not(tmp_path):
    # Each session has items of its own, so only a baseline that has seen a session can order it.
    rows = [{"session_id": n, "slate": [f"no {n}", f"yes {n}"], "clicks": [0, 1]} for n in range(100)] * 2
    trainer = train(tmp_path, train_dataset=rows, position_bias=False, max_steps=1)
    assert trainer.measure()["auc"] == trainer.measure()["popularity_auc"] == 0.5
    assert trainer.model.rank(None, [row["slate"] for row in rows], 1).ravel().tolist() == [1] * 200


def test_q_is_served_where_held_out_sessions_bear_it_out(tmp_path):
    trainer = train(tmp_path / "a", train_dataset=bait_logs(400), gamma=0.9, **QUICK | {"max_steps": 80})
    assert trainer.model.rank([[0], [1]], [["bait", "keeper"]] * 2, 1).tolist() == [[1], [0]]
    assert (trainer.model.serving.by, judge_logs(trainer.measure()).word) == ("value", "better")
    further = train(tmp_path / "b", model=trainer.model, train_dataset=bait_logs(400), serve="choice", max_steps=1)
    assert further.model.serving.q_share == 0


@pytest.mark.parametrize(("rates", "expected"), [((0.2, 0.21, 0.2), [2, 1, 0]), ((0.1, 0.6, 0.05), [1, 2, 0])])
def test_the_best_item_comes_first_unless_a_later_position_is_clearly_seen_more(tmp_path, rates, expected):
    random, rows = np.random.default_rng(0), []
    for _ in range(600):
        appeal = random.normal(size=3)
        outcome = (np.append(appeal + np.log(rates), -2) + random.gumbel(size=4)).argmax()
        rows.append({"slate": [0, 1, 2], "item_features": appeal[:, None], "clicks": np.arange(3) == outcome})
    ranker = train(tmp_path, train_dataset=rows[:300], eval_dataset=rows[300:], max_steps=1).model
    assert ranker.rank(None, [[[0.0], [1.0], [2.0]]], 3)[0].tolist() == expected


def test_logs_too_few_to_hold_any_out_are_said_to_flatter(tmp_path, caplog):
    assert len(train(tmp_path, train_dataset=bait_logs(8)).train_dataset) == 14
    assert "judged on the training rows" in caplog.text


def test_a_ranker_from_logs_that_goes_on_in_an_environment_serves_by_value(tmp_path):
    row = {"slate": [0, 1], "clicks": [1, 0], "user_features": np.ones(20), "item_features": np.eye(20)[:2]}
    ranker = make_trainer(tmp_path, train_dataset=[row]).model
    assert ranker.serving.by == "choice"
    assert train(tmp_path, model=ranker, env=simulator()).model.serving.by == "value"


def interval(name, mean):
    return {name: mean, f"{name}_low": mean - 0.05, f"{name}_high": mean + 0.05}


@pytest.mark.parametrize(
    ("gains", "long_term", "word"),
    [
        ((0.1, 0, 0), None, "better"),
        ((0, 0, 0), None, "unclear"),
        ((0.1, -0.1, 0), None, "unclear"),
        ((-0.1, 0, 0), None, "worse"),
        ((-0.1, -0.1, -0.1), 0.1, "better"),
        ((-0.1, -0.1, -0.1), 0.0, "worse"),
    ],
)
def test_the_verdict_follows_the_intervals_of_the_gains(gains, long_term, word):
    metrics = {} if long_term is None else interval("long_term_gain", long_term)
    for name, gain in zip(("auc", "mrr", "ndcg"), gains, strict=True):
        metrics |= {name: 0.7 + gain, f"random_{name}": 0.5, f"popularity_{name}": 0.7} | interval(f"{name}_gain", gain)
    verdict = judge_logs(metrics)
    assert verdict.word == word and any("popularity at 0.700" in reason for reason in verdict.reasons)
    assert bool(verdict.advice) == (word != "better")


@pytest.mark.parametrize(("mean", "word"), [(2.2, "better"), (2.05, "unclear"), (1.5, "worse")])
def test_a_return_is_judged_against_the_best_fixed_policy(mean, word):
    baselines = {"random": interval("mean_return", 1), "myopic": interval("mean_return", 2)}
    assert judge_returns(interval("mean_return", mean), baselines).word == word
