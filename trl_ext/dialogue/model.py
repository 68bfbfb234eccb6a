"""The small model that is trained from scratch, and the mark by which a saved dialogue policy is known."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from trl_ext.dialogue.ontology import Domain
from trl_ext.dialogue.words import CONFIRM, Vocabulary
from trl_ext.errors import UsageError, check_format_version

HEAD_SIZE = 16

_SPECIAL = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
_POSITIONS = 256
_MARK = "dialogue_policy"
# Of the state text and the act words: a policy can read only the ones that it was trained on.
# Version 2 adds the word `confirm`, and "domains". Without those, a policy's ontology is MultiWOZ's.
_FORMAT_VERSION = 2


def small_tokenizer(words: Vocabulary) -> PreTrainedTokenizerBase:
    vocabulary = {word: index for index, word in enumerate([*_SPECIAL.values(), *words.acts, *words.states])}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token=_SPECIAL["unk_token"]))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=["input_ids", "attention_mask"], **_SPECIAL
    )


def has_act_vocabulary(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Tell whether each of MultiWOZ's act words is one token, as in the built-in small model.

    Args:
        tokenizer: The policy's tokenizer.

    Returns:
        True if every act word is in its vocabulary.
    """
    return tokenizer.get_vocab().keys() >= set(Vocabulary().acts) - {CONFIRM}  # which format 1 does not have


def small_model(tokenizer: PreTrainedTokenizerBase, hidden_size: int, num_layers: int) -> GPT2LMHeadModel:
    config = GPT2Config(
        vocab_size=len(tokenizer),
        n_positions=_POSITIONS,
        n_embd=hidden_size,
        n_inner=2 * hidden_size,
        n_layer=num_layers,
        n_head=hidden_size // HEAD_SIZE,
        activation_function="gelu",
        tie_word_embeddings=False,
        pad_token_id=tokenizer.pad_token_id,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
    )
    return GPT2LMHeadModel(config)


def mark(tokenizer: PreTrainedTokenizerBase, max_new_tokens: int, own: Mapping[str, Domain]) -> None:
    """The mark rides in `tokenizer_config.json`, which every checkpoint has, an adapter's too."""
    # Lists of pairs, since transformers sorts the keys of what it saves, and the order shapes the state text.
    domains = [[name, asdict(spec) | {"facts": [*map(list, spec.facts.items())]}] for name, spec in own.items()]
    found = {"format_version": _FORMAT_VERSION, "max_new_tokens": max_new_tokens, "domains": domains}
    tokenizer.init_kwargs[_MARK] = found


def own_domains(tokenizer: PreTrainedTokenizerBase) -> dict[str, Domain] | None:
    """The domains that a policy knows besides MultiWOZ's, or None if the tokenizer is not a dialogue policy's."""
    if reply_length(tokenizer) is None:
        return None
    try:
        return {name: _read_domain(stored) for name, stored in tokenizer.init_kwargs[_MARK].get("domains", ())}
    except (KeyError, TypeError, ValueError) as error:
        raise _damaged(tokenizer) from error


def _read_domain(stored: dict[str, Any]) -> Domain:
    constraints, details, filters = (tuple(stored[name]) for name in ("constraints", "details", "filters"))
    return Domain(constraints, dict(stored["facts"]), details, stored["key"], filters, stored["is_train"])


def _damaged(tokenizer: PreTrainedTokenizerBase) -> UsageError:
    return UsageError(f'{tokenizer.name_or_path}: "{_MARK}" in tokenizer_config.json is damaged. Restore the file.')


def reply_length(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """Read the limit on a reply's tokens that a dialogue policy was saved with.

    Args:
        tokenizer: The policy's tokenizer, whose config holds the limit.

    Returns:
        The most tokens of a reply, or None if the tokenizer is not a dialogue policy's.
    """
    if (found := tokenizer.init_kwargs.get(_MARK)) is None:
        return None
    if not isinstance(found, dict) or not isinstance(found.get("max_new_tokens"), int):
        raise _damaged(tokenizer)
    check_format_version(found.get("format_version"), _FORMAT_VERSION, tokenizer.name_or_path)
    return int(found["max_new_tokens"])
