"""The supervised stage before a summarizer's PPO: a run of its own, in a folder inside PPO's."""

import gc
import logging
import math
import re
from dataclasses import fields
from pathlib import Path
from typing import Any

from accelerate.utils import set_seed
from datasets import Dataset
from peft import PeftConfig
from transformers import PreTrainedTokenizerBase, ProgressCallback, TrainerCallback

from trl_ext.errors import UsageError
from trl_ext.evaluation.examiner import Examiner
from trl_ext.models.critic import CRITIC_PREFIX
from trl_ext.models.internals import accelerator_state_kept
from trl_ext.models.loading import Policy
from trl_ext.models.weights import copy_model
from trl_ext.options.defaults import SAVING, Options
from trl_ext.options.rules import warn_if_set
from trl_ext.options.text import OF_PROMPTS
from trl_ext.ppo.config import PPOConfig
from trl_ext.ppo.defaults import supervised_rate
from trl_ext.ppo.inputs import Setting
from trl_ext.ppo.references import check_references
from trl_ext.rewards.rouge import as_references
from trl_ext.runs.checkpoints import SUPERVISED_FOLDER, list_checkpoints
from trl_ext.runs.output_folder import comes_from_a_run
from trl_ext.sft.trainer import WarmStartConfig, WarmStartTrainer

logger = logging.getLogger(__name__)

PASSES, MOST_BATCH, _MOST_STEPS = 2, 8, 2000
_OF_THE_LAUNCH = re.compile(
    r"(data_)?seed|use_cpu|bf16|fp16|tf32|deepspeed|fsdp.*|ddp_.*|optim|optim_args|(activation|gradient)_checkpointing.*"
    r"|full_determinism|disable_tqdm|model_init_kwargs|trust_remote_code|save_only_model|save_on_each_node"
)


def plan_stage(args: PPOConfig, policy: Policy, rows: Any, examiner: Examiner, setting: Setting) -> Dataset | None:
    """Choose the stage's options that are not set. Gives the rows that it learns from, if there is one."""
    column, usable = examiner.reference_column, None
    if args.sft_steps is None:
        has_references = isinstance(rows, Dataset) and column in rows.column_names and setting.samples_plainly
        if has_references and not comes_from_a_run(setting.loaded_from):
            usable = _with_a_reference(rows, str(column))
        args.choose(sft_steps=_default_steps(len(usable), args) if usable else 0)
    elif args.sft_steps:
        check_references(rows, examiner, not setting.samples_plainly, "sft_steps")
        if not (usable := _with_a_reference(rows, str(column))):
            raise UsageError(f'No row has a reference in "{column}" for the supervised stage. Set sft_steps to 0.')
    if not usable:
        if "sft_steps" in args.chosen:
            warn_if_set(args, ["sft_learning_rate"], "without a supervised stage")
        return None
    if args.sft_learning_rate is None:
        args.choose(sft_learning_rate=supervised_rate(policy.config, setting.has_adapter))
    return usable


def _with_a_reference(rows: Dataset, column: str) -> Dataset:
    return rows.select([place for place, cell in enumerate(rows[column]) if as_references(cell)], keep_in_memory=True)


def _default_steps(rows: int, args: PPOConfig) -> int:
    """Whoever asks for a short run of PPO wants no long wait for it."""
    asked = args.max_steps if args.max_steps > 0 and "max_steps" not in args.chosen else _MOST_STEPS
    return min(PASSES * math.ceil(rows / (_batch_size(args) * args.world_size)), _MOST_STEPS, asked)


def copy_for_training(policy: Policy) -> Policy:
    twin = copy_model(policy)
    for name, parameter in policy.named_parameters():
        if not name.startswith(CRITIC_PREFIX):
            twin.get_parameter(name).requires_grad_(parameter.requires_grad)
    twin._modules.pop("critic", None)
    return twin


def _batch_size(args: PPOConfig) -> int:
    return int(min(args.per_device_train_batch_size, MOST_BATCH))


class _StoreStart(TrainerCallback):
    """PPO's report measures the untrained model too."""

    def __init__(self, trainer: WarmStartTrainer) -> None:
        self._trainer = trainer

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if not self._trainer.state.global_step:
            self._trainer.keeper.store()


class SupervisedStage:
    """`model` is a name, or a copy that is this stage's alone."""

    def __init__(
        self,
        model: str | Policy,
        rows: Dataset,
        examiner: Examiner,
        tokenizer: PreTrainedTokenizerBase,
        peft_config: PeftConfig | None,
        quantization_config: Any,
    ) -> None:
        self._model, self._quantization = model, quantization_config
        self._arguments: dict[str, Any] = {"train_dataset": rows, "examiner": Examiner(examiner.reference_column)}
        self._arguments |= {"processing_class": tokenizer, "peft_config": peft_config}
        self.callbacks: list[TrainerCallback] = []
        self.losses: list[dict[str, float]] = []

    def train(self, args: PPOConfig, resumes: bool) -> Path:
        """Train, or go on. Gives the folder of the finished model."""
        folder = Path(args.output_dir, SUPERVISED_FOLDER)
        logger.info("The supervised stage comes first: %d steps, in %s.", args.sft_steps, folder)
        with accelerator_state_kept():
            config = WarmStartConfig(str(folder), **self._options(args))
            config.is_resolved = True
            if resumes:
                config.resume_from_checkpoint = "auto" if list_checkpoints(folder) else None
                config.overwrite_output_dir = not list_checkpoints(folder)
            trainer = WarmStartTrainer(self._model, config, **self._arguments)
            config.of_the_recipe = args.of_the_recipe
            _save_whole_weights(trainer.accelerator.state)
            for callback in (_StoreStart(trainer), *self.callbacks):
                if isinstance(callback, ProgressCallback):
                    trainer.remove_callback(ProgressCallback)
                trainer.add_callback(callback)
            trainer.train()
            trainer.save_model()
            trainer.accelerator.wait_for_everyone()
            history = trainer.state.log_history
            self.losses = [{"step": log["step"], "loss": log["loss"]} for log in history if "loss" in log]
            trainer.accelerator.free_memory()
        del trainer
        gc.collect()
        set_seed(args.seed, device_specific=True)  # the same, whether or not the stage was resumed
        return folder

    def _options(self, args: PPOConfig) -> Options:
        shared = {spec.name for spec in fields(WarmStartConfig)}
        options = {name: value for name, value in args.given.items() if name in shared}
        options = {name: value for name, value in options.items() if _OF_THE_LAUNCH.fullmatch(name)}
        options |= {name: getattr(args, name) for name in (*OF_PROMPTS, "max_completion_length", "model_init_kwargs")}
        if self._quantization is not None:
            placed = {"quantization_config": self._quantization, "device_map": {"": args.device}}
            options["model_init_kwargs"] = (args.model_init_kwargs or {}) | placed
        saving = {"save_strategy": "no"} if args.save_strategy == "no" else SAVING | {"save_total_limit": 1}
        return options | {
            **saving,
            "max_steps": args.sft_steps,
            "learning_rate": args.sft_learning_rate,
            "per_device_train_batch_size": _batch_size(args),
            "disable_dropout": True,
            "logging_steps": 10,
            "report_to": "none",
        }


def _save_whole_weights(state: Any) -> None:
    """PPO cannot read another trainer's shards."""
    if state.deepspeed_plugin and state.deepspeed_plugin.zero_stage == 3:
        state.deepspeed_plugin.deepspeed_config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
    if getattr(state, "fsdp_plugin", None):
        state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
