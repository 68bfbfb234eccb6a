import math

import numpy as np
import pytest
from scipy import stats

from trl_ext.evaluation.comparison import Comparison
from trl_ext.evaluation.statistics import Examination, mean_of


def examined(step, documents=(), **scores):
    measured = {name: mean_of([None if math.isnan(each) else each for each in rows]) for name, rows in scores.items()}
    return Examination(step, None, measured, documents)


def comparison(**changes):
    """Each metric goes from .25 by its change, give or take .03."""
    spread = np.array([-1, 1]) * 0.03 / stats.t.ppf(0.975, 1)
    before = examined(0, **{name: [0.25, 0.25] for name in changes})
    return Comparison(before, examined(8, **{name: 0.25 + by + spread for name, by in changes.items()}))


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ({"reward": 0.1}, "better"),
        ({"reward": -0.1}, "worse"),
        ({"reward": 0.02, "loops": 0.0}, "unclear"),
        ({"reward": 0.1, "loops": 0.21}, "worse"),
        ({"reward": 0.1, "loops": 0.1}, "unclear"),
        ({"reward": 0.1, "cut_off": 0.3}, "unclear"),
        ({"reward": 0.1, "loops": 0.04}, "better"),
        ({"reward": 0.1, "loops": 0.21, "filler": -0.24}, "unclear"),
        ({"reward": 0.1, "loops": 0.7, "filler": -0.1}, "worse"),
        ({"reward": 0.1, "filler": 0.21, "cut_off": -0.24}, "worse"),
        ({"reward": 0.1, "empty": 0.3, "loops": -0.2, "filler": -0.2}, "worse"),
        ({"reward": 0.1, "rougeL": -0.1}, "unclear"),
        ({"reward": 0.0, "rougeL": -0.1}, "worse"),
        ({"reward": 0.1, "rouge1": 0.1, "invented": 0.21}, "worse"),
        ({"rouge1": 0.1, "loops": 0.21}, "unclear"),
    ],
    ids=str,
)
def test_the_verdict_weighs_the_gain_against_junk(changes, word):
    verdict = comparison(**changes).verdict()
    assert verdict.word == word and bool(verdict.advice) == (word != "better")


def test_the_reasons_give_the_numbers_and_their_steps():
    assert comparison(reward=-0.1, loops=0.2).verdict().reasons == [
        "reward fell from 0.250 at step 0 to 0.150 at step 8 (95% interval -0.130 to -0.070).",
        "The share of outputs that loop rose from 25% at step 0 to 45% at step 8.",
    ]


def test_faithfulness_is_among_the_reasons_wherever_it_is_measured():
    before = examined(0, rouge1=[0.2, 0.4, 0.3], faithfulness=[0.1, 0.2, 0.3])
    after = examined(4, rouge1=[0.4, 0.2, 0.3], faithfulness=[0.5, 0.61, 0.69])
    assert Comparison(before, after).verdict().reasons[1].startswith("faithfulness rose from 0.200 at step 0 to 0.600")


def test_one_row_tells_nothing_unless_the_model_has_stopped_writing():
    start = examined(0, reward=[0], empty=[0])
    assert Comparison(start, examined(1, reward=[1], empty=[0])).verdict().word == "unclear"
    assert Comparison(start, examined(1, reward=[1], empty=[1])).verdict().word == "worse"


def test_a_gain_is_of_the_rows_that_have_both_scores():
    paired = Comparison(examined(0, reward=[0, 4, 6, math.nan]), examined(1, reward=[math.nan, 5, 7, 9]))
    assert tuple(paired.gains["reward"]) == (1, 1, 1, 2)
    assert "from 5.000 at step 0 to 6.000 at step 1" in paired.verdict().reasons[0]
    assert "on the 2 of 4 rows" in paired.verdict().reasons[0]


@pytest.mark.parametrize("tries", [1, 4])
def test_the_rows_of_a_document_count_as_one_and_a_choice_widens_the_interval(tries):
    gains = np.array([0.3, -0.1, 0.5, 0.2, 0.0])
    after = examined(1, np.arange(5).repeat(3).tolist(), reward=gains.repeat(3))
    found = after.gain_over(examined(0, reward=[0] * 15), "reward", tries)
    assert found[1:3] == pytest.approx(stats.ttest_1samp(gains, 0).confidence_interval(1 - 0.05 / tries))


def test_changed_outputs_come_worst_first_and_cannot_steer_the_terminal():
    def with_outputs(step, scores):
        texts = {"prompt": "p", "prediction": f"\x1b[2J{step}", "references": ["r"]}
        records = [texts | {"row": row, "scores": {"reward": score}} for row, score in enumerate(scores)]
        return Examination(step, None, {"reward": mean_of(scores)}, records=records)

    paired = Comparison(with_outputs(0, [1, 5, 3]), with_outputs(7, [2, 1, None]))
    assert [(row["row"], row["change"]) for row in paired.changed_outputs()] == [(1, -4), (0, 1)]
    shown = "\n".join(paired.examples(("old", "new")))
    assert shown.count("  new: [2J7") == 2 and "\x1b" not in shown


def share_called_better(gain, unscored, most_rows, tries, is_binary, runs=400):
    """Of simulated runs on 30 documents. A document's rows move together, and it is hard rows that go unscored."""
    rng, words = np.random.default_rng(0), []
    for _ in range(runs):
        documents = np.arange(30).repeat(rng.integers(1, most_rows + 1, 30))
        level = rng.normal(size=30)[documents]

        def evaluate(step, documents=documents, level=level):
            scores = level + rng.normal(size=30)[documents] / 2 + rng.normal(size=len(level)) / 10 + gain * (step > 0)
            is_lost = (level < 0) & (rng.random(len(level)) < unscored * (1 + (step > 0)))
            return examined(
                step, documents.tolist(), reward=np.where(is_lost, np.nan, scores > 0 if is_binary else scores)
            )

        start, *trained = map(evaluate, range(tries + 1))
        kept = max(trained, key=lambda each: each.gain_over(start, "reward").mean)
        words.append(Comparison(start, kept, tries).verdict().word)
    return words.count("better") / runs


@pytest.mark.parametrize("is_binary", [False, True])
@pytest.mark.parametrize(
    ("unscored", "most_rows", "tries"), [(0, 1, 1), (0.2, 1, 1), (0, 6, 1), (0, 1, 4), (0.2, 6, 4)]
)
def test_without_a_real_change_at_most_one_run_in_twenty_is_better(unscored, most_rows, tries, is_binary):
    assert share_called_better(0, unscored, most_rows, tries, is_binary) <= 0.05


def test_a_real_gain_is_still_found():
    assert share_called_better(0.5, 0.2, 6, 4, False, runs=100) > 0.8


@pytest.mark.parametrize("changes", [{"reward": 0.04}, {"reward": 0.04, "loops": 0.1}, {"reward": 0.0, "loops": 0.1}])
def test_having_been_chosen_can_cost_a_model_its_win_and_never_makes_or_hides_a_loss(changes):
    plain = comparison(**changes)
    assert Comparison(plain.before, plain.after, tries=4).verdict().sign == min(plain.verdict().sign, 0)
