import math
from itertools import permutations

import numpy as np
import pytest
from datasets import Dataset

from benchmarks.slate_click_only import APPEAL, click_only_rows
from benchmarks.slate_offline import record_random_sessions
from tests.slateq.helpers import make_trainer, simulator, train
from trl_ext.evaluation.intervals import grouped_mean, self_normalized
from trl_ext.slateq import read_logs
from trl_ext.slateq.evaluation import orders
from trl_ext.slateq.evaluation.baselines import fit_position_weights


def test_ndcg_skips_rows_without_gain():
    gains, keys = np.array([[0.0, 1, 0], [0, 0, 0], [2, 0, 1]]), np.tile([3.0, 2, 1], (3, 1))
    second = 1 / math.log2(3)
    assert orders.ndcg(keys, gains) == pytest.approx([second, np.nan, 2.5 / (2 + second)], nan_ok=True)


def test_equal_keys_score_the_mean_over_all_their_orders():
    random = np.random.default_rng(0)
    for _ in range(30):
        keys, clicks = random.integers(3, size=5), random.permutation([True, False, *(random.random(3) < 0.4)])
        found = []
        for order in (list(each) for each in permutations(range(5)) if (np.diff(keys[list(each)]) <= 0).all()):
            hits, misses = np.flatnonzero(clicks[order]), np.flatnonzero(~clicks[order])
            best = sum(1 / np.log2(np.arange(len(hits)) + 2))
            found.append([(hits[:, None] < misses).mean(), 1 / (hits[0] + 1), sum(1 / np.log2(hits + 2)) / best])
        padded = np.append(keys, -np.inf)[None], np.append(clicks, False)[None]
        measured = [measure(*padded)[0] for measure in (orders.auc, orders.reciprocal_rank, orders.ndcg)]
        assert measured == pytest.approx(np.mean(found, 0))


def test_a_self_normalized_estimate_by_hand():
    estimate = self_normalized(np.array([[1.0], [0], [7]]), np.array([[2.0], [6], [0]]), np.arange(3))
    assert (estimate.mean, estimate.effective_rows) == pytest.approx((0.25, 1.6))
    assert estimate.high - estimate.mean == pytest.approx(12.7062 * 0.375, rel=1e-4)


def test_no_agreeing_slate_gives_no_estimate():
    assert math.isnan(self_normalized(np.ones((2, 1)), np.zeros((2, 1)), np.arange(2)).mean)


def test_copies_within_a_session_do_not_narrow_the_interval():
    values, session = np.random.default_rng(0).normal(size=30), np.arange(30)
    assert grouped_mean(values.repeat(5), session.repeat(5))[:3] == pytest.approx(grouped_mean(values, session)[:3])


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


def test_popularity_allows_for_positions_and_most_clicked_does_not(tmp_path):
    # "low" gets all the clicks of the second position. "top" gets more, but fewer than others get at the first.
    rows = [{"slate": ["top", "low"], "clicks": [int(n < 6), int(n > 15)]} for n in range(20)]
    rows += [{"slate": [f"a{n}", f"b{n}"], "clicks": [1, 0]} for n in range(20)]
    metrics = make_trainer(
        tmp_path, train_dataset=rows, eval_dataset=[{"slate": ["top", "low"], "clicks": [0, 1]}]
    ).measure()
    assert (metrics["popularity_auc"], metrics["most_clicked_auc"], metrics["random_auc"]) == (1, 0, 0.5)


def test_the_linear_baseline_finds_the_true_slopes_on_any_scale(tmp_path):
    rows = [
        row | {"item_features": (np.multiply(row["item_features"], 100) + 1e4).tolist()}
        for row in click_only_rows(400, 0, 0)
    ]
    ranker = train(tmp_path, train_dataset=rows, max_steps=1).model
    assert np.multiply(ranker.baselines.models["linear"].slopes[:6], 100) == pytest.approx(APPEAL, abs=0.1)


def test_an_untrained_ranker_is_the_position_only_model_in_any_batches(tmp_path):
    rows = [
        {"slate": [1, 2, 1], "clicks": clicks} for clicks in ([1, 0, 0], [0, 1, 0], [0, 0, 0], [1, 1, 0], [0, 0, 1])
    ]
    first, second = (
        make_trainer(tmp_path, train_dataset=rows, eval_dataset=rows, per_device_eval_batch_size=size).measure()
        for size in (2, 5)
    )
    assert first == pytest.approx(second, nan_ok=True)
    assert first["log_likelihood"] == pytest.approx(first["position_only_log_likelihood"], abs=1e-6)
    assert first["logged_order_ndcg"] == pytest.approx((3 + 1 / math.log2(3)) / 4)


def test_recorded_sessions_read_back_with_their_propensities():
    logs = read_logs(record_random_sessions(simulator(time_limit=3), sessions=10)).padded()
    assert np.bincount(logs.session).tolist() == [3] * 10
    assert not logs.terminated.any()
    assert (logs.reward == 4 * logs.clicks.any(1)).all()
    assert (set(logs.propensity), set(logs.item_propensities.flat)) == ({1 / 20}, {1 / 5})


def test_without_positions_one_weight_serves_for_all(tmp_path):
    rows = [{"session_id": n, "item_id": item, "click": item == n % 4 == 0} for n in range(40) for item in range(2)]
    ranker = train(tmp_path, train_dataset=rows, max_steps=1).model
    assert ranker.position_bias is None
    assert ranker.baselines.position_weights == pytest.approx([1 / 6] * 2, rel=0.01)  # 2w / (1 + 2w) = 1 / 4


def test_the_order_that_is_measured_is_the_one_served_under_unchecked_position_weights(tmp_path):
    rows = [
        {"slate": [0, 1], "item_features": [[0.0], [1.0]], "clicks": [0, 1]},
        {"slate": [0, 1], "item_features": [[0.0], [1.0]], "clicks": [0, 0]},
    ]
    trainer = make_trainer(tmp_path, train_dataset=rows, eval_dataset=rows, serve="value")
    trainer.model.q_head.item_bias["item_features"].weight.data.fill_(1)
    assert trainer.model.rank(None, [[[0.0], [1.0]]], 2).tolist() == [[0, 1]]  # the second position seems seen more
    assert trainer.measure()["auc"] == 0
