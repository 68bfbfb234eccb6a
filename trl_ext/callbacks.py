"""The callback that sees each training batch."""

from typing import Any

from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

__all__ = ["LearnCallback"]


class LearnCallback(TrainerCallback):
    """A `TrainerCallback` with one more event, sent by every trainer in this package."""

    def on_learn_on_batch(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        *,
        model: nn.Module,
        batch: dict[str, Any],
        result: dict[str, Any],
        **kwargs: Any,
    ) -> None:
        """Called on every rank for each micro-batch, before its loss is computed.

        Args:
            args: The trainer's config.
            state: The trainer's state, as in other callback events.
            control: The trainer's control flags, as in other callback events.
            model: The model that is being trained.
            batch: For PPO, at least `completion_ids`, `completion_mask`, `token_rewards` and `advantages`, each
                `(batch, tokens)`. docs/metrics.md lists all of PPO's keys, and docs/slateq.md those of SlateQ.
            result: Put numbers here to log them as `custom_metrics/<key>`, averaged over the batches and ranks that
                gave one.
            **kwargs: Accept these in an override, so that it goes on working if the event gains arguments.
        """
