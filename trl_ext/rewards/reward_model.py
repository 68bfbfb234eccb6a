"""A sequence classifier as a reward for the whole completion."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl_ext.data.prompts import Prompt
from trl_ext.errors import UsageError, warn_once
from trl_ext.generation.texts import Completion
from trl_ext.rewards.scoring_models import Classifier
from trl_ext.rewards.text_formats import MAKERS, TextEncoder, find_maker, read_mark
from trl_ext.rewards.texts import completion_text


class _TextClassifier(Classifier):
    is_from_openrlhf = False

    def _check_use(self) -> None:
        if "checker" in read_mark(self.tokenizer):
            raise UsageError(
                f"{self.name} checks sentences against a document. Use EntailmentInstructor(model), or "
                "entailment:MODEL on the command line."
            )

    def _forward(self, batch: list[dict[str, list[int]]]) -> Tensor:
        """OpenRLHF reads the end token even where it also pads, and transformers then reads the one before it."""
        if not self.is_from_openrlhf:
            return super()._forward(batch)
        model, config = self.model, self.model.config
        inputs = self.tokenizer.pad(batch, padding_side="right", return_tensors="pt").to(model.device)
        states = model.base_model(inputs["input_ids"], attention_mask=inputs["attention_mask"]).last_hidden_state
        scores: Tensor = model.score(states[torch.arange(len(batch)), inputs["attention_mask"].sum(1) - 1]).float()
        if getattr(config, "normalize_reward", False):
            return (scores - getattr(config, "mean", 0.0)) / getattr(config, "std", 1.0)
        return scores


class RewardModel:
    """Scores a whole completion with a sequence classifier that has its own tokenizer.

    Args:
        model: A model id, a folder with a model or a LoRA adapter, or a loaded sequence classifier.
        label: The output to read, by name or index. A model with one output needs none.
        probability: Give the label's probability instead of its logit.
        with_prompt: Whether the model reads the prompt too.
        made_by: Whose format of texts is followed (docs/reward_models.md): "trl_ext", "trl", "openrlhf", "pair" or
            "other". If None, it is told from the model's files.
        tokenizer: If None, the model's own.
        max_length: The most tokens that it reads. If None, the model's own limit.
        batch_size: Completions in one forward pass.
        **init_kwargs: For `from_pretrained`, such as `dtype`.
    """

    can_fork = False

    def __init__(
        self,
        model: str | PreTrainedModel,
        label: str | int | None = None,
        *,
        probability: bool = False,
        with_prompt: bool = True,
        made_by: str | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        max_length: int | None = None,
        batch_size: int = 16,
        **init_kwargs: Any,
    ) -> None:
        if made_by not in (None, *MAKERS):
            raise UsageError(f"made_by={made_by!r} is not one of: {', '.join(MAKERS)}.")
        self._classifier = classifier = _TextClassifier(model, label, tokenizer, max_length, batch_size, **init_kwargs)
        self._probability, self._with_prompt = probability, with_prompt
        self.__name__ = classifier.name
        maker = made_by or find_maker(classifier.model, classifier.tokenizer, init_kwargs.get("revision"))
        classifier.is_from_openrlhf = maker == "openrlhf"
        if classifier.is_from_openrlhf and not hasattr(classifier.model, "score"):
            raise UsageError(f"{classifier.name} is no causal model, as those of OpenRLHF are. Pass another made_by.")
        self._encoder = TextEncoder(classifier.tokenizer, classifier.max_length, maker)

    def __call__(self, prompts: list[Prompt], completions: list[Completion], **_: Any) -> list[float]:
        encoded = [
            self._encoder.encode(prompt if self._with_prompt else "", completion_text(completion))
            for prompt, completion in zip(prompts, completions, strict=True)
        ]
        if any(each.is_completion_cut for each in encoded):
            warn_once(
                f"{self.__name__} reads {self._classifier.max_length} tokens, and some completions are longer. Their "
                "ends are not scored. Lower max_completion_length, or use a reward model that reads more."
            )
        read = self._classifier.probabilities if self._probability else self._classifier.logits
        return read([each.inputs for each in encoded])
