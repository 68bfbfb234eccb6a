"""A ranker's network: a Q head and a choice head on features, ids or a text model."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForSequenceClassification, PreTrainedModel

from trl_ext.errors import UsageError
from trl_ext.slateq.learning.losses import is_supported
from trl_ext.slateq.model.choice import ChoiceFunction, log_weights_of, supplied_log_weights
from trl_ext.slateq.model.heads import Head, Packing, Standardizer, Texts
from trl_ext.slateq.model.history import SUMMARY_SIZE
from trl_ext.slateq.model.observations import CATEGORY_KEYS, LIST_KEYS, Observation, as_tokens
from trl_ext.slateq.model.ranker_config import RankerConfig
from trl_ext.slateq.model.scores import Scores
from trl_ext.slateq.model.text import CrossEncoder, TextEncoder, add_lora, encoder_of

logger = logging.getLogger(__name__)


class Network(PreTrainedModel):
    """What is trained. `Ranker` adds what it takes to serve it and to store it."""

    config_class = RankerConfig
    base_model_prefix = "ranker"
    _supports_sdpa = True

    def __init__(self, config: RankerConfig, encoder: PreTrainedModel | None) -> None:
        super().__init__(config)
        self.vocabularies: dict[str, dict[str, int]] = {}  # 0 stands for every id that is not listed
        self.choice_fn: ChoiceFunction | None = None
        widths = config.feature_sizes | ({"item_history": SUMMARY_SIZE} if config.time_scales else {})
        self.standardizers = nn.ModuleDict({key: Standardizer(size) for key, size in widths.items()})
        self.text: TextEncoder | None = None
        if config.replies:
            from trl_ext.slateq.model.replies import ReplyReader, always_taken  # other rankers serve without TRL

            self.text, self.choice_fn = ReplyReader(encoder, config), always_taken
        elif config.backbone:
            if encoder is None and config.cross_encoder:
                encoder = AutoModelForSequenceClassification.from_config(config.backbone_config())
            encoder = encoder or encoder_of(AutoModel.from_config(config.backbone_config()))
            if config.lora:
                add_lora(encoder, config.lora)
            self.text = (CrossEncoder if config.cross_encoder else TextEncoder)(encoder, config)
        widths |= self.text.widths if self.text else {}

        # The heads share nothing but the text model: the noise of TD errors would drown the signal of the clicks.
        def head(user_gain: float = 1.0) -> Head:
            compares = config.compares_texts
            return Head(widths, config.vocabulary_sizes, config.hidden_size, config.head_layers, user_gain, compares)

        self.q_head = head(config.user_gain)
        self.choice_head = head() if config.learns_choice else None
        self.shown_head = head() if config.support_threshold else None
        self.position_bias = nn.Parameter(torch.zeros(config.num_positions)) if config.num_positions else None
        self.post_init()
        self.mark_trainable()

    def init_weights(self) -> None:
        """Only the heads start anew: the text model comes with its weights."""
        for module in self.children():
            if isinstance(module, Head):
                module.reset()

    @property
    def trains_backbone(self) -> bool:
        return self.text is not None and bool(self.config.lora or not self.config.freeze_backbone)

    @property
    def tokenizer(self) -> Any:
        """The text model's, if it has one."""
        return None if self.text is None else self.text.tokenizer

    def mark_trainable(self) -> None:
        if self.text is not None:
            for name, parameter in self.text.named_parameters():
                parameter.requires_grad = "lora_" in name if self.config.lora else not self.config.freeze_backbone

    def activation_checkpointing_enable(self, *args: Any, **options: Any) -> None:
        if self.text is not None:
            self.text.model.activation_checkpointing_enable(*args, **options)

    # Scoring

    def forward(self, observation: Observation, q_only: bool = False) -> Scores:
        """With `q_only`, every head but the Q head is skipped and gives zeros."""
        inputs, similarity, packing = self._read(observation)
        mask = torch.from_numpy(observation["item_mask"]).to(self.device)
        # In bf16 a value near 250 has steps of 1, more than most items differ by.
        with torch.autocast(mask.device.type, enabled=False):
            q_values, null_q = (self.config.reward_scale * q for q in self.q_head(inputs, similarity, packing))
            log_weights, null_log_weight = torch.zeros_like(q_values), torch.zeros_like(null_q)
            supported, shown_logits = torch.ones_like(mask), torch.zeros_like(q_values)
            if not q_only and self.choice_head is not None:
                log_weights = log_weights_of(self.choice_head(inputs, similarity, packing)[0], self.config.choice_model)
            elif not q_only:
                supplied = supplied_log_weights(self.choice_fn, observation, self.config.choice_model)
                log_weights, null_log_weight = (tensor.to(mask.device) for tensor in supplied)
            if not q_only and self.shown_head is not None:
                shown_logits = self.shown_head(inputs, similarity, packing)[0]
                supported = is_supported(shown_logits, mask, self.config.support_threshold)
        if self.config.null_value == "zero":
            null_q = null_q * 0
        # A copy, since DDP takes a parameter that is returned as it is for unused.
        position_bias = q_values.new_zeros(1) if self.position_bias is None else self.position_bias.clone()
        return Scores(
            q_values, null_q, log_weights, null_log_weight, position_bias, mask, supported, shown_logits, similarity
        )

    def _read(self, observation: Observation) -> tuple[dict[str, Tensor | Texts], Tensor | None, Packing | None]:
        self.check_inputs(observation)
        device, mask, packing = self.device, observation["item_mask"], None
        texts, similarity = self.text.read(observation, not self.trains_backbone) if self.text else ({}, None)
        if not mask.all():
            row, column = (torch.from_numpy(each).to(device) for each in mask.nonzero())
            packing = Packing(row, column, mask.shape)
            of_items = {key: each[mask, None] for key, each in observation.items() if key.startswith("item")}
            observation = observation | of_items
            if items := texts.get("item_texts"):
                texts["item_texts"] = items._replace(index=items.index[row, column, None])
        inputs: dict[str, Tensor | Texts] = dict(texts)
        for key, standardize in self.standardizers.items():
            inputs[key] = standardize(torch.from_numpy(observation[key]).to(device))
        for key in self.vocabularies:
            inputs[key] = torch.from_numpy(self._numbered(observation, key)).to(device)
        return inputs, similarity, packing

    def _numbered(self, observation: Observation, key: str) -> np.ndarray:
        mask, vocabulary = observation["item_mask"], self.vocabularies[key]
        if key not in observation:
            return np.zeros(mask.shape if key.startswith("item") else len(mask), np.int64)
        names = as_tokens(key, observation[key])
        return np.array([vocabulary.get(name, 0) for name in names.flat], np.int64).reshape(names.shape)

    def check_inputs(self, observation: Observation) -> None:
        """Refuse data that lacks what this ranker reads. Missing ids count as unseen, unless they are all it reads."""
        config = self.config
        items = [key for key in config.inputs if key.startswith("item")]
        needed = [*config.feature_sizes, *config.text_inputs, *(key for key in config.inputs if key in LIST_KEYS)]
        for key in needed + (items if len(items) == 1 else []) + ["item_ids"] * bool(config.time_scales):
            if key not in observation:
                raise UsageError(f"This ranker was trained with {key}, and the data has none. Add it.")
        for key, size in (config.category_columns | config.feature_sizes).items():
            if (found := observation[key].shape[-1]) != size:
                unit = "columns" if key in CATEGORY_KEYS else "numbers"
                fault = f"{key} has {found} {unit}, and this ranker was trained on {size}"
                raise UsageError(f"{fault}. Pass the same ones.")

    def warn_of_missing_ids(self, inputs: Collection[str], source: str) -> None:
        if absent := sorted(self.vocabularies.keys() - inputs):
            message = "This ranker reads %s, which %s lacks: every row counts as unseen. Rename that column."
            logger.warning(message, " and ".join(absent), source)

    @contextmanager
    def without_dropout(self) -> Iterator[None]:
        has_dropout = self.training and self.trains_backbone  # the heads have none
        if has_dropout:
            self.eval()
        try:
            yield
        finally:
            if has_dropout:
                self.train()

    @torch.no_grad()
    def score(self, observation: Observation) -> Scores:
        """What the heads say."""
        with self.without_dropout():
            return self.forward(observation)

    @torch.no_grad()
    def compare_texts(self, observation: Observation) -> Tensor:
        """The text model's own score `(batch, candidates)` of each query and item."""
        assert self.text is not None
        with self.without_dropout():
            similarity = self.text.read(observation, not self.trains_backbone)[1]
        assert similarity is not None
        return similarity
