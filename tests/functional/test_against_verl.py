"""The numbers in the fixture were computed by verl 0.9.1."""

import json
from pathlib import Path

import pytest
import torch

from trl_ext.functional import AdvantageInputs
from trl_ext.functional.advantages import gae
from trl_ext.functional.estimators import estimate_advantages
from trl_ext.functional.kl import kl_estimate
from trl_ext.functional.masked import masked_whiten
from trl_ext.ppo.loss import aggregate, value_loss

VERL = json.loads((Path(__file__).parents[1] / "fixtures" / "verl_values.json").read_text())
GIVEN = {name: torch.tensor(value) if isinstance(value, list) else value for name, value in VERL["inputs"].items()}


def assert_matches(actual, expected, mask=GIVEN["mask"]):
    torch.testing.assert_close(actual[mask.bool()], torch.tensor(expected)[mask.bool()], atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", VERL["kl"])
def test_kl_value_and_gradient(kind):
    logps = GIVEN["logps"].clone().requires_grad_()
    estimate = kl_estimate(logps, GIVEN["ref_logps"], kind)
    estimate.sum().backward()
    assert_matches(estimate.detach(), VERL["kl"][kind]["value"])
    assert_matches(logps.grad, VERL["kl"][kind]["gradient"])


@pytest.mark.parametrize(("case", "mask"), [("gae", "mask"), ("gae_with_gaps", "mask_with_gaps")])
def test_gae(case, mask):
    advantages, returns = gae(GIVEN["rewards"], GIVEN["values"], GIVEN[mask], GIVEN["gamma"], GIVEN["lam"])
    assert_matches(masked_whiten(advantages, GIVEN[mask]), VERL["advantages"][case]["whitened"], GIVEN[mask])
    assert_matches(returns, VERL["advantages"][case]["returns"], GIVEN[mask])


@pytest.mark.parametrize("name", ["gae", "grpo", "rloo", "reinforce_plus_plus", "reinforce_plus_plus_baseline"])
def test_estimator(name):
    inputs = AdvantageInputs(**{key: GIVEN[key] for key in ("rewards", "mask", "values", "group_size", "gamma", "lam")})
    expected = VERL["advantages"][name]
    assert_matches(estimate_advantages(name, inputs), expected["whitened"] if name == "gae" else expected)


def test_value_loss():
    losses = value_loss(GIVEN["new_values"], GIVEN["values"], GIVEN["value_targets"], GIVEN["cliprange_value"])
    mean = aggregate(losses, GIVEN["mask"], "dapo", GIVEN["mask"].sum(), max_length=7)
    assert mean.item() == pytest.approx(VERL["value_loss_token_mean"], abs=1e-4)
