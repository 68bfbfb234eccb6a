"""Computing the logits of a few tokens at each position, and not the whole vocabulary's."""

from torch import Tensor, nn

from trl_ext.models.fast.shortcuts import Shortcut, uses
from trl_ext.models.loading import Policy

# Their logits are their head's output as it is. BART, for one, then adds a bias of the vocabulary's size.
NARROWABLE = ("gpt2", "gpt_neox", "llama", "mistral", "mt5", "olmo2", "qwen2", "qwen3", "smollm3", "t5")


def can_narrow(model: Policy) -> bool:
    """Not with an adapter on the head, nor if it is quantized, or wrapped to run on another device."""
    head = model.get_output_embeddings()
    is_plain = type(head) is nn.Linear and "forward" not in vars(head)
    return model.config.model_type in NARROWABLE and is_plain and uses(model, Shortcut.NARROW_HEAD)


def narrow_logits(head: nn.Linear, states: Tensor, columns: Tensor) -> Tensor:
    """The `(positions, k)` logits of the tokens in `columns`, from `(positions, width)` states."""
    # Positions share most of their tokens, so one product with those that occur is cheaper than one a position.
    tokens, places = columns.unique(return_inverse=True)
    bias = None if head.bias is None else head.bias.index_select(0, tokens)
    return nn.functional.linear(states, head.weight.index_select(0, tokens), bias).gather(1, places)
