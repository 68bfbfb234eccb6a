"""The callback that sees each training batch."""

from typing import Any

from torch import Tensor, nn
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from trl_ext.errors import UsageError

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
            state: The trainer's state.
            control: The trainer's control flags.
            model: The model that is being trained.
            batch: For PPO, at least `completion_ids`, `completion_mask`, `token_rewards` and `advantages`, each
                `(batch, tokens)`. docs/ppo.md lists all of PPO's keys, and docs/slateq.md those of SlateQ.
            result: Put numbers here to log them as `custom_metrics/<key>`, averaged over the batches and ranks that
                gave one.
            **kwargs: Accept these in an override, so that it goes on working if the event gains arguments.
        """


def ask_callbacks(trainer: Trainer, batch: dict[str, Any]) -> dict[str, float]:
    """Send `on_learn_on_batch`, and give the numbers that the callbacks put into its `result`."""
    result: dict[str, Any] = {}
    for callback in trainer.callback_handler.callbacks:
        if hasattr(callback, "on_learn_on_batch"):
            callback.on_learn_on_batch(
                trainer.args, trainer.state, trainer.control, model=trainer.model, batch=batch, result=result
            )
    return {key: _as_number(key, value) for key, value in result.items()}


def _as_number(key: str, value: Any) -> float:
    try:
        return float(value.detach() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(
            f'on_learn_on_batch put {value!r:.60} into result["{key}"]. Give one number, such as a mean.'
        ) from error
