"""Random weights at the shapes of published models, with a tokenizer and prompts that need no files."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

PAD, EOS = 0, 1
_SPECIAL = ["<pad>", "</s>", "<unk>"]
_QWEN = {"model_type": "qwen2", "vocab_size": 151_936, "num_key_value_heads": 2, "tie_word_embeddings": True}
_QWEN_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_T5 = {"model_type": "t5", "vocab_size": 32_128, "decoder_start_token_id": PAD}
_T5_SIZES = ("d_model", "d_ff", "num_layers", "num_heads")
# What is fixed, the names of the sizes, their published values, and those for a rehearsal.
MODELS = {
    "qwen-0.5b": (_QWEN, _QWEN_SIZES, (896, 4864, 24, 14), (32, 64, 2, 4)),
    "qwen-1.5b": (_QWEN, _QWEN_SIZES, (1536, 8960, 28, 12), (64, 96, 2, 4)),
    "t5-base": (_T5, _T5_SIZES, (768, 3072, 12, 12), (32, 64, 2, 2)),
}


@dataclass(frozen=True)
class Lengths:
    prompt: int
    """The longest. Others have three quarters of it or more."""
    completion: int

    @classmethod
    def of(cls, prompts: str, is_small: bool) -> "Lengths":
        if is_small:
            return cls(48 if prompts == "long" else 16, 8)
        return cls(1024 if prompts == "long" else 64, 128)


def model_config(name: str, is_small: bool) -> Any:
    fixed, names, published, small = MODELS[name]
    settings: dict[str, Any] = fixed | dict(zip(names, small if is_small else published, strict=True))
    settings |= {"vocab_size": 256} if is_small else {}
    return transformers.AutoConfig.for_model(**settings, pad_token_id=PAD, eos_token_id=EOS)


def random_model(config: Any, device: str) -> Any:
    """In float32, and the same in every process. Drawn on a CPU, 1.5 billion weights would take half a minute."""
    torch.manual_seed(0)
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    with torch.device(device):
        return auto.from_config(config, dtype=torch.float32).eval()


def number_tokenizer(size: int) -> Any:
    """Token 17 is the word "17"."""
    words = [*_SPECIAL, *map(str, range(len(_SPECIAL), size))]
    backend = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate(words)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        **dict(zip(("pad_token", "eos_token", "unk_token"), _SPECIAL, strict=True)),
        padding_side="left",
        model_input_names=["input_ids", "attention_mask"],
    )


def random_prompts(count: int, longest: int, vocabulary_size: int) -> list[list[int]]:
    source = np.random.default_rng(0)
    lengths = source.integers(longest * 3 // 4, longest + 1, count)
    return [source.integers(len(_SPECIAL), vocabulary_size, length).tolist() for length in lengths]
