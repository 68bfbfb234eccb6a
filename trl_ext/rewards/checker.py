"""How a checker from `trl-ext reward` reads a sentence against its document, in training and as a reward."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from trl_ext.rewards.inventions import invented_terms
from trl_ext.rewards.sentences import split_words

PASSAGE_TOKENS = 130
_STEM_LETTERS = 5  # a stemmer for any language, and as good here as Porter's


def novelty(document: str, sentence: str) -> int:
    """How many of the sentence's words the whole document lacks. An invented name or number adds two."""
    return len(_stems(sentence) - _document_stems(document)) + 2 * len(invented_terms(sentence, [document]))


def _stems(text: str) -> set[str]:
    return {word[:_STEM_LETTERS].removesuffix("s") for word in split_words(text) if not word.isdecimal()}


_document_stems = lru_cache(maxsize=256)(_stems)


@dataclass(frozen=True)
class Checker:
    """What is saved beside the weights."""

    label: int
    """The model's output that means supported."""
    passage_tokens: int = PASSAGE_TOKENS
    slope: float = 1.0
    novelty_cost: float = 0.3
    """The model sees only a passage, so what the whole document lacks is taken off its log-odds."""
    bias: float = 0.0

    def log_odds(self, logits: Tensor) -> Tensor:
        """The model's own, that each sentence is supported, from `(sentences, labels)`."""
        others = torch.cat([logits[:, : self.label], logits[:, self.label + 1 :]], dim=1)
        return logits[:, self.label] - others.logsumexp(1)

    def calibrated(self, log_odds: Tensor, novelties: Tensor) -> Tensor:
        return torch.sigmoid(self.slope * log_odds - self.novelty_cost * novelties + self.bias)
