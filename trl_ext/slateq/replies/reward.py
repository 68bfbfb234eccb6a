"""The rewards that a trainer is given, among them a trained ranker."""

from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from accelerate import PartialState
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl_ext.data.prompts import Prompt, whole_text
from trl_ext.errors import UsageError
from trl_ext.generation.inputs import build_prompt_encoder
from trl_ext.generation.texts import Completion, without_reasoning
from trl_ext.models.internals import unpartitioned_loading
from trl_ext.rewards.combined import RewardSet
from trl_ext.rewards.managers import Manager
from trl_ext.rewards.reward_model import RewardModel
from trl_ext.rewards.texts import RewardFunction, completion_text
from trl_ext.slateq.model.observations import to_observation
from trl_ext.slateq.model.ranker import Ranker, holds_ranker


class RankerReward:
    """Pays a completion the value that a ranker gives to showing it, alone, for its prompt.

    Args:
        ranker: A ranker that reads texts, its folder or its Hub id.
    """

    can_fork = False

    def __init__(self, ranker: str | Path | Ranker) -> None:
        with unpartitioned_loading():
            self._ranker = ranker if isinstance(ranker, Ranker) else Ranker.from_pretrained(ranker)
        config, self.__name__ = self._ranker.config, "ranker"
        self._is_placed = isinstance(ranker, Ranker)
        if "item_texts" not in config.text_inputs or config.feature_sizes:
            raise UsageError(
                f"This ranker reads {', '.join(config.inputs)}, and a reward gets texts alone. Pass one that was "
                "trained with a text model and no features, such as by `trl-ext summarize-rank`."
            )

    def __call__(self, prompts: list[Prompt], completions: list[Completion], **columns: Any) -> list[float]:
        if not self._is_placed:  # by now the trainer has set the devices up
            self._ranker.to(PartialState().device)
            self._is_placed = True
        replies = [[without_reasoning(completion_text(each))] for each in completions]
        observation = to_observation({"query": self._queries(prompts, columns), "item_texts": replies})
        scores = self._ranker.served_scores(observation)
        assert self._ranker.text is not None
        self._ranker.text.forget()  # a policy seldom writes a text twice
        return list(scores.value(torch.zeros_like(scores.mask, dtype=torch.long)).tolist())

    def _queries(self, prompts: list[Prompt], columns: dict[str, Any]) -> list[str]:
        replies, reader = self._ranker.config.replies, self._ranker.text
        if replies is None:
            return list(map(whole_text, prompts))
        assert reader is not None
        settings = SimpleNamespace(**replies["usage"], eval_max_completion_length=None)
        if settings.truncation == "error":  # every completion gets its reward
            settings.truncation = "right"
        encoder = build_prompt_encoder(settings, reader.model, reader.tokenizer)
        cells = {name: each for name, each in columns.items() if isinstance(each, list) and len(each) == len(prompts)}
        rows = [
            {name: each[row] for name, each in cells.items()} | {"prompt": in_form_of(self._ranker, prompt)}
            for row, prompt in enumerate(prompts)
        ]
        return [str(encoder.tokenizer.decode(ids)) for ids in encoder.encode_rows(rows)]


def in_form_of(ranker: Ranker, prompt: Prompt) -> Prompt:
    """A chat or plain text, as the prompts of the ranker's run were."""
    if not ranker.config.replies["as_chat"]:
        return whole_text(prompt)
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def as_reward(given: Any, tokenizer: PreTrainedTokenizerBase | None = None, **init_kwargs: Any) -> RewardFunction:
    """A ranker or a reward model, loaded or by name, as a function. Anything else stays as it is."""
    if isinstance(given, Ranker) or (isinstance(given, str) and holds_ranker(given)):
        return RankerReward(given)
    return RewardModel(given, tokenizer=tokenizer, **init_kwargs) if isinstance(given, str | PreTrainedModel) else given


def weighted_rewards(
    given: Sequence[RewardFunction], weights: list[float] | None, built_in: Sequence[RewardFunction], manager: Manager
) -> RewardSet:
    """`weights` are for the user's rewards. Those that the trainer adds count once."""
    weights = [1.0] * len(given) if weights is None else weights
    if len(weights) != len(given):
        raise UsageError(
            f"reward_weights has {len(weights)} entries for {len(given)} rewards. Give one each.",
            option="reward_weights",
        )
    return RewardSet([*given, *built_in], [*weights, *[1.0] * len(built_in)], manager)
