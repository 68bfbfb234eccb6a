import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor

from trl_ext.functional import AdvantageInputs, register_estimator
from trl_ext.functional.advantages import gae
from trl_ext.functional.estimators import ESTIMATORS, estimate_advantages
from trl_ext.functional.masked import masked_whiten
from trl_ext.ppo.loss import aggregate

NAN = float("nan")


def test_score_reaches_earlier_tokens_and_not_padding():
    advantages, _ = gae(tensor([[0.0, 0, 1, 0]]), torch.zeros(1, 4), tensor([[1, 1, 1, 0]]), 1.0, 0.95)
    assert advantages[0].tolist() == pytest.approx([0.9025, 0.95, 1, 0])


@pytest.mark.parametrize("hidden", [9.0, NAN])
def test_credit_passes_over_gaps_in_the_mask(hidden):
    rewards, values = tensor([[0, 0, hidden, 0, 1]]), tensor([[0.1, 0.2, hidden, hidden, 0.4]])
    advantages, _ = gae(rewards, values, tensor([[1, 1, 0, 0, 1]]), 0.9, 0.8)
    assert advantages[0].tolist() == pytest.approx([0.50624, 0.592, 0, 0, 0.6])


steps = st.lists(st.tuples(st.floats(-3, 3), st.floats(-3, 3), st.booleans()), min_size=1, max_size=8)


@given(steps, st.floats(0, 1), st.floats(0, 1))
def test_gae_is_the_discounted_sum_of_td_errors(steps, gamma, lam):
    rewards, values, mask = (tensor([column], dtype=torch.float64) for column in zip(*steps, strict=True))
    kept = [(reward, value) for reward, value, valid in steps if valid]
    errors = [r + gamma * after - v for (r, v), (_, after) in zip(kept, [*kept[1:], (0, 0)], strict=False)]
    expected = [sum((gamma * lam) ** k * error for k, error in enumerate(errors[t:])) for t in range(len(kept))]
    assert gae(rewards, values, mask, gamma, lam)[0][mask.bool()].tolist() == pytest.approx(expected, abs=1e-9)


def test_whitening_ignores_what_is_masked():
    assert masked_whiten(tensor([[1, 2, 3, NAN]]), tensor([[1, 1, 1, 0]])).tolist() == [[-1, 0, 1, 0]]


@pytest.mark.parametrize("mask", [[0, 0], [1, 0]])
def test_whitening_fewer_than_two_tokens_gives_zeros(mask):
    assert masked_whiten(tensor([[5.0, 7.0]]), tensor([mask])).tolist() == [[0, 0]]


def test_remax_subtracts_the_greedy_reward_from_the_reward_to_go():
    inputs = AdvantageInputs(
        rewards=tensor([[1.0, 0, 2, 0]]), mask=tensor([[1, 1, 1, 0]]), greedy_rewards=tensor([0.5])
    )
    assert estimate_advantages("remax", inputs).tolist() == [[2.5, 1.5, 1.5, 0]]


@pytest.mark.parametrize(("scale", "first"), [("none", -1), ("group", -(0.5**0.5)), ("batch", -1 / (20 / 3) ** 0.5)])
def test_grpo_scaling(scale, first):
    rewards = tensor([[0.0], [2], [4], [6]])
    inputs = AdvantageInputs(rewards=rewards, mask=torch.ones(4, 1), group_size=2, scale_rewards=scale)
    assert estimate_advantages("grpo", inputs)[0].item() == pytest.approx(first, abs=1e-5)


