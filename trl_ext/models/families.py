"""Fitting a loaded model to how it is sampled and scored here, or refusing its family."""

from transformers import PreTrainedConfig, PreTrainedModel

from trl_ext.errors import UsageError, warn_once
from trl_ext.models.fast.encoders import mask_position_bias_once
from trl_ext.models.fast.layers import fuse_gelu, spare_t5s_casts
from trl_ext.models.fast.shortcuts import SwitchedOff, switched_off
from trl_ext.models.internals import set_unsaved_keys, unsaved_keys
from trl_ext.models.loading import Policy
from trl_ext.models.positions import rotate_rows_apart
from trl_ext.models.scoring import without_adapter_wrapper

_REFUSED_BECAUSE = {
    "its output at one token depends on the tokens after it": ("cpmant", "prophetnet", "xlm", "xlnet"),
    "it needs or writes audio": ("musicgen", "musicgen_melody", "voxtral_realtime", "whisper"),
    "it needs an image": ("git", "trocr"),
    "it only drafts tokens for another model": ("gemma4_assistant", "gemma4_unified_assistant"),
    "its experts drop tokens depending on the rest of the batch": ("nllb-moe", "switch_transformers"),
    "its attention hashes tokens at random": ("reformer",),
    "it does not say which layer is its output head": ("fsmt",),
}
REFUSED = {family: reason for reason, families in _REFUSED_BECAUSE.items() for family in families}


def check_family(config: PreTrainedConfig) -> None:
    reason = REFUSED.get(config.model_type)
    if reason:
        raise UsageError(
            f'Models of the family "{config.model_type}" cannot be used, since {reason}. '
            "Pass a model of another family; docs/models.md lists those that work."
        )
    if hasattr(config, "decoder_layers") and not config.is_encoder_decoder:  # its loss would not shift the labels
        raise UsageError(
            f'This "{config.model_type}" model is the decoder of an encoder-decoder. Pass the whole model.'
        )


def adapt(model: Policy, switches: SwitchedOff | None = None) -> None:
    """Once for each model. With `switches`, it shares those of another."""
    base = without_adapter_wrapper(model)
    if getattr(base, "is_adapted", False):
        return
    vars(base).update(is_adapted=True, shortcuts_off=switched_off(model) if switches is None else switches)
    _attend_in_full(base)
    _save_all_that_is_trained(base)
    _keep_four_bits_trainable(base)
    rotate_rows_apart(base)
    fuse_gelu(base)
    spare_t5s_casts(base)
    mask_position_bias_once(base)


def _save_all_that_is_trained(model: PreTrainedModel) -> None:
    """Marian leaves its position tables out of its files, though they are loaded as trainable."""
    trained = {name for name, weight in model.named_parameters() if weight.requires_grad}
    set_unsaved_keys(model, unsaved_keys(model) - trained)


def _keep_four_bits_trainable(model: PreTrainedModel) -> None:
    """On a CPU with bf16, bitsandbytes would repack its weights as they first sample, for a kernel with no gradient."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def _attend_in_full(model: PreTrainedModel) -> None:
    """BigBird's sparse blocks are laid over the padded batch, and the first short batch ends them for good."""
    if getattr(model.config, "attention_type", None) == "block_sparse":
        warn_once(f"{type(model).__name__} attends in full here, since its sparse attention changes with the padding.")
        for module in list(model.modules()):
            if hasattr(module, "set_attention_type"):
                module.set_attention_type("original_full")
