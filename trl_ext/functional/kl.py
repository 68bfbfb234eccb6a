"""Single-sample estimates of KL(policy ‖ reference)."""

import torch
from torch import Tensor

from trl_ext.errors import UsageError
from trl_ext.functional.masked import at_least_float32

_FAMILIES = {"k1": "k1", "kl": "k1", "abs": "abs", "k2": "k2", "mse": "k2", "k3": "k3", "low_var_kl": "k3"}
KL_KINDS = (*_FAMILIES, *(f"{name}+" for name in _FAMILIES))


def kl_estimate(logps: Tensor, ref_logps: Tensor, kind: str) -> Tensor:
    """The estimate at each sampled token, all `(batch, tokens)`, in at least float32.

    With d = logp − ref_logp, `k1` (or `kl`) is d, `abs` is |d|, `k2` (`mse`) is d²/2, and `k3` (`low_var_kl`) is
    exp(−d) + d − 1, clamped to 10. A trailing `+` keeps that value and takes k2's gradient.
    """
    family = _family(kind)
    log_ratio = at_least_float32(logps) - at_least_float32(ref_logps)
    k2 = log_ratio.square() / 2
    if family == "k3":
        bounded = (-log_ratio).clamp(-20, 20)
        value = (torch.expm1(bounded) - bounded).clamp(max=10)
    else:
        value = {"k1": log_ratio, "abs": log_ratio.abs(), "k2": k2}[family]
    return value.detach() + (k2 - k2.detach()) if kind.endswith("+") else value


def kl_loss(logps: Tensor, old_logps: Tensor, ref_logps: Tensor, kind: str, bias_correction: bool) -> Tensor:
    """The estimate as a loss for each token, all `(batch, tokens)`.

    k1 and k3 have KL's gradient only when multiplied by the undetached ratio to the sampling policy. k2 and the `+`
    kinds have it already, and the ratio would spoil it.
    """
    estimate = kl_estimate(logps, ref_logps, kind)
    if bias_correction and _needs_ratio(kind):
        return estimate * (logps - old_logps).clamp(max=20).exp()
    return estimate


def is_unbiased_in_reward(kind: str) -> bool:
    """Whether subtracting this estimate from the reward follows KL's gradient."""
    return _family(kind) == "k1"


def is_unbiased_as_loss(kind: str, bias_correction: bool) -> bool:
    """Whether `kl_loss` follows KL's gradient."""
    return bias_correction if _needs_ratio(kind) else kind != "abs"


def _needs_ratio(kind: str) -> bool:
    return not kind.endswith("+") and _family(kind) in ("k1", "k3")


def _family(kind: str) -> str:
    if kind not in KL_KINDS:
        raise UsageError(f'"{kind}" is not a KL estimator. Choose one of: {", ".join(KL_KINDS)}.')
    return _FAMILIES[kind.removesuffix("+")]
