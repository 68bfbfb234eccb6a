import math

import numpy as np
import pytest
from datasets import Dataset

from benchmarks.slate_offline import record_random_sessions
from tests.slateq.helpers import make_trainer, simulator, train
from trl_ext.slateq import read_logs
from trl_ext.slateq.evaluation.baselines import Baselines, fit_position_weights
from trl_ext.slateq.evaluation.estimates import ndcg, self_normalized, session_mean


def test_ndcg_skips_rows_without_gain():
    gains, order = np.array([[0.0, 1, 0], [0, 0, 0], [2, 0, 1]]), np.tile([0, 1, 2], (3, 1))
    second = 1 / math.log2(3)
    assert ndcg(gains, order) == pytest.approx((second + 2.5 / (2 + second)) / 2)


def test_a_self_normalized_estimate_by_hand():
    estimate = self_normalized(np.array([[1.0], [0], [7]]), np.array([[2.0], [6], [0]]), np.arange(3))
    assert (estimate.mean, estimate.effective_rows) == pytest.approx((0.25, 1.6))
    assert estimate.high - estimate.mean == pytest.approx(12.7062 * 0.375, rel=1e-4)


def test_no_agreeing_slate_gives_no_estimate():
    assert math.isnan(self_normalized(np.ones((2, 1)), np.zeros((2, 1)), np.arange(2)).mean)


def test_copies_within_a_session_do_not_narrow_the_interval():
    values, session = np.random.default_rng(0).normal(size=30), np.arange(30)
    assert session_mean(values.repeat(5), session.repeat(5))[:3] == pytest.approx(session_mean(values, session)[:3])


def test_intervals_cover_the_true_reward_95_times_in_100():
    random, covered = np.random.default_rng(0), 0
    for _ in range(400):
        agrees = random.random((600, 1)) < 0.25
        estimate = self_normalized(
            random.random((600, 1)) < np.where(agrees, 0.6, 0.1), agrees / 0.25, np.arange(600) // 3
        )
        covered += estimate.low < 0.6 < estimate.high
    assert 0.92 < covered / 400 < 0.98


def test_position_weights_are_fitted_across_slates_of_two_lengths():
    # Weights 2 and 1 against 1 for no click.
    outcomes = [[1]] * 2 + [[0]] + [[1, 0]] * 2 + [[0, 1], [0, 0]]
    logs = read_logs(Dataset.from_list([{"slate": [1, 2][: len(c)], "clicks": c} for c in outcomes * 100]))
    assert fit_position_weights(logs) == pytest.approx([2, 1], rel=0.01)


def test_popularity_is_clicks_over_those_expected_at_the_same_positions():
    rows = [{"slate": ["hit"], "clicks": [1]}, {"slate": ["flop"], "clicks": [0]}] * 4
    held_out = read_logs(Dataset.from_list([{"slate": ["hit", "flop", "new"], "clicks": [0, 0, 0]}]))
    assert Baselines(read_logs(Dataset.from_list(rows))).popularity(held_out)[0] == pytest.approx([5 / 3, 1 / 3, 1])


def test_an_untrained_ranker_is_the_position_only_model_in_any_batches(tmp_path):
    rows = [
        {"slate": [1, 2, 1], "clicks": clicks} for clicks in ([1, 0, 0], [0, 1, 0], [0, 0, 0], [1, 1, 0], [0, 0, 1])
    ]
    first, second = (
        make_trainer(tmp_path, train_dataset=rows, eval_dataset=rows, per_device_eval_batch_size=size).measure()
        for size in (2, 5)
    )
    assert first == pytest.approx(second)
    assert first["log_likelihood"] == pytest.approx(first["position_only_log_likelihood"], abs=1e-6)
    assert first["logged_order_ndcg"] == pytest.approx((3 + 1 / math.log2(3)) / 4)


def test_off_policy_estimates_undo_the_logging_policy(tmp_path):
    # The good item pays 1 in nine of ten slates, and is shown in a fifth.
    good = [
        {"slate": ["good"], "clicks": [int(n > 0)], "propensity": 0.2, "item_propensities": [0.2]} for n in range(10)
    ]
    poor = [
        {"slate": ["poor"], "clicks": [int(n < 4)], "propensity": 0.8, "item_propensities": [0.8]} for n in range(40)
    ]
    rows = [row | {"candidates": ["poor", "good"]} for row in good + poor]
    metrics = train(tmp_path, train_dataset=rows, eval_dataset=rows, max_steps=30, learning_rate=0.05).measure()
    assert metrics["logged_reward"] == pytest.approx(13 / 50)
    assert [metrics["snips_reward"], metrics["item_snips_reward"]] == pytest.approx([0.9, 0.9])
    assert metrics["snips_effective_rows"] == pytest.approx(10)
    assert metrics["likelihood_gain_low"] > 0


def test_recorded_sessions_read_back_with_their_propensities():
    logs = read_logs(record_random_sessions(simulator(time_limit=3), sessions=10))
    assert np.bincount(logs.session).tolist() == [3] * 10
    assert not logs.terminated.any()
    assert (logs.reward == 4 * logs.clicks.any(1)).all()
    assert (set(logs.propensity), set(logs.item_propensities.flat)) == ({1 / 20}, {1 / 5})
