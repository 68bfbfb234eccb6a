import math

import pytest
import torch

from trl_ext.slateq import best_slate
from trl_ext.slateq.learning import losses
from trl_ext.slateq.slates import slate_value


def test_slate_target_is_the_reward_and_the_discounted_next_slate():
    value = slate_value(torch.ones(2, 2), torch.tensor([[2.0, 4], [2, 4]]), torch.ones(2), torch.zeros(2))
    assert losses.td_target(torch.ones(2), value, torch.tensor([False, True]), 0.9).tolist() == pytest.approx([2.8, 1])


def test_several_clicks_share_their_slate_and_none_is_an_outcome():
    shares = losses.outcome_shares(torch.tensor([[True, True], [False, True], [False, False]]))
    assert shares.tolist() == [[0.5, 0.5, 0], [0, 1, 0], [0, 0, 1]]


def test_likelihood_leaves_out_empty_positions():
    log_weights = torch.tensor([[1.0, 2, 50]]).log().requires_grad_()
    shown, shares = torch.tensor([[True, True, False]]), torch.tensor([[0.5, 0.5, 0, 0]])
    likelihood = losses.choice_log_likelihood(log_weights, torch.zeros(1), shown, shares)
    likelihood.backward()
    assert likelihood.item() == pytest.approx((math.log(1 / 4) + math.log(2 / 4)) / 2)
    assert log_weights.grad[0].tolist() == pytest.approx([0.25, 0, 0], abs=1e-6)


@pytest.mark.parametrize(("delta", "expected"), [(None, (0.125 + 4.5) / 2), (1.0, (0.125 + 2.5) / 2)])
def test_td_loss_counts_only_what_happened(delta, expected):
    loss = losses.td_loss(torch.tensor([[0.5, -3, 99]]), torch.tensor([[0.5, 0.5, 0]]), delta)
    assert loss.item() == pytest.approx(expected)


def test_an_unsupported_item_is_chosen_last_whatever_it_promises():
    torch.manual_seed(0)
    weights, q_values, null_q = torch.randn(300, 5).mul(2).exp(), torch.randn(300, 5), torch.randn(300)
    q_values[:, 0] += 100
    mask = torch.ones(300, 5, dtype=torch.bool)
    supported = losses.is_supported(torch.tensor([-9.0, 0, 1, 0, -1]).expand(300, 5), mask, 0.1)
    slate, _ = best_slate(*losses.distrust(weights, q_values, null_q, mask, supported), 4, torch.ones(300), null_q)
    assert (slate != 0).all()
