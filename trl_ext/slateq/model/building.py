"""A new ranker, shaped to the data that it will learn from."""

import logging
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, cast

import gymnasium as gym
import numpy as np
import torch
from peft import LoraConfig
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    set_seed,
)

from trl_ext.errors import UsageError
from trl_ext.models.classifiers import head_of
from trl_ext.models.loading import load_tokenizer, naming_failure
from trl_ext.models.positions import max_positions
from trl_ext.models.snapshots import snapshot
from trl_ext.slateq.config import SlateQConfig
from trl_ext.slateq.envs.environments import Users, random_slates
from trl_ext.slateq.evaluation.baselines import fit_position_weights
from trl_ext.slateq.learning.sources import stream_seed
from trl_ext.slateq.logs.slate_logs import SlateLogs
from trl_ext.slateq.model.choice import ChoiceFunction
from trl_ext.slateq.model.heads import Standardizer
from trl_ext.slateq.model.observations import (
    CATEGORY_KEYS,
    FEATURE_KEYS,
    ITEM_KEYS,
    LIST_KEYS,
    TEXT_KEYS,
    USER_KEYS,
    Observation,
    as_tokens,
    select_rows,
)
from trl_ext.slateq.model.ranker import VOCABULARY_FILE, Ranker, number_ids
from trl_ext.slateq.model.ranker_config import RankerConfig
from trl_ext.slateq.model.text import encoder_of

logger = logging.getLogger(__name__)

_PROBE_SLATES = 1_000
_SAMPLED_CANDIDATES = 2_000_000  # with their padding
_LARGEST_USER_GAIN = 10.0
_SIMILARITY_SLOPE = 5.0  # until logs give a better one
_COPIED_OPTIONS = (
    *("hidden_size", "head_layers", "null_value", "choice_model", "slate_optimizer"),
    *("freeze_backbone", "pooling", "max_text_length", "text_cache_size"),
)


@dataclass
class Sample:
    """What the network's shape and scales are taken from."""

    observation: Observation
    reward: np.ndarray
    ids: dict[str, list[str]]  # for each input that could be read as ids, those that get an embedding
    position_weights: np.ndarray  # empty if the data does not say where items stood
    has_unshown: bool
    time_scales: list[float]


