"""The options that every trainer has, and the file that stores them."""

import copy
import json
import math
import os
import re
import warnings
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self, cast, get_args

import torch
from transformers import TrainingArguments
from transformers.integrations import get_reporting_integration_callbacks
from transformers.trainer_utils import HubStrategy

from trl_ext.data.stored import read_json, write_json
from trl_ext.errors import UsageError, as_usage_error, did_you_mean
from trl_ext.models.internals import BaseConfig, read_as_json
from trl_ext.models.precision import bf16_is_fast
from trl_ext.options.defaults import Options, merge
from trl_ext.options.fields import Limits, check_options, declared_types, option, overridden
from trl_ext.options.secrets import without_secrets

CONFIG_FILE = "training_config.json"
_CONFIG_VERSION = 1
# A recipe's options that say how its files are read. Every model of the run is used with them.
_OF_COLUMNS = re.compile(r"\w+_columns?|use_chat_template|all_candidates|data_dir")
_FITTED_TO_HARDWARE = (
    *("use_cpu", "bf16", "ddp_backend", "dataloader_pin_memory", "activation_checkpointing", "gradient_checkpointing"),
)
# With these set, a tracker saves the model through a plain Trainer, which would push all of `output_dir`.
_LOGS_THE_MODEL = {"wandb": "WANDB_LOG_MODEL", "dvclive": "HF_DVCLIVE_LOG_MODEL"}


_TRAINER_LIMITS = {
    **dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), Limits(low=1)),
    **dict.fromkeys(("gradient_accumulation_steps", "torch_empty_cache_steps"), Limits(low=1)),
    **dict.fromkeys(("dataloader_prefetch_factor", "ddp_bucket_cap_mb", "ddp_timeout"), Limits(low=1)),
    **dict.fromkeys(("logging_steps", "eval_steps", "eval_delay", "save_steps", "save_total_limit"), Limits(low=0)),
    **dict.fromkeys(("learning_rate", "warmup_steps", "weight_decay", "dataloader_num_workers"), Limits(low=0)),
    **dict.fromkeys(("adam_beta1", "adam_beta2", "label_smoothing_factor"), Limits(low=0, below=1)),
    **dict.fromkeys(("seed", "data_seed"), Limits(low=0, below=2**32)),
    **dict.fromkeys(("max_steps", "num_train_epochs"), Limits()),
    "neftune_noise_alpha": Limits(low=0),
    "eval_accumulation_steps": Limits(low=1),
    "adam_epsilon": Limits(above=0),
    "max_grad_norm": Limits(high=math.inf),  # 0 or less turns clipping off
}


def check_hub_options(args: TrainingArguments) -> None:
    """Refuse the ways of pushing that would upload the user's data."""
    if not args.push_to_hub:
        return
    if args.hub_strategy not in ("every_save", "end"):
        raise UsageError(
            f'hub_strategy="{HubStrategy(args.hub_strategy).value}" would upload whole checkpoints, which hold your '
            'data. Pass "every_save" to upload the model of each, or "end".',
            option="hub_strategy",
        )
    for tracker, variable in _LOGS_THE_MODEL.items():
        if tracker in args.report_to and os.environ.get(variable, "false").lower() != "false":
            raise UsageError(
                f"With {variable} set, push_to_hub would upload all of output_dir, which holds your data. Unset one.",
                option="push_to_hub",
            )


