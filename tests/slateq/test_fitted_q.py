"""The estimated return of a session, where it can be worked out by hand."""

import random

import numpy as np
import pytest
from datasets import Dataset

from tests.slateq.helpers import make_trainer, train
from trl_ext.slateq import read_logs
from trl_ext.slateq.evaluation.fitted_q import FittedQ, interval_of
from trl_ext.slateq.evaluation.reports import judge_logs
from trl_ext.slateq.evaluation.scored_logs import ScoredLogs

SHARED = {"candidates": [0, 1], "item_features": [[1, 0], [0, 1]], "clicks": [1], "propensity": 0.5}


def sessions(count, seed=0, cut=0.0):
    """Item 0 pays 2, and 80% then leave. Item 1 pays 1, and 20% leave. Always showing one earns 2.5, or 5."""
    draw, rows = random.Random(seed), []
    for session in range(count):
        goes_on = True
        while goes_on:
            item = draw.randrange(2)
            stays, is_cut = draw.random() < [0.2, 0.8][item], draw.random() < cut
            rows.append(SHARED | {"session_id": session, "slate": [item], "reward": 2 - item, "truncated": is_cut})
            goes_on = stays and not is_cut
    return rows


def estimates(ranker, rows):
    scored = ScoredLogs(ranker, read_logs(Dataset.from_list(rows)), None, 4096)
    fitted, logged = FittedQ(scored, scored.heads), scored.logs.slate
    return [interval_of(fitted.estimate(each)) for each in (np.zeros_like(logged), np.ones_like(logged), logged)]


@pytest.fixture(scope="module")
def ranker(tmp_path_factory):
    return make_trainer(tmp_path_factory.mktemp("untrained"), train_dataset=sessions(20)).model


def test_the_logging_policy_gets_the_mean_of_its_sessions(ranker):
    rows = sessions(200)
    assert estimates(ranker, rows)[2].mean == pytest.approx(sum(row["reward"] for row in rows) / 200, abs=1e-4)


@pytest.mark.parametrize("cut", [0.0, 0.3], ids=["whole sessions", "sessions cut short"])
def test_other_policies_get_their_true_returns(ranker, cut):
    for estimate, truth in zip(estimates(ranker, sessions(3000, cut=cut)), (2.5, 5, 3), strict=True):
        assert estimate.low < truth < estimate.high < 1.4 * truth


@pytest.mark.slow
def test_the_intervals_cover_the_truth(ranker):
    trials = np.array([estimates(ranker, sessions(400, seed)) for seed in range(40)])
    truths = np.array([2.5, 5, 3])
    assert ((trials[..., 1] < truths) & (truths < trials[..., 2])).sum(0).min() >= 34


@pytest.mark.slow
def test_a_ranker_that_gives_up_reward_for_a_longer_session_is_better(tmp_path):
    settings = {"max_steps": 150, "learning_rate": 0.05, "per_device_train_batch_size": 256, "serve": "value"}
    report = train(tmp_path, train_dataset=sessions(1000), eval_dataset=sessions(1000, 1), **settings).report()
    assert report.after["dr_reward_high"] < report.after["logged_reward_low"]
    assert report.after["session_return_low"] < 5 < report.after["session_return_high"]
    assert report.verdict == "better" and "return of a session" in report.reasons[0]
    assert "uses no propensities" in str(report)
    unsure = report.after | {"session_return_gain_low": -1.0, "long_term_gain_low": np.nan}
    assert judge_logs(unsure).word == "unclear"


@pytest.mark.parametrize("change", [{"truncated": True}, {"candidates": None, "item_features": None}])
def test_there_is_no_estimate_without_endings_or_candidates(tmp_path, change):
    rows = [{name: cell for name, cell in (row | change).items() if cell is not None} for row in sessions(100)]
    assert "session_return" not in make_trainer(tmp_path, train_dataset=rows, eval_dataset=rows).measure()
