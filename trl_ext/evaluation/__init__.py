"""Scoring a model's outputs on held-out rows."""

from trl_ext.evaluation.examiner import Examiner

__all__ = ["Examiner"]
