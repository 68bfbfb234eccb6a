"""The slate recipe from its trainer on."""

from collections.abc import Sequence
from typing import Any

from trl_ext.scripts import text_run
from trl_ext.slateq.envs.simulator import InterestEvolution
from trl_ext.slateq.trainer import SlateQTrainer


def train_and_report(trainer: SlateQTrainer, eval_env: InterestEvolution | None, options: Sequence[Any]) -> None:
    """`eval_env` is the trainer's own, if it has one. `options` are the recipe's other dataclasses, for the report."""
    text_run.train_and_report(trainer, None, options)
