"""Putting a checkpoint's weights into the live model: all of them, or a `UsageError`.

`save_pretrained` writes weights under the names and in the pieces that the model was published with, which is what vLLM
reads. Trainer loads them back by the names in memory, and passes over every one that differs.
"""

import json
from collections.abc import Iterator
from pathlib import Path

import torch
from peft import PeftConfig, PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME

from trl_ext.errors import UsageError, warn_once
from trl_ext.models.adapters import fill_by_name
from trl_ext.models.internals import converted, unsaved_keys
from trl_ext.models.loading import Policy
from trl_ext.models.weights import find_misfit, gathered, whole_shape, write_weight

# Settings of an adapter that leave the meaning of its weights alone.
_FREE_SETTINGS = {"base_model_name_or_path", "revision", "inference_mode", "auto_mapping", "peft_version", "task_type"}
# One choice of layers can be spelt in several ways, so the weights' names decide whether these differ.
_CHOICE_OF_LAYERS = {"target_modules", "target_parameters", "exclude_modules"}


def has_weights(folder: Path) -> bool:
    """False where DeepSpeed or FSDP were told to save their own shards alone."""
    return bool(_weight_files(folder)) or any(folder.rglob(ADAPTER_SAFE_WEIGHTS_NAME))


def check_weights(model: Policy, folder: Path, is_renamed: bool = True) -> None:
    """Refuse a folder that would not fill `model` exactly. Only names and shapes are read."""
    if not has_weights(folder):
        raise UsageError(f"{folder} holds no whole weights. Keep it where it was saved, and resume as it was launched.")
    if isinstance(model, PeftModel):
        for adapter in model.active_adapters:
            _check_adapter(model, adapter, folder)
    elif _weight_files(folder):
        _check_whole_model(model, folder, is_renamed)
    else:
        raise UsageError(f"{folder} holds an adapter, and this run has none. Pass that run's peft_config (--use_peft).")


def load_weights(model: Policy, folder: Path, is_renamed: bool = True) -> None:
    """Fill `model` in place, on every rank. The files are memory-mapped, and merged one weight at a time."""
    check_weights(model, folder, is_renamed)
    if isinstance(model, PeftModel):
        for adapter in model.active_adapters:
            saved = load_file(_adapter_folder(folder, adapter) / ADAPTER_SAFE_WEIGHTS_NAME)
            with gathered(model.parameters(), write=True):
                set_peft_model_state_dict(model, dict(saved), adapter)
            fill_by_name(model, saved, adapter)
    else:
        targets = model.state_dict(keep_vars=True)
        for name, weight in _as_in_memory(model, _read(folder), is_renamed):
            write_weight(targets[name], weight)


def _weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("model*.safetensors"))


def _read(folder: Path) -> dict[str, Tensor]:
    return {name: weight for path in _weight_files(folder) for name, weight in load_file(path).items()}


def _as_in_memory(model: PreTrainedModel, saved: dict[str, Tensor], is_renamed: bool) -> Iterator[tuple[str, Tensor]]:
    """Those of the saved weights that `model` has a place for, as `from_pretrained` would rename and merge them."""
    unfilled = set(model.state_dict())
    for part in converted(model, saved, is_renamed):
        for name in sorted(part.keys() & unfilled):
            unfilled.remove(name)
            yield name, part[name]
    for name in sorted(saved.keys() & unfilled):  # a renaming led these astray: they had the right name already
        yield name, saved[name]


def _check_whole_model(model: PreTrainedModel, folder: Path, is_renamed: bool) -> None:
    saved = {name: weight.to("meta") for name, weight in _read(folder).items()}
    try:
        found = dict(_as_in_memory(model, saved, is_renamed))
    except RuntimeError as error:  # the pieces of one weight do not go together
        raise _misfit(folder, str(error).partition(". ")[0]) from error
    targets = model.state_dict(keep_vars=True)
    filled = {id(targets[name]) for name in found}  # of tied weights, one is saved
    unsaved = unsaved_keys(model) | unsaved_keys(type(model))
    wanted = {name: t for name, t in targets.items() if name in found or not (id(t) in filled or name in unsaved)}
    if problem := find_misfit(wanted, found):
        raise _misfit(folder, problem)
    spare = sum(weight.numel() for weight in saved.values()) - sum(weight.numel() for weight in found.values())
    if spare > 0:
        raise _misfit(folder, f"it has {spare:,} parameters that the model has no place for")


def _adapter_folder(folder: Path, adapter: str) -> Path:
    return folder if adapter == "default" else folder / adapter


def _check_adapter(model: PeftModel, adapter: str, checkpoint: Path) -> None:
    folder = _adapter_folder(checkpoint, adapter)
    if not (folder / ADAPTER_CONFIG_NAME).exists():
        raise UsageError(
            f'{checkpoint} holds no adapter "{adapter}", and this run trains one. Leave out peft_config (--use_peft), '
            "or start a new run with that folder as the model."
        )
    configs = PeftConfig.from_pretrained(str(folder)), model.peft_config[adapter]
    then, now = map(_settings, configs)
    changed = sorted(name for name in then.keys() & now.keys() if then[name] != now[name])
    outline = _outline(model)
    wanted = get_peft_model_state_dict(model, outline, adapter, save_embedding_layers=False)
    saved = load_file(folder / ADAPTER_SAFE_WEIGHTS_NAME)
    with_embeddings = outline | get_peft_model_state_dict(model, outline, adapter, save_embedding_layers=True)
    wanted |= {name: with_embeddings[name] for name in saved.keys() & with_embeddings.keys()}
    problem = find_misfit(wanted, saved)
    if (problem and changed) or set(changed) - _CHOICE_OF_LAYERS:
        changes = "; ".join(f"{name} was {then[name]}, now {now[name]}" for name in changed)
        raise UsageError(f"The adapter in {folder} differs from this run's: {changes}. Resume with its settings.")
    if problem:
        raise _misfit(folder, problem)
    old_base, base = (config.base_model_name_or_path for config in configs)
    if old_base and base and old_base != base:  # a folder may have moved, so the names alone prove nothing
        warn_once(f"The adapter in {folder} was trained on {old_base}, and goes on with {base}, which must be a copy.")


def _settings(config: PeftConfig) -> dict[str, str]:
    return {
        name: json.dumps(value, default=sorted, sort_keys=True)
        for name, value in config.to_dict().items()
        if name not in _FREE_SETTINGS and "dropout" not in name
    }


def _outline(model: nn.Module) -> dict[str, Tensor]:
    """The model's weights as empty tensors of their unsharded shapes."""
    weights = model.state_dict(keep_vars=True)
    return {name: torch.empty(whole_shape(weight), device="meta") for name, weight in weights.items()}


def _misfit(folder: Path, problem: str) -> UsageError:
    return UsageError(f"{folder} does not fit this run's model: {problem}. Resume with the model that it started from.")
