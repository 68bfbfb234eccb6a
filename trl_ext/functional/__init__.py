"""The maths, as pure functions on `(batch, tokens)` tensors."""

from trl_ext.functional.estimators import AdvantageInputs, register_estimator

__all__ = ["AdvantageInputs", "register_estimator"]
