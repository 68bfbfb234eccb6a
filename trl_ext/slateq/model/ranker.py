"""The ranker as it is served and stored: its network, with the history and the baselines of its logs."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import Tensor
from transformers import AutoConfig, AutoModel, AutoTokenizer, PreTrainedModel
from transformers.utils import cached_file

from trl_ext.data.stored import read_json, write_json
from trl_ext.errors import UsageError
from trl_ext.models.files import find_file
from trl_ext.options.fields import overridden
from trl_ext.slateq.model.baselines import BASELINES_FILE, Baselines
from trl_ext.slateq.model.choice import ChoiceFunction
from trl_ext.slateq.model.history import HISTORY_FILE, SUMMARY_SIZE, History
from trl_ext.slateq.model.network import Network
from trl_ext.slateq.model.observations import CATEGORY_KEYS, Observation, read_request
from trl_ext.slateq.model.ranker_config import RankerConfig
from trl_ext.slateq.model.scores import Scores
from trl_ext.slateq.model.serving import Serving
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


class Ranker(Network):
    """Chooses slates. `SlateQTrainer` or `RerankTrainer` builds one, and `from_pretrained` loads a saved one.

    Args:
        config: The inputs that it reads, and the shape of the network.
        encoder: The text model, if `config` has one. If None, it is built with random weights.
    """

    def __init__(self, config: RankerConfig, encoder: PreTrainedModel | None = None) -> None:
        super().__init__(config, encoder)
        self.baselines: Baselines | None = None
        self.history = History.empty()

    @property
    def serving(self) -> Serving:
        """What `rank` goes by, and why."""
        return Serving(**self.config.serving)

    def tree_inputs(self, observation: Observation) -> tuple[np.ndarray, np.ndarray]:
        """What the trees read of each candidate, and the history's part of that."""
        history = self.history.features(observation, self.config.time_scales)
        codes = {key: self._numbered(observation, key) for key in CATEGORY_KEYS if key in self.vocabularies}
        return tree_inputs(observation, history, self.config.inputs, codes), history

    def with_history(self, observation: Observation, baselines: Baselines | None) -> Observation:
        """With what was known of each candidate at its row's time, and what the trees of `baselines` make of it."""
        if not self.config.time_scales:
            return observation
        self.check_inputs(observation)
        mask, (inputs, history) = observation["item_mask"], self.tree_inputs(observation)
        summary, scores = np.zeros((*mask.shape, SUMMARY_SIZE), np.float32), np.zeros(mask.shape, np.float32)
        summary[mask] = history[:, :SUMMARY_SIZE]
        if baselines and baselines.trees:
            scores[mask] = tree_scores(baselines.trees, inputs)
        return observation | {"item_history": summary, "item_tree_scores": scores}

    def observe(self, logs: Any) -> None:
        """Add newer logs to the ranker's history, without training.

        It forgets the rows that no request from the start of `logs` on would read, so give logs in order of time.

        Args:
            logs: Logs with a `time` column, as a path, a `datasets.Dataset` or the result of `read_logs`.
        """
        from trl_ext.slateq.logs.reading import as_logs  # a process that only ranks reads no tables

        self._require_history("Train it on logs with that column.")
        newer = as_logs(logs, self.config.log_columns).without_repeats().history()
        self.history.require_same_unit(newer.time.max())
        newer.refuse_stray_times(self.config.time_scales)
        self.history = self.history.needed_from(newer.time.min(), self.config.time_scales).merged(newer)

    def _require_history(self, way_out: str) -> None:
        if not self.config.time_scales:
            raise UsageError(f'This ranker keeps no history, since its logs had no "time". {way_out}')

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
        """Choose a slate for each user.

        Args:
            user: Features `(batch, features)`, a list of texts or ids, a single text, or a dict of inputs by name.
            candidates: Features `(batch, candidates, features)`, lists of texts or ids, or a dict of inputs by name.
                Rows may differ in length.
            slate_size: The number of items to show. Every row needs that many candidates.
            mask: `(batch, candidates)`, False for padding.
            method: As in `best_slate`. By default, the run's `slate_optimizer`.
            time: The date-time or seconds of the request, or of each. By default, just after the ranker's history.

        Returns:
            Indices `(batch, slate_size)` into each row's candidates, on the CPU, in the order to show them.
        """
        slate_size = as_slate_size(slate_size)
        if time is not None:
            self._require_history("Leave time out.")
        scores = self.served_scores(read_request(self.config, user, candidates, mask, time))
        filled = scores.mask.new_ones(len(scores.mask), slate_size)
        return self.choose(scores, filled, method).cpu()

    # Saving and loading

    def save_pretrained(self, save_directory: str | Path, is_main_process: bool = True, **options: Any) -> None:
        if options.get("push_to_hub"):  # transformers would send its own files alone
            raise UsageError("save_pretrained cannot push a whole ranker. Save it, and call ranker.push_to_hub.")
        if is_main_process:
            folder = Path(save_directory)
            listed = {key: list(vocabulary) for key, vocabulary in self.vocabularies.items()}
            write_json(folder / VOCABULARY_FILE, {"ids": listed}, _VOCABULARY_VERSION)
            self.config.has_baselines = self.baselines is not None
            if self.baselines is not None:
                self.baselines.save(folder)
            if len(self.history.time):
                self.history.needed_from(np.inf, self.config.time_scales).save(folder)
            (folder / f"{_LOADER}.py").write_text(_LOADER_CODE, encoding="utf-8")
            self.config.auto_map = {"AutoConfig": f"{_LOADER}.RankerConfig", "AutoModel": f"{_LOADER}.Ranker"}
            if self.tokenizer is not None:
                self.tokenizer.save_pretrained(folder)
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
        cls, name_or_path: str | Path, *args: Any, choice_fn: ChoiceFunction | None = None, **options: Any
    ) -> Self:
        """Load a saved ranker.

        Args:
            name_or_path: A SlateQ run's folder, or a Hub id.
            *args: For `PreTrainedModel.from_pretrained`.
            choice_fn: The choice model that it was trained with, if any, since code is not saved.
            **options: For `PreTrainedModel.from_pretrained`, such as `revision`.

        Returns:
            The ranker.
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
