"""Loading a saved PEFT adapter whole."""

from collections.abc import Mapping

from peft import PeftModel, load_peft_weights
from torch import Tensor, nn
from transformers import PreTrainedModel

from trl_ext.errors import warn_once
from trl_ext.models.weights import gathered, whole_shape, write_weight


def load_adapter(model: PreTrainedModel, folder: str) -> PeftModel:
    """`model` under the adapter in `folder`, which is trainable."""
    saved = load_peft_weights(folder, device="cpu")
    _make_room_for_added_tokens(model, saved, folder)
    adapted = PeftModel.from_pretrained(model, folder, is_trainable=True)
    fill_by_name(adapted, saved, "default")
    return adapted


def fill_by_name(model: PeftModel, saved: Mapping[str, Tensor], adapter: str) -> None:
    """Fill the adapter's weights that `saved` names as they are in memory.

    PEFT renames what it loads as if it came from a published checkpoint, and drops the weights that this leads astray.
    """
    for own_name, weight in model.named_parameters():
        name = own_name.replace(f".{adapter}.", ".")
        if name != own_name and name in saved and saved[name].shape == whole_shape(weight):
            write_weight(weight, saved[name])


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
