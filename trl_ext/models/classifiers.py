"""Loading a model with a head that scores texts or tokens: whole, as an adapter, or as OpenRLHF saves it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from peft import PeftConfig, load_peft_weights
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig
from transformers.utils import find_adapter_config_file, logging

from trl_ext.errors import UsageError
from trl_ext.models.adapters import load_adapter
from trl_ext.models.loading import Policy

_IN_ADAPTER = "base_model.model."
_LAST_LAYERS = ("score", "classifier", "classifier.out_proj", "classification_head.out_proj")


def is_from_openrlhf(config: PreTrainedConfig) -> bool:
    """Its trainer records the first at the end of a run, and the second in every checkpoint."""
    is_marked = hasattr(config, "value_head_prefix") or hasattr(config, "normalize_reward")
    return is_marked and head_of(" ".join(config.architectures or ())) != "tokens"  # else it was trained anew


def saved_head(name: str, **init_kwargs: Any) -> str | None:
    """What the head of a saved model scores: "tokens", "texts", or None if it has none or does not say."""
    if adapter := _adapter_config(name, init_kwargs):
        return {"TOKEN_CLS": "tokens", "SEQ_CLS": "texts"}.get(adapter.task_type)
    config = AutoConfig.from_pretrained(name, **hub_options(init_kwargs))
    return "texts" if is_from_openrlhf(config) else head_of(" ".join(config.architectures or ()))


def is_classifier(name: str) -> bool:
    """From its files alone, with none of its code run. A model that cannot be found is left to its loader."""
    with suppress(OSError, ValueError):
        return saved_head(name, trust_remote_code=False) is not None
    return False


def head_of(class_name: str) -> str | None:
    if "ForTokenClassification" in class_name:
        return "tokens"
    return "texts" if "ForSequenceClassification" in class_name else None


def hub_options(init_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {key: init_kwargs[key] for key in ("revision", "token", "trust_remote_code") if key in init_kwargs}


def load_classifier(auto_class: Any, name: str, **init_kwargs: Any) -> tuple[Policy, set[str]]:
    """The model, and the names of the weights that were not saved and so are random. An adapter comes trainable."""
    adapter = _adapter_config(name, init_kwargs)
    if adapter is None:
        config = AutoConfig.from_pretrained(name, **hub_options(init_kwargs))
        if is_from_openrlhf(config):  # its config still has the two labels of transformers' default
            head = getattr(config, "value_head_prefix", "score")
            init_kwargs = {"num_labels": 1, "key_mapping": {rf"^{head}\.": "score."}} | init_kwargs
        return _load_whole(auto_class, name, init_kwargs)

    if init_kwargs.pop("revision", None) not in (None, "main"):
        raise UsageError(
            f'"{name}" is an adapter, which takes no revision. Download that revision, and pass its folder.'
        )
    saved = {key.removeprefix(_IN_ADAPTER): value for key, value in load_peft_weights(name, device="cpu").items()}
    if outputs := _count_outputs(saved):
        init_kwargs = {"num_labels": outputs, "ignore_mismatched_sizes": True} | init_kwargs
    base, missing = _load_whole(auto_class, adapter.base_model_name_or_path, init_kwargs)
    if unsaved := sorted(missing - saved.keys()):
        raise UsageError(
            f'The adapter "{name}" was saved without its head ({unsaved[0]}), so its scores would be random. If it is '
            f'a reward model, train it again with "{unsaved[0].partition(".")[0]}" in modules_to_save, or without '
            "LoRA. If it is a policy, merge it first with `trl-ext export`."
        )
    return load_adapter(base, name), set()


def _adapter_config(name: str, init_kwargs: Mapping[str, Any]) -> PeftConfig | None:
    options = {key: init_kwargs.get(key) for key in ("revision", "token")}
    return PeftConfig.from_pretrained(name, **options) if find_adapter_config_file(name, **options) else None


def _count_outputs(saved: Mapping[str, Tensor]) -> int | None:
    """An adapter has no config of the model, so only its head's shape tells."""
    return next((len(saved[f"{layer}.weight"]) for layer in _LAST_LAYERS if f"{layer}.weight" in saved), None)


def _load_whole(auto_class: Any, name: str, init_kwargs: Mapping[str, Any]) -> tuple[Policy, set[str]]:
    with _without_load_report():
        model, report = auto_class.from_pretrained(name, output_loading_info=True, **init_kwargs)
    return model, {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}


@contextmanager
def _without_load_report() -> Iterator[None]:
    """transformers would call a head random that an adapter is about to fill."""
    before = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(before)
