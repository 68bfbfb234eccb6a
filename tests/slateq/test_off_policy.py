import numpy as np
import pytest
from datasets import Dataset
from scipy.stats import beta

from tests.slateq.helpers import make_trainer, train
from trl_ext.evaluation.intervals import grouped_mean, self_normalized
from trl_ext.slateq import read_logs
from trl_ext.slateq.evaluation.off_policy import _estimates, allow_for_rare
from trl_ext.slateq.evaluation.reports import report_on_logs

# The good item pays 1 in nine of ten slates, and is shown in a fifth.
GOOD = [{"slate": ["good"], "clicks": [int(n > 0)], "propensity": 0.2, "item_propensities": [0.2]} for n in range(10)]
POOR = [{"slate": ["poor"], "clicks": [int(n < 4)], "propensity": 0.8, "item_propensities": [0.8]} for n in range(40)]


def conclusions(ranker, metrics):
    return report_on_logs(metrics, ranker.serving, "").to_dict()


def test_estimates_undo_the_logging_policy(tmp_path):
    rows = [row | {"candidates": ["poor", "good"]} for row in GOOD + POOR]
    trainer = train(tmp_path, train_dataset=rows, eval_dataset=rows, max_steps=30, learning_rate=0.05)
    metrics = trainer.measure()
    assert metrics["logged_reward"] == pytest.approx(13 / 50)
    for name in ("snips_reward", "dr_reward", "item_snips_reward", "item_dr_reward"):
        assert [metrics[name], metrics[f"random_{name}"]] == pytest.approx([0.9, 0.5])
    assert [metrics["snips_effective_rows"], metrics["snips_effective_clicks"]] == pytest.approx([10, 9])
    assert metrics["likelihood_gain_low"] > 0
    said = conclusions(trainer.model, metrics)
    assert (
        said["verdict"] == "unclear" and "too little data for the reward of the ranker" in said["off_policy_notes"][0]
    )
    assert conclusions(trainer.model, trainer.measure(Dataset.from_list(rows * 10)))["verdict"] == "better"


def test_without_candidates_there_is_no_estimate_and_the_report_says_why(tmp_path):
    trainer = make_trainer(tmp_path, train_dataset=GOOD + POOR, eval_dataset=GOOD + POOR)
    metrics = trainer.measure()
    assert [name for name in metrics if name.endswith("_reward")] == ["logged_reward"]
    assert "all_candidates" in conclusions(trainer.model, metrics)["off_policy_notes"][0]


def test_a_lone_impression_is_held_against_the_rankers_item_at_its_position(tmp_path):
    clicks = {("a", 1): 8, ("b", 1): 4, ("a", 2): 4, ("b", 2): 1}  # of ten
    rows = [
        {"item_id": item, "position": position, "click": int(n < count), "propensity": 0.5}
        for (item, position), count in clicks.items()
        for n in range(10)
    ]
    logs = read_logs(Dataset.from_list(rows), all_candidates=True)
    metrics = train(tmp_path, train_dataset=logs, serve="choice").measure(logs)
    assert [metrics["item_snips_reward"], metrics["item_dr_reward"]] == pytest.approx([9 / 20] * 2)
    assert metrics["random_item_snips_reward"] == pytest.approx(17 / 40)


def test_a_doubly_robust_estimate_by_hand():
    rewards, predicted, weights = np.array([[1.0, 0, 0], [0.5, 0.25, 0.9], [3, 1, 0]])[..., None]
    found = _estimates(rewards, predicted, weights, np.array([0.5, 0.25, 0.15]), np.arange(3), 1.0)
    assert [found["snips_reward"], found["dr_reward"]] == pytest.approx([0.75, 0.3 + (3 * 0.5 - 0.25) / 4])


@pytest.mark.parametrize("clicks", [0, 1, 5, 500, 1000])
def test_equally_weighted_clicks_get_the_exact_binomial_interval(clicks):
    found = allow_for_rare(grouped_mean(1.0 * (np.arange(1000) < clicks), np.arange(1000)), 0, 1)
    exact = (
        np.nan_to_num(beta.ppf(0.025, clicks, 1001 - clicks)),
        np.nan_to_num(beta.ppf(0.975, clicks + 1, 1000 - clicks), nan=1),
    )
    assert (found.low, found.high) == pytest.approx(exact, rel=0.02)


def test_intervals_cover_a_click_rate_of_four_in_a_thousand_under_uneven_weights():
    random, covered = np.random.default_rng(0), 0
    policy = np.exp(1.5 * random.normal(size=34))
    for _ in range(300):
        weights = policy.sum() / policy[random.choice(34, (2000, 1), p=policy / policy.sum())]
        found = allow_for_rare(self_normalized(random.random((2000, 1)) < 0.004, weights, np.arange(2000)), 0, 1)
        covered += found.low <= 0.004 <= found.high < 0.1
    assert covered >= 285
