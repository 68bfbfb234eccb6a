import pytest
import torch
from torch.distributions import Categorical

from trl_ext.functional.logits import draw, logps_and_entropies, top_p_mask


@pytest.mark.parametrize("limited", [False, True])
def test_chunked_scores_and_gradients_equal_autograd(limited):
    torch.manual_seed(0)
    logits = torch.randn(7, 2**18, dtype=torch.float64, requires_grad=True)  # four chunks
    targets, mix = torch.randint(2**18, (7,)), torch.randn(2, 7)
    allowed = (torch.rand(logits.shape) < 0.5).scatter(1, targets[:, None], True) if limited else None
    plain = Categorical(logits=(logits / 0.7).masked_fill(~allowed, -1e9) if limited else logits / 0.7)
    expected = torch.stack([plain.log_prob(targets), plain.entropy()])
    actual = torch.stack(logps_and_entropies(logits, targets, 0.7, allowed))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad((each * mix).sum(), logits) for each in (actual, expected)))


def test_draws_follow_the_distribution_and_never_an_excluded_token():
    logits = torch.tensor([0, 0.2, 0, 0.8, 0]).log().expand(1000, 5)
    counts = draw(logits, torch.arange(1000) / 1000).bincount(minlength=5).tolist()
    assert counts == [0, pytest.approx(200, abs=1), 0, pytest.approx(800, abs=1), 0]


@pytest.mark.parametrize(("top_p", "least", "kept"), [(0.4, 1, [0, 1, 0]), (0.6, 1, [0, 1, 1]), (0.1, 3, [1, 1, 1])])
def test_top_p_mask(top_p, least, kept):
    assert top_p_mask(torch.tensor([[0.2, 0.5, 0.3]]).log(), top_p, least)[0].tolist() == kept