def sample_logs(logs: SlateLogs, args: SlateQConfig, time_scales: list[float]) -> Sample:
    ids = {}
    for key in logs.observation.keys() & {*USER_KEYS, *ITEM_KEYS} - {*FEATURE_KEYS}:
        counts = Counter(as_tokens(key, logs.of_impressions(key) if key in ITEM_KEYS else logs.observation[key]).flat)
        ids[key] = [name for name, count in counts.items() if count >= args.min_id_count]
    mask = logs.observation["item_mask"]
    has_unshown = bool(mask.lengths.sum() > len(logs.impressions[0]))
    positions = fit_position_weights(logs) if logs.has_positions else np.ones(0)
    observation = select_rows(logs.observation, slice(None, None, -(-np.prod(mask.shape) // _SAMPLED_CANDIDATES)))
    return Sample(observation, logs.reward, ids, positions, has_unshown, time_scales)


def sample_users(users: Users, args: SlateQConfig) -> Sample:
    """A few random slates, the same on every rank. They also find a faulty environment before training starts."""
    seed = stream_seed(args.seed, "probe")
    random = np.random.default_rng(seed)
    users.reset(seed)
    count = -(-min(_PROBE_SLATES, args.learning_starts) // users.count)
    turns = [users.show(random_slates(users.observation, users.slate_size, random)) for _ in range(count)]
    observation = {key: np.concatenate([turn.observation[key] for turn in turns]) for key in users.observation}
    spaces = getattr(users.env.single_observation_space, "spaces", {})
    ids = {key: _declared_ids(key, spaces.get(key)) for key in observation.keys() & {"user_id", "item_ids"}}
    for key in observation.keys() & LIST_KEYS:
        ids[key] = list(dict.fromkeys(as_tokens(key, observation[key]).flat))
    rewards = np.concatenate([turn.reward for turn in turns])
    return Sample(observation, rewards, ids, np.ones(users.slate_size), False, [])


def _declared_ids(key: str, space: gym.Space | None) -> list[str]:
    if isinstance(space, gym.spaces.Discrete):
        return [str(number) for number in range(space.start, space.start + space.n)]
    if isinstance(space, gym.spaces.MultiDiscrete):
        return [str(number) for number in range(space.start.min(), (space.start + space.nvec).max())]
    raise UsageError(f"The environment's {key} has the space {space}. Declare its ids as Discrete or MultiDiscrete.")


def build_ranker(
    backbone: str | Path | PreTrainedModel | None,
    tokenizer: PreTrainedTokenizerBase | None,
    lora: LoraConfig | None,
    choice_fn: ChoiceFunction | None,
    sample: Sample,
    args: SlateQConfig,
) -> Ranker:
    set_seed(args.seed)
    if isinstance(backbone, Path):
        backbone = str(backbone)
    if isinstance(backbone, str) and (Path(backbone) / VOCABULARY_FILE).is_file():
        raise UsageError(
            f'"{backbone}" holds a ranker, not a text model. To go on with its run, pass resume_from_checkpoint; '
            "to train it on other data, pass Ranker.from_pretrained(folder) to SlateQTrainer.",
            option="model_name_or_path",
        )
    observation, rewards = sample.observation, np.abs(sample.reward[sample.reward != 0])
    feature_sizes = {key: observation[key].shape[-1] for key in FEATURE_KEYS if key in observation}
    text_inputs = [key for key in TEXT_KEYS if key in observation] if backbone is not None else []
    vocabularies = number_ids(_ids_to_embed(sample, [*feature_sizes, *text_inputs], args))
    config = RankerConfig(
        feature_sizes=feature_sizes,
        text_inputs=text_inputs,
        category_columns={key: observation[key].shape[-1] for key in CATEGORY_KEYS if key in observation},
        time_scales=sample.time_scales,
        vocabulary_sizes={key: len(vocabulary) + 1 for key, vocabulary in vocabularies.items()},
        reward_scale=args.reward_scale or (float(rewards.mean()) if len(rewards) else 1.0),
        user_gain=1 / max(1 - args.discount, 1 / _LARGEST_USER_GAIN),  # a user's value sums many rewards
        keeps_query_end=True,
        learns_choice=choice_fn is None,
        num_positions=len(sample.position_weights) if args.position_bias and choice_fn is None else 0,
        support_threshold=args.support_threshold if sample.has_unshown else 0.0,
        **{name: getattr(args, name) for name in _COPIED_OPTIONS},
    )
    encoder = None
    if backbone is not None:
        if not text_inputs:
            raise UsageError(
                'A text model was given, and the data has no "query" or "item_texts". Leave the model out.'
            )
        encoder, tokenizer = _load_backbone(backbone, tokenizer, config)
        config.lora = None if lora is None else _plain(lora)
    with naming_failure("adapter for", getattr(backbone, "name_or_path", backbone)):
        ranker = Ranker(config, encoder)
    ranker.vocabularies, ranker.choice_fn = vocabularies, choice_fn
    if ranker.text is not None:
        ranker.text.tokenizer = tokenizer
    for key, standardizer in ranker.standardizers.items():
        rows = observation[key][observation["item_mask"]] if key.startswith("item") else observation[key]
        cast(Standardizer, standardizer).fit(torch.from_numpy(rows))
    if ranker.position_bias is not None:  # start as the position-only model, so that items explain only what it cannot
        untrained_weight = 1.0 if args.choice_model == "logit" else np.log(2)
        ranker.position_bias.data.copy_(torch.from_numpy(np.log(sample.position_weights / untrained_weight)))
    if ranker.choice_head is not None and config.compares_texts:
        ranker.choice_head.start_from_similarity(_SIMILARITY_SLOPE, 0.0)
    return ranker


def _ids_to_embed(sample: Sample, described: list[str], args: SlateQConfig) -> dict[str, list[str]]:
    ids = {key: sample.ids[key] for key in LIST_KEYS if key in sample.ids}
    for side in (USER_KEYS, ITEM_KEYS):
        if args.use_ids == "always" or not set(side) & set(described):
            ids |= {key: sample.ids[key] for key in side if key in sample.ids and key not in described}
    if "item_ids" in ids:
        ids.pop("item_texts", None)  # as an id, a text says no more than the item's own id
    unread = [key for key in (*USER_KEYS, *ITEM_KEYS) if key in sample.observation and key not in [*ids, *described]]
    if not set(ITEM_KEYS) & {*ids, *described}:
        raise UsageError(
            "The candidates are given as texts alone. Pass a text model as model (--model_name_or_path).",
            option="model_name_or_path",
        )
    logger.info(
        "The ranker reads %s.%s",
        ", ".join([*described, *(f"{key} ({len(names)} ids)" for key, names in ids.items())]),
        f" It leaves out {', '.join(unread)}; see use_ids and model_name_or_path." if unread else "",
    )
    return ids


def _load_backbone(
    backbone: str | PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, config: RankerConfig
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    if isinstance(backbone, str):
        with naming_failure("text model", backbone):
            stored = AutoConfig.from_pretrained(backbone)
            scores_pairs = _scores_pairs(" ".join(stored.architectures or ()), stored, config)
            auto_class = AutoModelForSequenceClassification if scores_pairs else AutoModel
            backbone = auto_class.from_pretrained(backbone, dtype=torch.float32)
    else:
        backbone = snapshot(backbone)
    tokenizer = tokenizer or load_tokenizer(backbone.name_or_path)
    config.cross_encoder = _scores_pairs(type(backbone).__name__, backbone.config, config)
    model = backbone if config.cross_encoder else backbone.base_model
    if config.cross_encoder and model.config.pad_token_id is None:  # a causal one finds the last token by it
        model.config.pad_token_id = tokenizer.pad_token_id or 0
    config.backbone = model.config.to_dict() | {"is_encoder_decoder": model.config.is_encoder_decoder}
    limit = min(max_positions(model.config) or tokenizer.model_max_length, tokenizer.model_max_length)
    if config.max_text_length > limit:
        raise UsageError(
            f"max_text_length={config.max_text_length} is more than the text model's {limit}. Lower it.",
            option="max_text_length",
        )
    return model if config.cross_encoder else encoder_of(model), tokenizer


def _scores_pairs(class_name: str, backbone: PreTrainedConfig, config: RankerConfig) -> bool:
    """Whether it is a cross-encoder, and the data has pairs for it."""
    has_one_score = head_of(class_name) == "texts" and backbone.num_labels == 1
    return has_one_score and config.compares_texts and not backbone.is_encoder_decoder


def _plain(lora: LoraConfig) -> dict[str, Any]:
    """The settings that differ from LoRA's defaults, as JSON can hold them."""
    if not isinstance(lora, LoraConfig) or lora.modules_to_save or lora.bias != "none":
        raise UsageError(
            "peft_config must be a LoraConfig with no modules_to_save and no bias. The heads always train."
        )
    defaults = asdict(LoraConfig())
    changed = {name: value for name, value in asdict(lora).items() if value != defaults[name] and name != "task_type"}
    return {name: sorted(value) if isinstance(value, set) else value for name, value in changed.items()} | {"r": lora.r}
