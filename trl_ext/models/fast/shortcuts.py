"""The shortcuts that make a model faster and change no result, and a switch for each."""

from enum import StrEnum
from typing import Any, Self

from torch import nn


class Shortcut(StrEnum):
    """Each one's value names it to the user. One that builds on another comes after it."""

    CACHE = "sampling padded prompts from a cache"
    ROOMY_CACHE = "growing the cache in place"
    TURN_CACHE = "keeping the cache between turns"
    SHARED_CROSS_ATTENTION = "sharing a group's cross-attention keys"
    PREPARED_MASK = "sampling with a prepared attention mask"
    ENCODER_CHUNKS = "encoding prompts in chunks"
    FASTER_PRODUCTS = "multiplying in the way that is fastest on this CPU"
    SAMPLED_SCORES = "taking log-probabilities from sampling"
    PADDING_MASK = "masking the padding after a completion"
    PACKING = "packing a group's completions into one row"
    CHUNKED_HEAD = "taking the output head in chunks"
    NARROW_HEAD = "computing the logits of the top-k tokens alone"
    FUSED_GELU = "computing GELU in one operation"
    MASKED_BIAS = "masking the position bias once"


# The families that tests/conformance finds to go wrong under a shortcut.
OFF_FOR = {
    # They read left padding as text, or have no cache whose rows can be picked.
    Shortcut.CACHE: (
        *("blt", "camembert", "data2vec-text", "hrm_text", "minimax", "moshi", "openai-gpt", "recurrent_gemma"),
        *("roberta", "roberta-prelayernorm", "roformer", "rwkv", "xlm-roberta", "xlm-roberta-xl"),
        *("xlstm", "xmod"),
    ),
    Shortcut.PADDING_MASK: ("kolibri1_1",),  # it takes any padding to be on the left
}


class SwitchedOff(set[Shortcut]):
    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A frozen copy of a model follows the original's switches."""
        return self


def switched_off(model: nn.Module) -> SwitchedOff:
    """The shortcuts that `model` does without. Changes to the set take effect at its next pass."""
    if not hasattr(model, "shortcuts_off"):
        config: Any = model.config
        vars(model)["shortcuts_off"] = SwitchedOff(each for each in OFF_FOR if config.model_type in OFF_FOR[each])
    switches: Any = model.shortcuts_off
    return switches


def uses(model: nn.Module, shortcut: Shortcut) -> bool:
    return shortcut not in switched_off(model)
