"""Imitation: the system's turns in a corpus, learned with TRL's `SFTTrainer` until the held-out loss stops falling."""

import logging
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accelerate.state import AcceleratorState
from datasets import Dataset
from peft import PeftConfig
from transformers import EarlyStoppingCallback, PreTrainedTokenizerBase, PrinterCallback, TrainerCallback
from transformers.integrations.deepspeed import set_hf_deepspeed_config, unset_hf_deepspeed_config
from transformers.trainer import TRAINING_ARGS_NAME
from trl import SFTConfig, SFTTrainer

from trl_ext.data.prompts import PromptEncoder
from trl_ext.data.stored import read_json, write_json
from trl_ext.dialogue.corpus import Dialogue
from trl_ext.dialogue.manager import DialogueManager
from trl_ext.dialogue.words import words_of
from trl_ext.errors import UsageError, as_usage_error
from trl_ext.models.loading import Policy
from trl_ext.options.fields import check_options, option
from trl_ext.options.run import RunOptions
from trl_ext.runs.checkpoints import list_checkpoints

logger = logging.getLogger(__name__)

_RECORD_FILE = "imitation.json"
_RECORD_VERSION = 1
_NOT_LEARNED = -100
_SHARED_WITH_PPO = (
    *("seed", "use_cpu", "bf16", "fp16", "ddp_backend", "deepspeed", "dataloader_pin_memory"),
    *("activation_checkpointing", "activation_checkpointing_kwargs"),
)


@dataclass
class ImitationOptions:
    """Imitation, the stage before PPO."""

    imitation_learning_rate: float = option(3e-3, "It halves after each epoch that is no better.", above=0)
    imitation_batch_size: int = option(64, "Turns in a step, on each rank.", low=1)
    imitation_patience: int = option(3, "Stop after this many epochs without a lower held-out loss.", low=1)
    imitation_max_epochs: int = option(50, "Stop here at the latest.", low=1)

    def __post_init__(self) -> None:
        check_options(self)


def examples(dialogues: Iterable[Dialogue], manager: DialogueManager) -> Iterator[tuple[str, str]]:
    """State texts, and the words for what the person then did. The states are built as they will be in service."""
    for dialogue in dialogues:
        manager.reset()
        for user_acts, system_acts in zip(dialogue.turns[::2], dialogue.turns[1::2], strict=False):
            for prompt in manager.hear(user_acts):
                reply = " ".join(words_of(system_acts, manager.ontology, prompt.domain, prompt.given))
                manager.say(prompt, reply)
                if reply and not prompt.is_unclear:  # people are never silent: an empty turn lacks its annotation
                    yield prompt.text, reply


def encode(pairs: Sequence[tuple[str, str]], tokenizer: PreTrainedTokenizerBase) -> Dataset:
    """Prompts get exactly the tokens that PPO will give them."""
    if not pairs:
        raise UsageError(
            'The dialogues have no system turns with a "dialog_act" to imitate. Use files with annotated acts, or '
            "set skip_imitation.",
            option="skip_imitation",
        )
    prompts = PromptEncoder(tokenizer).encode([prompt for prompt, _ in pairs])
    replies = tokenizer([f" {reply}" for _, reply in pairs], add_special_tokens=False)["input_ids"]
    if any(tokenizer.unk_token_id in reply for reply in replies):
        raise UsageError(
            "The model's tokenizer lacks some act words. Start from a new model, or set skip_imitation.",
            option="skip_imitation",
        )
    rows = [(prompt, [*reply, tokenizer.eos_token_id]) for prompt, reply in zip(prompts, replies, strict=True)]
    return Dataset.from_dict(
        {
            "input_ids": [prompt + reply for prompt, reply in rows],
            "labels": [[_NOT_LEARNED] * len(prompt) + reply for prompt, reply in rows],
        }
    )


class _SayLoss(TrainerCallback):
    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, float], **_: Any) -> None:
        logger.info("Imitation, epoch %d: held-out loss %.4f", round(state.epoch), metrics["eval_loss"])


def imitate(
    model: Policy,
    tokenizer: PreTrainedTokenizerBase,
    train: Dataset,
    held_out: Dataset,
    folder: Path,
    options: ImitationOptions,
    run: RunOptions,
    peft_config: PeftConfig | None = None,
) -> None:
    """Leave the epoch with the lowest held-out loss in `folder`. `run` gives the seed and the hardware."""
    args = SFTConfig(
        str(folder),
        learning_rate=options.imitation_learning_rate,
        lr_scheduler_type="reduce_lr_on_plateau",
        lr_scheduler_kwargs={"factor": 0.5, "patience": 0},
        per_device_train_batch_size=options.imitation_batch_size,
        per_device_eval_batch_size=options.imitation_batch_size,
        num_train_epochs=options.imitation_max_epochs,
        **dict.fromkeys(("eval_strategy", "save_strategy", "logging_strategy"), "epoch"),
        load_best_model_at_end=True,
        save_total_limit=1,
        dataset_kwargs={"skip_prepare_dataset": True},
        pad_to_multiple_of=None,
        report_to="none",
        disable_tqdm=True,
        **{name: getattr(run, name) for name in _SHARED_WITH_PPO},
    )
    with as_usage_error():
        trainer = SFTTrainer(
            model,
            args,
            train_dataset=train,
            eval_dataset=held_out,
            processing_class=tokenizer,
            callbacks=[EarlyStoppingCallback(options.imitation_patience), _SayLoss()],
            peft_config=peft_config,
        )
    trainer.remove_callback(PrinterCallback)
    seconds = trainer.train().metrics["train_runtime"]
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    losses = [log["eval_loss"] for log in trainer.state.log_history if "eval_loss" in log]
    best_epoch = losses.index(min(losses)) + 1
    has_converged = len(losses) - best_epoch >= options.imitation_patience
    if not has_converged:
        logger.warning("Imitation stopped at imitation_max_epochs, and its held-out loss may still be falling.")
    if args.should_save:
        for checkpoint in list_checkpoints(folder):
            shutil.rmtree(checkpoint)
        (folder / TRAINING_ARGS_NAME).unlink(missing_ok=True)  # a pickle
        record = {"turns": len(train), "held_out_losses": losses, "best_epoch": best_epoch, "converged": has_converged}
        write_json(folder / _RECORD_FILE, record | {"seconds": seconds}, _RECORD_VERSION)
    trainer.accelerator.wait_for_everyone()
    if trainer.is_deepspeed_enabled:
        _hand_deepspeed_back(run)


def _hand_deepspeed_back(run: RunOptions) -> None:
    """accelerate and transformers each keep one DeepSpeed set-up a process, and PPO brings its own."""
    AcceleratorState._reset_state()
    unset_hf_deepspeed_config()
    if run.deepspeed:
        set_hf_deepspeed_config(run.hf_deepspeed_config)


def read_record(folder: Path) -> dict[str, Any] | None:
    """How imitation went. It is written last, so None means that `folder` holds no finished imitation."""
    return read_json(folder / _RECORD_FILE, _RECORD_VERSION) if (folder / _RECORD_FILE).exists() else None


def forget_record(folder: Path) -> None:
    (folder / _RECORD_FILE).unlink(missing_ok=True)