def test_sentence_rloo_compares_from_the_same_sentence_onward():
    # Sentences pay 1 and 2; 5 and then a stop; 0 and -1. So from the first on: 3, 5, -1. From the second: 2, 0, -1.
    rewards = tensor([[0.0, 1, 0, 2], [5, 0, 0, 0], [0, 0, 0, -1]])
    ends = tensor([[0, 1, 0, 1], [1, 0, 0, 0], [0, 0, 1, 1]])
    mask = tensor([[1, 1, 1, 1], [1, 1, 0, 0], [1, 1, 1, 1]])
    inputs = AdvantageInputs(rewards=rewards, mask=mask, sentence_ends=ends, group_size=3)
    assert estimate_advantages("sentence_rloo", inputs).tolist() == [
        [1, 1, 2.5, 2.5],
        [4, -0.5, 0, 0],
        [-5, -5, -5, -2],
    ]


@pytest.mark.parametrize(
    ("sentence_gamma", "expected"), [(0, [[-4, -4, 2, 2], [4, -2, 0, 0]]), (0.5, [[-3, -3, 2, 2], [3, -2, 0, 0]])]
)
def test_sentence_gamma_discounts_later_sentences_and_not_later_tokens(sentence_gamma, expected):
    # Sentences pay 1 and 2; 5 and then a stop. At 0.5, the first sentences are worth 1 + 1 and 5.
    rewards, ends = tensor([[0.0, 1, 0, 2], [5, 0, 0, 0]]), tensor([[0, 1, 0, 1], [1, 0, 0, 0]])
    mask = tensor([[1, 1, 1, 1], [1, 1, 0, 0]])
    inputs = AdvantageInputs(
        rewards=rewards, mask=mask, sentence_ends=ends, group_size=2, sentence_gamma=sentence_gamma
    )
    assert estimate_advantages("sentence_rloo", inputs).tolist() == expected


def test_token_mean_holds_each_sentence_against_all_tokens_of_its_group():
    # Two tokens at 1, two at 4, and one at 5: the mean is 3.
    rewards, ends = tensor([[0.0, 1, 0, 4], [5, 0, 0, 0]]), tensor([[0, 1, 0, 1], [1, 0, 0, 0]])
    mask = tensor([[1, 1, 1, 1], [1, 0, 0, 0]])
    inputs = AdvantageInputs(rewards=rewards, mask=mask, sentence_ends=ends, group_size=2, sentence_gamma=0)
    assert estimate_advantages("token_mean", inputs).tolist() == [[-2, -2, 1, 1], [2, 0, 0, 0]]


def test_sentence_rloo_without_sentences_is_rloo():
    inputs = AdvantageInputs(rewards=tensor([[0.0, 1], [0, 4], [0, 7]]), mask=torch.ones(3, 2), group_size=3)
    assert torch.equal(estimate_advantages("sentence_rloo", inputs), estimate_advantages("rloo", inputs))


@pytest.mark.parametrize("name", ["grpo", "rloo", "reinforce_plus_plus_baseline", "sentence_rloo", "token_mean"])
def test_an_unscored_row_is_no_part_of_its_groups_baseline(name):
    with_gap = AdvantageInputs(rewards=tensor([[1.0], [NAN], [4]]), mask=tensor([[1], [0], [1]]), group_size=3)
    without = AdvantageInputs(rewards=tensor([[1.0], [4]]), mask=torch.ones(2, 1), group_size=2)
    torch.testing.assert_close(estimate_advantages(name, with_gap)[[0, 2]], estimate_advantages(name, without))


def test_a_users_estimator_must_have_a_new_name_and_the_right_shape():
    with pytest.raises(ValueError, match="built-in"):
        register_estimator("gae")(lambda inputs: inputs.rewards)
    register_estimator("flat")(lambda inputs: inputs.totals)
    with pytest.raises(ValueError, match=r"returned shape \(2,\)"):
        estimate_advantages("flat", AdvantageInputs(rewards=torch.ones(2, 2), mask=torch.ones(2, 2)))
    del ESTIMATORS["flat"]


def test_token_mean_is_not_a_mean_of_means():
    parts = [(tensor([[4.0]]), tensor([[1]])), (torch.zeros(1, 3), torch.ones(1, 3))]
    assert sum(aggregate(*part, "dapo", mean_tokens=2, max_length=3) for part in parts) / 2 == 1
