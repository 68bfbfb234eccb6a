"""A remote judge that fails too often stops the run at the end of the step, once that is saved."""

from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from trl_ext.errors import RewardError
from trl_ext.rewards.combined import RewardSet


class SaveOnRewardFault(TrainerCallback):
    def __init__(self, rewards: RewardSet) -> None:
        self._judges = [reward.remote_judge for reward in rewards.rewards if reward.remote_judge]
        self._fault: str | None = None

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if not self._judges:
            return
        # It may have failed on one rank alone, and all must save together.
        self._fault = next(filter(None, gather_object([judge.take_fault() for judge in self._judges])), None)
        if self._fault:
            control.should_save, control.should_log, control.should_evaluate = True, True, False

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._fault:
            raise RewardError(f"{self._fault} Step {state.global_step} is saved: add resume_from_checkpoint to go on.")
