"""The maths, as pure functions on `(batch, tokens)` tensors."""

from trl_ext.functional.estimators import AdvantageInputs, estimate_advantages, register_estimator

__all__ = ["AdvantageInputs", "estimate_advantages", "register_estimator"]
