import pytest

from trl_ext.evaluation.verdict import judge


def comparison(**changes):
    """Each metric goes from .5 by its change, give or take .03."""
    gains = {name: {"gain": by, "low": by - 0.03, "high": by + 0.03} for name, by in changes.items()}
    after = {name: 0.5 + by for name, by in changes.items()}
    return {"before": dict.fromkeys(changes, 0.5), "after": after, "gain": gains}


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ({"reward": 0.1}, "better"),
        ({"reward": -0.1}, "worse"),
        ({"reward": 0.02, "loops": 0.0}, "unclear"),
        ({"reward": 0.1, "loops": 0.2}, "worse"),
        ({"reward": 0.1, "loops": 0.1}, "unclear"),
        ({"reward": 0.1, "cut_off": 0.3}, "unclear"),
        ({"reward": 0.1, "loops": 0.04}, "better"),
        ({"reward": 0.1, "loops": 0.2, "cut_off": -0.4}, "unclear"),
        ({"reward": 0.0, "loops": 0.2, "cut_off": -0.4}, "worse"),
        ({"reward": 0.1, "rougeL": -0.1}, "unclear"),
        ({"reward": 0.0, "rougeL": -0.1}, "worse"),
        ({"reward": 0.1, "invented": 0.2}, "better"),
        ({"reward": 0.1, "rouge1": 0.1, "invented": 0.2}, "worse"),
        ({"rouge1": 0.1, "loops": 0.2}, "unclear"),
    ],
    ids=str,
)
def test_the_verdict_weighs_the_gain_against_junk(changes, word):
    verdict = judge(comparison(**changes))
    assert verdict.word == word and bool(verdict.advice) == (word != "better")


def test_the_reasons_give_the_numbers():
    assert judge(comparison(reward=-0.1, loops=0.2)).reasons == [
        "reward fell from 0.500 to 0.400 (95% interval -0.130 to -0.070).",
        "The share of outputs that loop rose from 50% to 70%.",
    ]


def test_without_a_comparison_it_is_unclear():
    verdict = judge({"after": {"reward": 1.0}, "not_compared": "The rows changed."})
    assert (verdict.word, verdict.reasons) == ("unclear", ["The rows changed."])
