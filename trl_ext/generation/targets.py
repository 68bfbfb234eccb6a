"""A text as the tokens that a policy would write for it."""

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from trl_ext.generation.generator import Generator
from trl_ext.models.loading import Policy
from trl_ext.models.positions import decoder_start


def target_ids(generator: Generator, row: Mapping[str, Any], text: str) -> list[int]:
    """Of a row's reference."""
    follows_text = isinstance(row["prompt"], str) and not generator.encoder.frame[-1][-1:].isspace()
    return written_ids(generator.policy, generator.tokenizer, text, generator.stop_ids(row["prompt"])[0], follows_text)


def written_ids(
    model: Policy, tokenizer: PreTrainedTokenizerBase, text: str, stop_id: int, follows_text: bool
) -> list[int]:
    """With the stop token. Where it `follows_text`, a causal model puts a space first."""
    if model.config.is_encoder_decoder:
        ids: list[int] = tokenizer(text_target=text, verbose=False)["input_ids"]
        if len(decoder_start(model)) > 1 and ids and ids[0] in tokenizer.all_special_ids:
            ids = ids[1:]  # BART's BOS or mBART's language, in whose place the forced token stands
    else:
        ids = tokenizer(" " * follows_text + text, add_special_tokens=False, verbose=False)["input_ids"]
    return ids if ids[-1:] == [stop_id] else [*ids, stop_id]
