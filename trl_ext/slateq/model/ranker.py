"""The ranker: a Q head and a choice head on features, ids or a text model."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer, PreTrainedModel
from transformers.utils import cached_file

from trl_ext.data.stored import read_json, write_json
from trl_ext.errors import UsageError
from trl_ext.models.files import find_file
from trl_ext.options.fields import overridden
from trl_ext.slateq.learning.losses import is_supported
from trl_ext.slateq.model.baselines import BASELINES_FILE, Baselines
from trl_ext.slateq.model.choice import ChoiceFunction, log_weights_of, supplied_log_weights
from trl_ext.slateq.model.heads import Head, Packing, Standardizer, Texts
from trl_ext.slateq.model.history import HISTORY_FILE, SUMMARY_SIZE, History
from trl_ext.slateq.model.observations import CATEGORY_KEYS, LIST_KEYS, Observation, as_tokens, read_request
from trl_ext.slateq.model.ranker_config import RankerConfig
from trl_ext.slateq.model.scores import Scores
from trl_ext.slateq.model.serving import Serving
from trl_ext.slateq.model.text import CrossEncoder, TextEncoder, add_lora, encoder_of
from trl_ext.slateq.model.trees import tree_inputs, tree_scores
from trl_ext.slateq.slates import as_slate_size, check_method

logger = logging.getLogger(__name__)

VOCABULARY_FILE = "vocabularies.json"
_VOCABULARY_VERSION = 1
_HUB_OPTIONS = {"revision", "token", "cache_dir", "subfolder", "local_files_only"}
# transformers finds a class that it does not ship through a file beside the weights.
_LOADER = "modeling_slateq"
_LOADER_CODE = '''"""For AutoModel.from_pretrained(folder, trust_remote_code=True). It needs trl_ext installed."""

from trl_ext.slateq import Ranker, RankerConfig  # noqa: F401
'''


class Ranker(PreTrainedModel):
    """Chooses the slate with the best long-term value, from a Q head and a model of the user's choice.

    `SlateQTrainer` or `RerankTrainer` builds and trains it, and `from_pretrained` loads a saved one.

    Args:
        config: The inputs that it reads, and the shape of the network.
        encoder: The text model, if `config` has one. If None, it is built with random weights.
    """

    config_class = RankerConfig
    base_model_prefix = "ranker"
    _supports_sdpa = True

    def __init__(self, config: RankerConfig, encoder: PreTrainedModel | None = None) -> None:
        super().__init__(config)
        self.vocabularies: dict[str, dict[str, int]] = {}  # 0 stands for every id that is not listed
        self.choice_fn: ChoiceFunction | None = None
        self.baselines: Baselines | None = None
        self.history = History.empty()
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

    @property
    def serving(self) -> Serving:
        """What `rank` goes by, and why."""
        return Serving(**self.config.serving)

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
            observation = {
                key: each[mask, None] if key.startswith("item") else each for key, each in observation.items()
            }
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

    def tree_inputs(self, observation: Observation) -> tuple[np.ndarray, int, np.ndarray]:
        """What the trees read of each candidate, how many of those are categories, and the history's part."""
        history = self.history.features(observation, self.config.time_scales)
        codes = {key: self._numbered(observation, key) for key in CATEGORY_KEYS if key in self.vocabularies}
        return *tree_inputs(observation, history, self.config.inputs, codes), history

    def with_history(self, observation: Observation, baselines: Baselines | None) -> Observation:
        """With what was known of each candidate at its row's time, and what the trees of `baselines` make of it."""
        if not self.config.time_scales:
            return observation
        self.check_inputs(observation)
        mask, (inputs, _, history) = observation["item_mask"], self.tree_inputs(observation)
        summary, scores = np.zeros((*mask.shape, SUMMARY_SIZE), np.float32), np.zeros(mask.shape, np.float32)
        summary[mask] = history[:, :SUMMARY_SIZE]
        if baselines and baselines.trees:
            scores[mask] = tree_scores(baselines.trees, inputs)
        return observation | {"item_history": summary, "item_tree_scores": scores}

    def observe(self, logs: Any) -> None:
        """Bring the ranker up to date with newer logs, without training. Its weights stay as they are.

        A request sees only the rows strictly before its own time. A row that comes again counts once. It forgets
        those that no request from the first of `logs` on would read, so give logs in the order of their times.

        Args:
            logs: Logs with a `time` column, as a path, a `datasets.Dataset` or the result of `read_logs`. Columns
                may have the names that they had in training.
        """
        from trl_ext.slateq.logs.reading import as_logs  # a process that only ranks reads no tables

        if not self.config.time_scales:
            raise UsageError(
                'This ranker keeps no history, since its logs had no "time". Train it on logs with that column.'
            )
        newer = as_logs(logs, self.config.log_columns).without_repeats().history()
        self.history.require_same_unit(newer.time.max())
        newer.refuse_stray_times(self.config.time_scales)
        self.history = self.history.needed_from(newer.time.min(), self.config.time_scales).merged(newer)

    def check_inputs(self, observation: Observation) -> None:
        """Refuse data that lacks what this ranker reads. Missing ids count as unseen, unless they are all it reads."""
        config = self.config
        items = [key for key in config.inputs if key.startswith("item")]
        needed = [*config.feature_sizes, *config.text_inputs, *(key for key in config.inputs if key in LIST_KEYS)]
        for key in needed + (items if len(items) == 1 else []) + ["item_ids"] * bool(config.time_scales):
            if key not in observation:
                raise UsageError(f"This ranker was trained with {key}, and the data has none. Add it.")
        for key, size in config.category_columns.items():
            if (found := observation[key].shape[-1]) != size:
                raise UsageError(
                    f"{key} has {found} columns, and this ranker was trained on {size}. Pass the same ones."
                )
        for key, size in self.config.feature_sizes.items():
            if (found := observation[key].shape[-1]) != size:
                raise UsageError(
                    f"{key} has {found} numbers, and this ranker was trained on {size}. Pass the same ones."
                )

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

    def served_scores(self, observation: Observation) -> Scores:
        """`score`, shrunk to what held-out sessions bore out."""
        scales = self.config.time_scales
        if scales and "time" in observation:
            self.history.check_request(observation["time"].max(), scales)
        observation = self.with_history(observation, self.baselines)
        return self.serving.adjust(self.score(observation), observation, self.baselines, self.config.reward_scale)

    def choose(self, scores: Scores, filled: Tensor, method: str | None = None) -> Tensor:
        """The slates to serve, from `served_scores`. `filled` `(batch, slate_size)` says which positions to fill."""
        serving = self.serving
        return serving.choose(scores, filled, check_method(method or serving.optimizer or self.config.slate_optimizer))

    def rank(
        self,
        user: Any,
        candidates: Any,
        slate_size: int,
        *,
        mask: Any = None,
        method: str | None = None,
        time: Any = None,
    ) -> Tensor:
        """Choose a slate for each user, by long-term value or by click chance, as `serving` says.

        Args:
            user: Features `(batch, features)`, a list of texts or ids, or a dict of several inputs by name. A single
                string is a batch of one.
            candidates: Features `(batch, candidates, features)`, a list of lists of texts or ids, or a dict of several
                inputs by name. Rows may differ in their number of candidates.
            slate_size: The number of items to show. Every row needs at least this many candidates.
            mask: `(batch, candidates)`, False for padding.
            method: "exact", "greedy" or "top_k", as in `best_slate`. If None, the `slate_optimizer` that it was trained
                with.
            time: For a ranker with a history, the moment of the request, or of each: a date-time or seconds. If None,
                just after all that it has observed.

        Returns:
            Indices `(batch, slate_size)` into each row's candidates, on the CPU, in the order to show them.
        """
        slate_size = as_slate_size(slate_size)
        if time is not None and not self.config.time_scales:
            raise UsageError('This ranker keeps no history, since its logs had no "time". Leave time out.')
        scores = self.served_scores(read_request(self.config, user, candidates, mask, time))
        filled = scores.mask.new_ones(len(scores.mask), slate_size)
        return self.choose(scores, filled, method).cpu()

    # Saving and loading

    def save_pretrained(self, save_directory: str | Path, is_main_process: bool = True, **options: Any) -> None:
        if options.get("push_to_hub"):  # transformers would send its own files alone
            raise UsageError("save_pretrained cannot push a whole ranker. Save it, and call ranker.push_to_hub.")
        if is_main_process:
            listed = {key: list(vocabulary) for key, vocabulary in self.vocabularies.items()}
            write_json(Path(save_directory) / VOCABULARY_FILE, {"ids": listed}, _VOCABULARY_VERSION)
            self.config.has_baselines = self.baselines is not None
            if self.baselines is not None:
                self.baselines.save(Path(save_directory))
            if len(self.history.time):
                self.history.needed_from(np.inf, self.config.time_scales).save(Path(save_directory))
            (Path(save_directory) / f"{_LOADER}.py").write_text(_LOADER_CODE, encoding="utf-8")
            self.config.auto_map = {"AutoConfig": f"{_LOADER}.RankerConfig", "AutoModel": f"{_LOADER}.Ranker"}
            if self.text is not None and self.text.tokenizer is not None:
                self.text.tokenizer.save_pretrained(save_directory)
        # Trainer loads a checkpoint by the names in memory, not by those that the text model was published with.
        super().save_pretrained(save_directory, is_main_process, **{"save_original_format": False} | options)

    def push_to_hub(self, *args: Any, **options: Any) -> Any:
        """As for any model, but without the history, which says what each user saw and clicked."""
        with overridden(self, history=History.empty()):
            return super().push_to_hub(*args, **options)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """transformers would copy this module into each folder saved from then on."""

    @classmethod
    def from_pretrained(
        cls, name_or_path: str | Path, *args: Any, choice_fn: Callable[..., Any] | None = None, **options: Any
    ) -> Self:
        """Load a saved ranker.

        Args:
            name_or_path: A SlateQ run's folder, or a Hub id.
            *args: For `PreTrainedModel.from_pretrained`.
            choice_fn: The choice model that it was trained with, if any. Code is not saved, so it must be passed again.
            **options: For `PreTrainedModel.from_pretrained`, such as `revision`.

        Returns:
            The ranker, with its vocabularies of ids and its text model's tokenizer.
        """
        hub_options = {name: options[name] for name in options.keys() & _HUB_OPTIONS}
        try:
            vocabularies = read_vocabularies(Path(cached_file(str(name_or_path), VOCABULARY_FILE, **hub_options)))
            ranker = super().from_pretrained(name_or_path, *args, **options)
            if ranker.config.has_baselines:
                ranker.baselines = Baselines.load(Path(cached_file(str(name_or_path), BASELINES_FILE, **hub_options)))
        except OSError as error:
            raise UsageError(
                f'"{name_or_path}" holds no ranker ({str(error).splitlines()[0]}). Pass the output_dir of a SlateQ run.'
            ) from error
        choice_fn = choice_fn or ranker.choice_fn
        if ranker.config.learns_choice == (choice_fn is not None):
            raise UsageError(
                f"{name_or_path} learned its own choice model. Leave out choice_fn."
                if choice_fn
                else f"{name_or_path} was trained with a choice_fn, which is not saved. Pass choice_fn= again."
            )
        ranker.vocabularies, ranker.choice_fn = vocabularies, choice_fn
        history = Path(name_or_path, options.get("subfolder") or "", HISTORY_FILE)
        if ranker.config.time_scales and history.is_file():
            ranker.history = History.load(history)
        elif ranker.config.time_scales:
            logger.warning(
                "%s comes without its history. Give it recent logs: Ranker.observe (--history_file).", name_or_path
            )
        if ranker.text is not None:
            config = ranker.config.backbone_config()
            ranker.text.tokenizer = AutoTokenizer.from_pretrained(name_or_path, config=config, **hub_options)
        ranker.mark_trainable()
        return ranker


def holds_ranker(name: str) -> bool:
    return find_file(name, VOCABULARY_FILE) is not None


def replies_of(name: str) -> dict[str, Any] | None:
    """How a saved ranker draws its samples: empty for a ranker of clicks, and None for any other model."""
    with suppress(OSError):  # loading it will say what is damaged
        return (RankerConfig.from_pretrained(name).replies or {}) if holds_ranker(name) else None
    return None


def number_ids(names: Mapping[str, list[str]]) -> dict[str, dict[str, int]]:
    return {key: {name: number for number, name in enumerate(listed, start=1)} for key, listed in names.items()}


def read_vocabularies(path: Path) -> dict[str, dict[str, int]]:
    return number_ids(read_json(path, _VOCABULARY_VERSION)["ids"])


AutoConfig.register(RankerConfig.model_type, RankerConfig, exist_ok=True)
AutoModel.register(RankerConfig, Ranker, exist_ok=True)
