"""A process reward model as an instructor: one pass over prompt and completion scores every step."""

from typing import Any

import torch
from transformers import AutoModelForTokenClassification, PreTrainedModel, PreTrainedTokenizerBase

from trl_ext.data.prompts import Prompt
from trl_ext.errors import warn_once
from trl_ext.rewards.reference_free import ModelInstructor
from trl_ext.rewards.scoring_models import Classifier
from trl_ext.rewards.step_formats import StepEncoder, Window, pad_spans, span_logits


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
    """Rewards each sentence with the probability that it is sound (Lightman et al. 2023, arXiv:2305.20050).

    Args:
        model: A model id, a folder, or a loaded token classifier; see docs/reward_models.md.
        label: The output that means sound, by name or index. By default "sound", "LABEL_1", or the only one.
        step_end: For a model made elsewhere, the text that followed each step in its training, on whose last token
            the step is read. If None, a line break.
        tokenizer: If None, the model's own.
        max_length: The most tokens in a window. If None, the model's own limit.
        batch_size: Windows in one forward pass.
        **init_kwargs: For `from_pretrained`, such as `dtype`.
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
        self._encoder = StepEncoder(self._classifier.tokenizer, self._classifier.max_length, step_end)
        self.__name__ = self._classifier.name

    def score_steps(self, prompts: list[Prompt], steps: list[list[str]], columns: dict[str, Any]) -> list[list[float]]:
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
