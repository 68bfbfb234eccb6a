"""Asking the trainer itself. A recipe's own `main` builds it on the user's data, with models that have no weights.

That happens in a process of its own, with no GPU and no network. It writes nothing to `output_dir`, and runs no code of
the user's.
"""

import logging
import os
import re
import sys
import tempfile
import threading
import traceback
import warnings
from contextlib import redirect_stdout
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import torch
from huggingface_hub import constants
from transformers import PreTrainedModel, dynamic_module_utils

from trl_ext.data.files import existing
from trl_ext.dialogue.imitation import ImitationOptions
from trl_ext.errors import UsageError, about_option, in_a_command
from trl_ext.models.internals import built_from
from trl_ext.options.fields import overridden
from trl_ext.ppo.config import PPOConfig
from trl_ext.ppo.inputs import check_policy
from trl_ext.rewards.named import dotted_name
from trl_ext.rewards.pool import WorkerPool
from trl_ext.runs.locks import script_scope
from trl_ext.scripts.parsing import Options
from trl_ext.scripts.progress import REHEARSAL_VARIABLE, TrainerIsBuilt
from trl_ext.webui.form.config_files import write_config
from trl_ext.webui.form.defaults import STAND_INS, local_folder
from trl_ext.webui.form.plan import Plan
from trl_ext.webui.form.recipes import get_recipe
from trl_ext.webui.form.validation import CHECKED_AT_LAUNCH, Errors, errors_of

_MOST_SECONDS = 120
_MOST_ROWS = 2000
_UNBUILT = "the trainer, which takes too much time or memory to build for a check"
_ABSENT = "a model or a data set that is not downloaded yet, and all that needs it"
# These need the run's own devices, accounts or folder.
_LEFT_OUT = (
    *CHECKED_AT_LAUNCH,
    *("attn_implementation", "load_in_4bit", "load_in_8bit", "push_to_hub", "resume_from_checkpoint", "use_vllm"),
)
_OF_ONE_MODEL = ("model_revision", "max_prompt_length", "lora_target_modules", "lora_modules_to_save", "fp16", "dtype")


class Rehearsal(NamedTuple):
    errors: Errors
    unchecked: list[str]
    """What only the run will look at."""


def rehearse(plan: Plan) -> Rehearsal:
    """A model that is not downloaded has a stand-in of each kind, and one of them has to pass."""
    unchecked, model = list[str](), plan.chosen.get("model_name_or_path")
    try:
        options = _without_user_code(plan.changed | _in_one_process(plan), unchecked)
    except UsageError as error:
        return Rehearsal(errors_of(error), [])
    result = _outcome(plan.recipe.name, options)
    if result.unchecked == [_ABSENT] and model and not local_folder(model, plan.chosen.get("model_revision")):
        unchecked.append(f"{model}, which is not downloaded yet")
        options = _without(options, *_OF_ONE_MODEL)
        options |= {"max_prompt_length": None} if "max_prompt_length" in plan.recipe.fields else {}
        for folder in STAND_INS.values():
            if not (result := _outcome(plan.recipe.name, options | {"model_name_or_path": folder})).errors:
                break
    return Rehearsal(result.errors, unchecked + result.unchecked)


def _in_one_process(plan: Plan) -> Options:
    """One process takes the batches of all, and reads the first rows."""
    chosen, names, options = plan.chosen, plan.recipe.fields, dict[str, Any](use_cpu=True)
    if plan.launch.num_processes > 1:
        options["per_device_train_batch_size"] = plan.config.per_device_train_batch_size * plan.launch.num_processes
    if "max_train_samples" in names and "max_completion_length" in names:  # a reward model needs both of its classes
        rows = _MOST_ROWS + 2 * getattr(plan.config, "generation_batch_size", 0)
        options["max_train_samples"] = min(chosen.get("max_train_samples") or rows, rows)
    if plan.recipe.is_dialogue and not chosen.get("eval_only"):
        options |= {"skip_imitation": True} | {spec.name: spec.default for spec in fields(ImitationOptions)}
    return options


