import pytest
import torch

from trl_ext.functional.kl import KL_KINDS, is_unbiased_as_loss, kl_estimate, kl_loss

TRUE_GRADIENT = 0.2218  # of KL((.8, .2) ‖ (.5, .5)), on the first logit


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_huge_log_ratios_give_finite_values_and_gradients(dtype):
    for kind in KL_KINDS:
        logps = torch.tensor([[0.0, -100.0]], dtype=dtype, requires_grad=True)
        estimate = kl_estimate(logps, torch.tensor([[-100.0, 0.0]], dtype=dtype), kind)
        estimate.sum().backward()
        assert estimate.isfinite().all() and logps.grad.isfinite().all(), kind


def expected_gradient(kind, bias_correction):
    logits = torch.tensor([0.8, 0.2]).log().requires_grad_()
    logps = logits.log_softmax(0)
    losses = kl_loss(logps, logps.detach(), torch.tensor([0.5, 0.5]).log(), kind, bias_correction)
    (logps.detach().exp() * losses).sum().backward()
    return logits.grad[0].item()


@pytest.mark.parametrize(("kind", "gradient"), [("k1", 0), ("k2", TRUE_GRADIENT), ("k3", 0.3)])
def test_gradient_as_a_loss_without_the_ratio(kind, gradient):
    assert expected_gradient(kind, bias_correction=False) == pytest.approx(gradient, abs=1e-4)


@pytest.mark.parametrize("bias_correction", [False, True])
def test_exactly_the_kinds_called_unbiased_have_the_true_gradient(bias_correction):
    for kind in KL_KINDS:
        is_true = expected_gradient(kind, bias_correction) == pytest.approx(TRUE_GRADIENT, abs=1e-4)
        assert is_true == is_unbiased_as_loss(kind, bias_correction), kind


def test_unknown_kind_lists_the_known():
    with pytest.raises(ValueError, match="low_var_kl"):
        kl_estimate(torch.zeros(1), torch.zeros(1), "k4")
