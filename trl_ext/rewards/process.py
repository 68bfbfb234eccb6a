"""A process reward model as an instructor: one pass over prompt and completion scores every step."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForTokenClassification, PreTrainedModel, PreTrainedTokenizerBase

from trl_ext.data.prompts import Prompt
from trl_ext.errors import warn_once
from trl_ext.rewards.reference_free import ModelInstructor, shares_of_mean
from trl_ext.rewards.scoring_models import Classifier
from trl_ext.rewards.step_formats import StepEncoder, Window, pad_spans, span_logits
from trl_ext.rewards.texts import get_sources


class _StepClassifier(Classifier):
    auto_class = AutoModelForTokenClassification
    head = "tokens"
    default_labels = ("sound", "label_1")  # TRL labels a good step 1

    @torch.no_grad()
    def step_probabilities(self, windows: list[Window]) -> list[list[float]]:
        """For each window, one for each of its spans."""
        found: dict[int, list[float]] = {}
        for batch in self.batches([len(window.input_ids) for window in windows]):
            logits = self._forward([{"input_ids": windows[index].input_ids} for index in batch])
            spans = pad_spans([windows[index].spans for index in batch]).to(logits.device)
            found.update(zip(batch, self.probability_of_label(span_logits(logits, spans)).tolist(), strict=True))
        return [found[index][: len(window.spans)] for index, window in enumerate(windows)]


class ProcessRewardInstructor(ModelInstructor):
    """Rewards each sentence with the probability that it is sound, by a model that reads prompt and completion once.

    Each probability is divided by the number of sentences, so a completion earns their mean. A repeated sentence, or
    one without a word, scores 0. Lightman et al. 2023, https://arxiv.org/abs/2305.20050.

    Args:
        model: A model id, a folder, or a loaded token classifier: from `trl-ext reward`, or made elsewhere.
        label: The output that means sound, by name or index. By default "sound", "LABEL_1", or the only one.
        step_end: For a model made elsewhere, the text that followed each step in its training. The step is read
            on its last token. If None, TRL's default, a line break.
        tokenizer: If None, it is loaded from the model's id or folder.
        max_length: In the model's tokens; if None, its own limit. A longer text is read in several windows, each with
            the start of the prompt, so every sentence is scored. A warning says so, and `rewards/<name>/too_long` logs
            the share of such texts.
        batch_size: Windows in one forward pass.
        **init_kwargs: For `from_pretrained`, such as `dtype`, when `model` is an id or a folder.
    """

    def __init__(
        self,
        model: str | PreTrainedModel,
        label: str | int | None = None,
        *,
        step_end: str | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        max_length: int | None = None,
        batch_size: int = 16,
        **init_kwargs: Any,
    ) -> None:
        self._classifier = _StepClassifier(model, label, tokenizer, max_length, batch_size, **init_kwargs)
        self._step_end = step_end
        self._encoder = StepEncoder(self._classifier.tokenizer, self._classifier.max_length, step_end)
        self.__name__ = self._classifier.name

    def score_sentences(self, prompts: list[Prompt], sentences: list[list[str]], **columns: Any) -> list[list[float]]:
        sources = get_sources(prompts, columns, None, None, self)
        return list(map(shares_of_mean, sentences, self.score_steps(prompts, sentences, columns), sources))

    def probabilities(self, documents: list[str], sentences: list[str]) -> list[float]:
        """Score sentences that each stand alone.

        Args:
            documents: The prompt of each.
            sentences: Each is read as a whole completion.

        Returns:
            The probability that each is sound.
        """
        return [only for (only,) in self.score_steps(documents, [[sentence] for sentence in sentences], {})]

    def score_steps(
        self, prompts: Sequence[Prompt], steps: list[list[str]], columns: dict[str, Any]
    ) -> list[list[float]]:
        """A step that spans windows is as sound as its worst part."""
        rows = [self._encoder.encode(prompt, pieces) for prompt, pieces in zip(prompts, steps, strict=True)]
        self._report_length(rows, columns)
        found = iter(self._classifier.step_probabilities([window for row in rows for window in row]))
        probabilities = []
        for row, pieces in zip(rows, steps, strict=True):
            lowest: dict[int, float] = {}
            for window in row:
                for step, probability in zip(window.steps, next(found), strict=True):
                    lowest[step] = min(probability, lowest.get(step, probability))
            probabilities.append([lowest.get(step, 0.0) for step in range(len(pieces))])
        return probabilities

    def _report_length(self, rows: list[list[Window]], columns: dict[str, Any]) -> None:
        too_long = sum(any(window.is_cut for window in row) for row in rows)
        if too_long:
            warn_once(
                f"{self.__name__} reads {self._classifier.max_length} tokens at a time, and some texts are longer. "
                "Their prompts may lose their end, and their sentences are scored in several windows, which do not "
                "see each other."
            )
        if rows and (log_metric := columns.get("log_metric")):
            log_metric(f"rewards/{self.__name__}/too_long", too_long / len(rows))
