"""Loading a policy and its tokenizer from a model id or a folder, and facts about a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import transformers
from peft import PeftConfig, PeftModel
from safetensors import SafetensorError
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from trl.trainer.utils import create_model_from_path

from trl_ext.errors import UsageError
from trl_ext.models.adapters import load_adapter

Policy: TypeAlias = PreTrainedModel | PeftModel


@contextmanager
def naming_failure(what: str, name: object) -> Iterator[None]:
    """Turn a failure to load `name` into one message."""
    try:
        yield
    except UsageError:
        raise
    except (OSError, ValueError, TypeError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0].removesuffix(".") + "."
        path = Path(str(name))
        is_meant_as_path = str(name).startswith((".", "/")) or (len(path.parts) > 1 and Path(path.parts[0]).is_dir())
        if is_meant_as_path and not path.exists():
            cause = "there is no such folder."
        raise UsageError(
            f'The {what} "{name}" cannot be loaded: {cause} Pass a Hub id, or a folder that holds a saved model.'
        ) from error


def base_model_name(name: str) -> str:
    """For a folder that holds an adapter, the model that it adapts; else `name`."""
    if (Path(name) / "adapter_config.json").exists():
        return str(PeftConfig.from_pretrained(name).base_model_name_or_path)
    return name


def load_config(name: str, **hub_options: Any) -> PreTrainedConfig:
    """The config of a model, or of the one that an adapter adapts."""
    with naming_failure("model", name):
        return AutoConfig.from_pretrained(base_model_name(name), **hub_options)


def load_policy(name: str, **init_kwargs: Any) -> Policy:
    """A causal or encoder-decoder model, in float32 unless `dtype` says otherwise. An adapter comes back trainable."""
    config = load_config(name, **{key: init_kwargs[key] for key in {"revision", "trust_remote_code"} & {*init_kwargs}})
    architecture, base_name = _architecture(config), base_model_name(name)
    with naming_failure("model", name):
        model = create_model_from_path(
            base_name, architecture, **{"dtype": "float32", "device_map": None} | init_kwargs
        )
        if base_name == name:
            return model
        return load_adapter(model, name)


def _architecture(config: PreTrainedConfig) -> Any:
    """The auto class; or the checkpoint's own where that has none for it, as for the text half of Llama 3.2 Vision."""
    if config.is_encoder_decoder:
        return AutoModelForSeq2SeqLM
    own = getattr(transformers, config.architectures[0], None) if config.architectures else None
    is_unlisted = type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return own if is_unlisted and own and own.can_generate() else AutoModelForCausalLM


def load_tokenizer(name: str, **hub_options: Any) -> PreTrainedTokenizerBase:
    """A model's tokenizer. Without a pad token, it pads with its end token."""
    if not name:
        raise UsageError("The model was built in memory, so its tokenizer is unknown. Pass it along with the model.")
    source = name if (Path(name) / "tokenizer_config.json").exists() else base_model_name(name)
    with naming_failure("tokenizer of", name):
        tokenizer = AutoTokenizer.from_pretrained(source, **hub_options)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def disable_dropout(model: nn.Module) -> None:
    """Zero dropout layers and the rates that attention and layer-drop keep as plain numbers, and still routers."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if isinstance(value, float) and ("dropout" in name or name == "layerdrop"):
                setattr(module, name, 0.0)
        if any("jitter" in name for name in vars(module)):  # PhiMoE's router draws at random even with a jitter of 0
            module.register_forward_pre_hook(_as_in_evaluation)


def _as_in_evaluation(module: nn.Module, args: object) -> None:
    module.training = False
