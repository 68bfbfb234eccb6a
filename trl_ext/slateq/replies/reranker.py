"""Serving a language model's best sample."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from accelerate import Accelerator
from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from trl_ext.data.prompts import Prompt
from trl_ext.errors import UsageError
from trl_ext.generation.generator import Generator
from trl_ext.generation.inputs import build_prompt_encoder
from trl_ext.models.families import adapt
from trl_ext.models.loading import Policy
from trl_ext.options.text import TextOptions
from trl_ext.slateq.model.observations import Observation
from trl_ext.slateq.model.ranker import Ranker
from trl_ext.slateq.replies.config import RerankConfig
from trl_ext.slateq.replies.picking import PickingCollector, rules_of
from trl_ext.slateq.replies.reward import in_form_of
from trl_ext.training.evaluator import Evaluator


class Reranker:
    """Samples as a ranker of `RerankTrainer` was trained to choose, and gives its pick.

    Args:
        ranker: The ranker, its folder or its Hub id. It holds the model that samples.
    """

    def __init__(self, ranker: str | Path | Ranker) -> None:
        self.ranker = load_reply_ranker(ranker)
        args = RerankConfig(**self.ranker.config.replies["usage"], bf16=False)
        self._evaluator = picking_evaluator(self.ranker, args)

    def generate(self, prompts: Sequence[Prompt], **columns: Sequence[str]) -> list[str]:
        """Write one output for each prompt.

        Args:
            prompts: Texts or chats, without the run's template. For a later turn, all that the model is to read.
            **columns: For each column that the run's template names, a value for each prompt.

        Returns:
            The picks. The run's seed and a prompt's place in the list decide its candidates.
        """
        if isinstance(prompts, str):
            raise UsageError("prompts is one text. Pass a list of prompts.")
        rows = Dataset.from_dict({"prompt": [in_form_of(self.ranker, prompt) for prompt in prompts], **columns})
        return list(self._evaluator.predict(rows, "prompts")) if prompts else []


def load_reply_ranker(ranker: str | Path | Ranker) -> Ranker:
    loaded = ranker if isinstance(ranker, Ranker) else Ranker.from_pretrained(ranker)
    if loaded.config.replies is None:
        raise UsageError(
            "This ranker was trained on clicks, and not on a model's samples. Use `trl-ext rank` or Ranker.rank with "
            "it, or train one with `trl-ext summarize-rank`."
        )
    return loaded


def picking_evaluator(
    ranker: Ranker, args: TextOptions, other: tuple[Policy, PreTrainedTokenizerBase] | None = None
) -> Evaluator:
    """Its `predict` samples by the `eval_` options, from the ranker's own model or from an `other` one."""
    assert ranker.text is not None
    policy, tokenizer = other or (ranker.text.model, ranker.tokenizer)
    if tokenizer.get_vocab() != ranker.tokenizer.get_vocab():
        raise UsageError("The model and the ranker have different tokenizers. Leave the model out: the ranker has one.")
    if not args.eval_temperature:
        raise UsageError(
            "A ranker chooses among samples, and at an eval_temperature of 0 all are alike. Raise it.",
            option="eval_temperature",
        )
    ranker.to(args.device)
    adapt(policy.to(args.device))
    encoder = build_prompt_encoder(args, policy, tokenizer)
    generator = Generator(policy, encoder, args, Accelerator(mixed_precision=args.mixed_precision))
    reader, pick = ranker.text, rules_of(ranker)["pick"]

    def pick_and_forget(offered: Observation) -> np.ndarray:
        reader.forget()  # no sample comes again
        return pick(offered)

    return Evaluator(PickingCollector(generator, ranker.config.replies["count"], pick_and_forget), args)
