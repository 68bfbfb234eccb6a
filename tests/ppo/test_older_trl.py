"""What stands in for TRL 1.20's own code. `make test-oldest` runs it inside the older TRL."""

import math
from types import SimpleNamespace

import pytest
import torch

from trl_ext.ppo import older_trl


@pytest.fixture(autouse=True)
def _older(monkeypatch):
    monkeypatch.setattr(older_trl, "IS_OLDER", True)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("token_truncate", [2, 3, 0.5, 1, 1]),
        ("token_mask", [2, 0, 0, 1, 1]),
        ("sequence_truncate", [3]),
        ("sequence_mask", [0]),
    ],
)
def test_the_correction_bounds_the_ratios_of_the_policys_own_scored_tokens(mode, expected):
    batch = {"sampling_per_token_logps": -torch.tensor([[2, 8, 0.25, math.nan, 9]]).log()}
    batch |= {"completion_mask": torch.ones(1, 5), "tool_mask": torch.tensor([[1, 1, 1, 1, 0]])}
    options = {"correction": True, "mode": mode, "clip_min": 0.5, "clip_max": 3.0}
    args = SimpleNamespace(
        use_vllm=True, **{f"vllm_importance_sampling_{name}": each for name, each in options.items()}
    )
    corrected = older_trl.with_sampler_correction(batch, torch.zeros(1, 5), args)
    assert corrected["importance_sampling_ratio"][0].tolist() == pytest.approx(expected)


def test_credentials_of_the_environment_are_hidden_at_any_depth(monkeypatch):
    environment = {"SHOP_API_KEY": "made.up+value", "SHOP_TOKEN": "short", "MONKEY": "not a credential"}
    monkeypatch.setattr(older_trl, "os", SimpleNamespace(environ=environment))
    logged = [[{"content": "made.up+value, short, not a credential"}], 3]
    assert older_trl.redact_secrets(logged) == [[{"content": "<REDACTED>, short, not a credential"}], 3]
