"""What a run says when an update runs out of memory."""

from contextlib import AbstractContextManager

from transformers import TrainingArguments

from trl_ext.models.memory import SMALLER_MODEL, advising


def memory_advice(args: TrainingArguments) -> AbstractContextManager[None]:
    size, ways = args.per_device_train_batch_size, []
    if size > 1:
        ways.append(f"lower per_device_train_batch_size (now {size}) and raise gradient_accumulation_steps to match")
    if not args.activation_checkpointing:
        ways.append("set activation_checkpointing")
    if hasattr(args, "max_completion_length"):
        ways += ["lower max_prompt_length or max_completion_length", SMALLER_MODEL]
    advice = "; or ".join(ways or ["pass a smaller model"])
    return advising("training", f"To need less, {advice}. Checkpoints are kept: add resume_from_checkpoint=auto.")
