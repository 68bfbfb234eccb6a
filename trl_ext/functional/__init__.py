"""The maths, as pure functions on `(batch, tokens)` tensors."""

from trl_ext.functional.advantages import gae
from trl_ext.functional.estimators import AdvantageInputs, estimate_advantages, register_estimator
from trl_ext.functional.kl import kl_estimate
from trl_ext.functional.masked import masked_whiten

__all__ = ["AdvantageInputs", "estimate_advantages", "gae", "kl_estimate", "masked_whiten", "register_estimator"]
