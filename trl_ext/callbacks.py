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
        """Runs on every rank before each loss.

        Numbers put into `result` are logged as `custom_metrics/<key>`, averaged over the batches and ranks that gave
        one. For PPO, `batch` holds at least `completion_ids`, `completion_mask`, `token_rewards` and `advantages`,
        each `(batch, tokens)`.
        """
