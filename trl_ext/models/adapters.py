"""Loading a saved PEFT adapter whole, and merging one into its model."""

import copy
import warnings
from collections.abc import Mapping

from peft import PeftModel, load_peft_weights
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers import PreTrainedModel

from trl_ext.errors import UsageError, warn_once
from trl_ext.models.weights import gathered, whole_shape, write_weight


def load_adapter(model: PreTrainedModel, folder: str) -> PeftModel:
    """`model` under the adapter in `folder`, which is trainable."""
    saved = load_peft_weights(folder, device="cpu")
    _make_room_for_added_tokens(model, saved, folder)
    adapted = PeftModel.from_pretrained(model, folder, is_trainable=True)
    _refuse_lost_layers(adapted, saved, folder)
    fill_by_name(adapted, saved, "default")
    return adapted


def _refuse_lost_layers(model: PeftModel, saved: Mapping[str, Tensor], folder: str) -> None:
    """PEFT only warns of weights for layers that it has not adapted, and saves such under `ensure_weight_tying`."""
    plain = {path for path, module in model.named_modules() if not isinstance(module, BaseTunerLayer)}
    lost = {name.partition(".lora_")[0] for name in saved if ".lora_" in name} & plain
    if lost:
        names = ", ".join(sorted({path.rpartition(".")[2] for path in lost}))
        raise UsageError(
            f'The adapter "{folder}" has weights for {names}, which its adapter_config.json leaves out, so they would '
            'be lost. Add them to "target_modules" there, and set "ensure_weight_tying" to false.'
        )


def fill_by_name(model: PeftModel, saved: Mapping[str, Tensor], adapter: str) -> None:
    """Fill the adapter's weights that `saved` names as they are in memory.

    PEFT renames what it loads as if it came from a published checkpoint, and drops the weights that this leads astray.
    """
    for own_name, weight in model.named_parameters():
        name = own_name.replace(f".{adapter}.", ".")
        if name != own_name and name in saved and saved[name].shape == whole_shape(weight):
            write_weight(weight, saved[name])


def merge_adapter(model: PreTrainedModel | PeftModel) -> PreTrainedModel:
    """A plain model that computes what `model` does, also once saved and loaded. It takes over `model`'s weights."""
    if not isinstance(model, PeftModel):
        return model
    ties = dict(model.all_tied_weights_keys)
    for layer in adapted_ties(model):
        layer.base_layer = copy.deepcopy(layer.base_layer)  # or its change would reach the other end of the tie
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # PEFT's advice to untie, as is done here
            merged = model.merge_and_unload(safe_merge=True)
    except (ValueError, RuntimeError) as error:
        raise UsageError(f"The adapter cannot be merged into its model ({error}). Use it as an adapter.") from error
    _settle_ties(merged, ties)
    return merged


def adapted_ties(model: PeftModel) -> list[BaseTunerLayer]:
    """PEFT's layers around a weight that is tied to another, as an output head may be to the embeddings."""
    names = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
    layers = (model.get_base_model().get_submodule(name.rpartition(".")[0]) for name in names)
    return [layer for layer in layers if isinstance(layer, BaseTunerLayer)]


def _settle_ties(model: PreTrainedModel, ties: Mapping[str, str]) -> None:
    """A config has one switch for all ties. So they all stay if their ends are still equal, and else all go."""
    weight = model.get_parameter_or_buffer
    are_tied = all(weight(target).equal(weight(source)) for target, source in ties.items())
    for target, source in ties.items():
        owner, _, name = target.rpartition(".")
        setattr(model.get_submodule(owner), name, weight(source) if are_tied else copy.deepcopy(weight(target)))
    for module in model.modules() if ties else ():
        if isinstance(module, PreTrainedModel):
            module.config.tie_word_embeddings = are_tied
            if not are_tied:
                module.all_tied_weights_keys = {}


def _make_room_for_added_tokens(model: PreTrainedModel, saved: Mapping[str, Tensor], folder: str) -> None:
    """An adapter that changed the vocabulary holds the whole embeddings, at their new size."""
    paths = {module: path for path, module in model.named_modules()}

    def saved_rows(layer: nn.Module) -> int | None:
        names = ("weight", "base_layer.weight", "token_adapter.base_layer.weight")
        keys = (f"base_model.model.{paths[layer]}.{name}" for name in names)
        return next((len(saved[key]) for key in keys if key in saved), None)

    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    old_size, size = embeddings.num_embeddings, saved_rows(embeddings)
    if size is None or size == old_size:
        return
    lacks_head = head is not None and head.weight is not embeddings.weight and saved_rows(head) is None
    model.resize_token_embeddings(size, mean_resizing=False)
    if lacks_head and size > old_size:
        warn_once(f'The adapter "{folder}" added tokens and holds no output weights for them. They get the mean.')
        head = model.get_output_embeddings()
        with gathered(head.parameters(), write=True):
            for weight in head.parameters():
                weight.data[old_size:] = weight.data[:old_size].mean(0)