def _without_user_code(options: Options, unchecked: list[str]) -> Options:
    """Typing a file's name must not run it."""

    def is_own(option: str, name: str) -> bool:
        if file := re.match(r".*\.py(?=:|$)", name, re.DOTALL):
            with about_option(option):
                existing(file[0])
        elif not dotted_name(name):
            return False
        unchecked.append(name)
        return True

    if own := [name for name in options.get("reward_funcs") or () if is_own("reward_funcs", name)]:
        rewards = ["final_answer" if name in own else name for name in options["reward_funcs"]]
        options = _without(options, "metric_for_best_model") | {"reward_funcs": rewards}
        options |= {"reward_manager": "naive"} if options.get("reward_manager") == "batch" else {}
    if [name for name in options.get("metrics") or () if is_own("metrics", name)]:
        options = _without(options, "metrics", "metric_for_best_model")
    if [name for flag in ("tools", "environment") for name in options.get(flag) or () if is_own(flag, name)]:
        of_episodes = ("tools", "environment", "metric_for_best_model", *PPOConfig.OF_EPISODES, *PPOConfig.OF_TOOLS)
        options = _without(options, *of_episodes) | {"reward_funcs": options.get("reward_funcs") or ["final_answer"]}
    options = _without(options, *(name for name in ("user", "tracker") if is_own(name, options.get(name) or "")))
    if "trust_remote_code" in (options.get("model_init_kwargs") or ()):
        options = _without(options, "model_init_kwargs")
    return _without(options, "trust_remote_code")


def _without(options: Options, *names: str) -> Options:
    return {name: value for name, value in options.items() if name not in names}


def _outcome(recipe: str, options: Options) -> Rehearsal:
    with _ONE_AT_A_TIME:
        (outcome,) = _POOL.map([(recipe, options, Path.cwd())])
    return outcome if isinstance(outcome, Rehearsal) else Rehearsal({}, [_UNBUILT])


# In the other process


@in_a_command()
def _build_trainer(recipe: str, options: Options, folder: Path) -> Rehearsal:
    _go_without_weights()
    os.chdir(folder)
    skipped = [name for name in _LEFT_OUT if options.get(name)]
    try:
        with tempfile.TemporaryDirectory() as scratch, script_scope(), redirect_stdout(None):
            config, given = Path(scratch, "config.yaml"), _without(options, *_LEFT_OUT)
            config.write_text(write_config(given | {"output_dir": str(Path(scratch, "out"))}), encoding="utf-8")
            sys.argv = ["rehearsal", "--config", str(config)]
            try:
                get_recipe(recipe).main()
            except TrainerIsBuilt as built:
                _begin(built.trainer, options)
    except Exception as error:
        message, causes = " ".join(str(error).split()), "".join(traceback.format_exception(error))
        if re.search("LocalEntryNotFoundError|OfflineModeIsEnabled", causes) and "no such folder" not in message:
            return Rehearsal({}, [_ABSENT])
        if re.search(r"trust_remote_code|\b[Mm]eta (tensor|device)|device:? meta", message):
            return Rehearsal({}, ["what needs a model's weights or its own code"])
        return Rehearsal({message or type(error).__name__: getattr(error, "option", None)}, [])
    return Rehearsal({}, skipped)


def _begin(trainer: Any, options: Options) -> None:
    """What `train` does first."""
    if options.get("use_vllm"):
        with overridden(trainer.args, use_vllm=True):
            check_policy(trainer.model, trainer.args, None, has_environment=False)
    trainer.create_optimizer()
    trainer.create_scheduler(max(trainer.args.max_steps, 1000))


@cache
def _go_without_weights() -> None:
    os.environ.update({REHEARSAL_VARIABLE: "1", "CUDA_VISIBLE_DEVICES": ""})
    constants.HF_HUB_OFFLINE = datasets.config.HF_HUB_OFFLINE = True
    dynamic_module_utils.TIME_OUT_REMOTE_CODE = 0  # else it would ask at the terminal
    datasets.disable_progress_bars()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    # transformers loads nothing onto the meta device, and the trainers move their models off it.
    PreTrainedModel.from_pretrained = classmethod(_weightless)
    torch.nn.Module.to = lambda module, *_, **__: module  # type: ignore[assignment]


def _weightless(cls: Any, name: str, *_: Any, config: Any = None, **options: Any) -> Any:
    config = config or cls.config_class.from_pretrained(name)
    config.name_or_path, dtype = str(name), options.get("dtype")
    with torch.device("meta"):
        model = built_from(cls, config, **({} if dtype in (None, "auto") else {"dtype": dtype}))
    model.register_forward_pre_hook(_refuse_to_run)
    report = {f"{kind}_keys": set[str]() for kind in ("missing", "unexpected", "mismatched")}
    return (model, report) if options.get("output_loading_info") else model


def _refuse_to_run(*_: Any) -> None:
    raise RuntimeError("A model on the meta device cannot run.")


_POOL, _ONE_AT_A_TIME = WorkerPool(_build_trainer, 1, _MOST_SECONDS), threading.Lock()