@dataclass
class RunOptions(BaseConfig):
    """Options of every trainer here. List it before the TRL config among a config's bases."""

    bf16: bool | None = option(
        None, "Mixed precision in bf16. By default, on where the hardware has it natively.", nargs="?", const=True
    )
    gradient_checkpointing: bool | None = option(
        None, "transformers' earlier name for activation_checkpointing.", nargs="?", const=True
    )
    resume_from_checkpoint: str | None = option(
        None,
        "A checkpoint or a run's folder to go on from. Alone, or `true`: the last whole checkpoint in `output_dir`. "
        "`auto`: the same, but start the run if it has not begun.",
        nargs="?",
        const="true",
    )
    overwrite_output_dir: bool = option(False, "Delete the run that `output_dir` holds, instead of refusing to start.")
    keep_model: str = option(
        "best",
        "Which model a run ends with: the best that was evaluated, which may be the start, or the last.",
        choices=("best", "last"),
    )

    def __new__(cls, *values: Any, **named: Any) -> Self:
        config: Self = super().__new__(cls)
        config._passed = dict(zip((spec.name for spec in fields(cls)), values, strict=False)) | named
        return config

    def __post_init__(self) -> None:
        check_options(self, _TRAINER_LIMITS)
        if self.load_best_model_at_end:
            if self.keep_model == "last" and "keep_model" in self._passed:
                raise UsageError(
                    'keep_model="last" and load_best_model_at_end contradict each other. Leave one out.',
                    option="keep_model",
                )
            self.keep_model = "best"
        self._check_json_options()
        if self.max_steps == 0 or (self.max_steps < 0 and self.num_train_epochs <= 0):
            raise UsageError(
                "The run would take no step. Set max_steps or num_train_epochs above 0.", option="max_steps"
            )
        self.adam_beta1: float = float(self.adam_beta1)  # Adam takes 0.0 and refuses 0
        self.adam_beta2: float = float(self.adam_beta2)
        self._as_given = {name: getattr(self, name) for name in _FITTED_TO_HARDWARE}
        self.of_the_data: dict[str, Any] = {}
        """What a trainer saw of its rows, and the commands need to use the saved model alike."""
        self.of_the_recipe: dict[str, Any] = {}
        """The options of a recipe's other dataclasses."""
        self.chosen: Options = {}
        """What the options that were not set have become."""
        self.is_resolved = False
        self._fit_to_hardware()
        # Trainer would ask that evaluations and checkpoints coincide. The keeper stores the best by itself.
        with as_usage_error(), overridden(self, load_best_model_at_end=False):
            super().__post_init__()
            get_reporting_integration_callbacks(self.report_to)
        check_hub_options(self)
        self._is_built, self._has_trainer = True, False

    def __setattr__(self, name: str, value: Any) -> None:
        if "_is_built" in vars(self) and name in self.__dataclass_fields__:
            self._passed: Options = self._passed | {name: value}
        super().__setattr__(name, value)

    @property
    def given(self) -> Options:
        """The options that the user has set: as arguments, by assignment, or in a subclass of their own."""
        theirs = [base for base in type(self).__mro__ if not base.__module__.startswith(("trl", "transformers"))]
        names = self.__dataclass_fields__.keys()
        return merge({name: getattr(base, name) for base in theirs for name in vars(base).keys() & names}, self._passed)

    def resolved(self, defaults: Options) -> Self:
        """With `defaults` for the options that are not set, and checked again. A recipe has done that already.

        It is this very config, as with any Trainer, unless another trainer uses that.
        """
        if self.is_resolved:
            return self
        given, config = self.given, copy.copy(self) if self._has_trainer else self
        chosen = {name: value for name, value in merge(defaults, given).items() if name not in given}
        if chosen or self.chosen:
            with warnings.catch_warnings(action="ignore"):  # they were given when it was built
                config.__dict__.update(vars(type(self)(**chosen | given)), _passed=given, chosen=chosen)
        config._has_trainer = True
        return config if chosen or self.chosen else self

    def choose(self, **options: Any) -> None:
        """Set options that only the data can tell."""
        self.__dict__.update(options, chosen=self.chosen | options)

    def check_best_metric(self, measured: Collection[str]) -> None:
        """Before training, against the names that evaluation will give."""
        if (wanted := self.metric_for_best_model) and wanted.removeprefix("eval_") not in measured:
            raise UsageError(
                f'metric_for_best_model="{wanted}" is not measured.{did_you_mean(wanted, measured)} '
                f"Choose one of: {', '.join(measured)}.",
                option="metric_for_best_model",
            )

    def note_recipe(self, others: Sequence[Any]) -> None:
        self.of_the_recipe = {name: value for options in others for name, value in asdict(options).items()}

    def _check_json_options(self) -> None:
        declared = declared_types(cast(type, self.__class__))
        of_dicts = [name for name, kind in declared.items() if dict[str, Any] in get_args(kind)]
        for name in read_as_json(self, of_dicts):
            if isinstance(text := getattr(self, name), str) and text.startswith("{"):
                try:
                    json.loads(text)
                except ValueError as error:
                    raise UsageError(
                        f"{name}={text!r} is not valid JSON ({error}). Put its keys in double quotes.", option=name
                    ) from error

    def _fit_to_hardware(self) -> None:
        on_cpu = self.use_cpu or not torch.accelerator.is_available()
        deepspeed = bool(self.deepspeed) or os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"
        # Without these, each process of a launch on CPUs would believe that it is the only one.
        if on_cpu and deepspeed:
            self.ddp_backend: str | None = self.ddp_backend or "gloo"
            self.dataloader_pin_memory = False
        elif on_cpu:
            self.use_cpu: bool = True
        launcher_choice = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
        if self.bf16 is False and not self.fp16 and launcher_choice == "bf16":
            raise UsageError(
                "bf16 is false, and accelerate's config turns it on. Launch with `--mixed_precision no`.", option="bf16"
            )
        if self.bf16 is None:
            if self.fp16 or launcher_choice != "no":
                self.bf16 = not self.fp16 and launcher_choice == "bf16"
            else:
                self.bf16 = bf16_is_fast(on_cpu) and not (on_cpu and deepspeed)
        if self.activation_checkpointing is None and self.gradient_checkpointing is None:
            self.activation_checkpointing: bool | None = not on_cpu  # it trades time for GPU memory

    @property
    def leaves_checkpointing_open(self) -> bool:
        return self._as_given["activation_checkpointing"] is None and self._as_given["gradient_checkpointing"] is None

    @property
    def asks_for_fsdp(self) -> bool:
        return bool(self.fsdp) or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"

    def to_dict(self) -> dict[str, Any]:
        """What trackers record. transformers hides `hub_token`, but no token inside `model_init_kwargs`."""
        return dict(without_secrets(super().to_dict()))

    def __getstate__(self) -> dict[str, Any]:
        """Trainer pickles its config beside each model that it saves. Copies in memory keep their secrets."""
        return dict(without_secrets(vars(self)))

    def __copy__(self) -> Self:
        twin: Self = object.__new__(type(self))
        twin.__dict__.update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = copy.copy(self)
        twin.__dict__.update(copy.deepcopy(vars(self), memo))
        return twin

    def stored_options(self) -> dict[str, Any]:
        """The options as plain values, without secrets. They build an equal config."""
        return self.to_dict()

    def portable_options(self) -> dict[str, Any]:
        """As `stored_options`, without what was chosen for this machine or asked of this launch alone."""
        return self.stored_options() | self._as_given | {"overwrite_output_dir": False, "resume_from_checkpoint": None}

    def save(self, folder: str | Path) -> None:
        columns = {name: value for name, value in self.of_the_recipe.items() if _OF_COLUMNS.fullmatch(name)}
        stored = {"options": self.portable_options(), "data": self.of_the_data, "columns": columns}
        write_json(Path(folder) / CONFIG_FILE, stored, _CONFIG_VERSION)

    @classmethod
    def load(cls, folder: str | Path, **overrides: Any) -> Self:
        """Read the config that is stored with a checkpoint or a saved model.

        Args:
            folder: The checkpoint, or the model's folder.
            **overrides: Options to set otherwise.

        Returns:
            The config.
        """
        return cls(**read_stored(Path(folder))["options"] | overrides)


def read_stored(folder: Path) -> dict[str, Any]:
    return read_json(folder / CONFIG_FILE, _CONFIG_VERSION)


def read_options(folder: Path) -> dict[str, Any]:
    """Fit to be logged: an earlier release stored the token in `model_init_kwargs`."""
    return dict(without_secrets(read_stored(folder)["options"]))
