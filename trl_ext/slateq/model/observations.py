"""What a ranker sees of a batch of users and their candidates: one array for each key that the data has.

| key | shape | holds |
|---|---|---|
| `user_features` | (batch, features) | float32 |
| `user_id`, `query` | (batch,) | strings |
| `item_features` | (batch, candidates, features) | float32 |
| `item_ids`, `item_texts` | (batch, candidates) | strings |
| `user_categories`, `item_categories` | like the features | strings |
| `user_clicks` | (batch, 20) | the ids that were clicked last, and "" |
| `time` | (batch,) | seconds, as float64 |
| `item_mask` | (batch, candidates) | False for padding |

A ranker with a history adds `item_history`, like the features, and `item_tree_scores`, like the ids.
"""

import math
from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from trl_ext.errors import UsageError, did_you_mean, name_rows
from trl_ext.slateq.model.ranker_config import RankerConfig

Observation = dict[str, np.ndarray]

USER_KEYS = ("user_features", "user_id", "query", "user_categories", "user_clicks")
ITEM_KEYS = ("item_features", "item_ids", "item_texts", "item_categories")
FEATURE_KEYS = ("user_features", "item_features")
TEXT_KEYS = ("query", "item_texts")
CATEGORY_KEYS = ("user_categories", "item_categories")
LIST_KEYS = (*CATEGORY_KEYS, "user_clicks")  # several names for each user or item
_KEYS = (*USER_KEYS, *ITEM_KEYS, "item_mask", "time")
_LAST_CLICKS = 20


def to_observation(given: Mapping[str, Any]) -> Observation:
    """Check and convert tensors, arrays or lists. Rows with fewer candidates are padded and masked."""
    for key in given.keys() - _KEYS:
        raise UsageError(f'"{key}" is not an input.{did_you_mean(str(key), _KEYS)} The inputs are: {", ".join(_KEYS)}.')
    observation, counts = {}, []
    for key, value in given.items():
        if key in ITEM_KEYS:
            observation[key], lengths = _pad_rows(key, value)
            counts.append(lengths)
        elif key in USER_KEYS:
            observation[key] = _convert(key, last_clicks(value) if key == "user_clicks" else value, leading_axes=1)
        elif key == "time":
            observation[key] = _read_times(value)
    if not counts:
        raise UsageError(f"Nothing describes the candidates. Give one of: {', '.join(ITEM_KEYS)}.")
    if len({len(array) for array in observation.values()}) > 1:
        sizes = ", ".join(f"{key} has {len(array)}" for key, array in observation.items())
        raise UsageError(f"The inputs differ in their number of rows ({sizes}). Give one user for each row.")
    _refuse_rows((np.stack(counts) != counts[0]).any(0), "the item inputs differ in their number of candidates")
    mask = np.arange(counts[0].max()) < counts[0][:, None]
    if given.get("item_mask") is not None:
        own_mask = np.asarray(_from_torch(given["item_mask"]), dtype=bool)
        if own_mask.shape != mask.shape:
            raise UsageError(f"The mask has shape {own_mask.shape}. Pass it as (batch, candidates): {mask.shape}.")
        mask &= own_mask
    if "item_features" in observation and not mask.all():
        observation["item_features"] = np.where(mask[..., None], observation["item_features"], np.float32(0))
    for key in observation.keys() & FEATURE_KEYS:
        finite = np.isfinite(observation[key]).reshape(len(mask), -1).all(1)
        _refuse_rows(~finite, f"{key} holds NaN or infinity. Fill in the missing numbers")
    return observation | {"item_mask": mask}


def tidy_text(text: str) -> str:
    """Spaces that a spreadsheet adds must not make two ids, or two queries, of one."""
    return text.replace("\N{NO-BREAK SPACE}", " ").strip()


@lru_cache(2**16)  # a log then holds each common id once
def tidy_id(name: str) -> str:
    """pandas writes the id 5 as `5.0` in a column that has gaps."""
    name = tidy_text(name)
    return name[:-2] if name.endswith(".0") and name[:-2].isdecimal() else name


@lru_cache(2**16)
def tidy_category(name: str) -> str:
    """A flag is True in Python, true in JSON and TRUE in a spreadsheet."""
    name = tidy_id(name)
    return name.lower() if name.lower() in ("true", "false") else name


def last_clicks(rows: Any) -> list[list[Any]]:
    if any(isinstance(row, str) or not hasattr(row, "__len__") for row in rows):
        raise UsageError("user_clicks has too few axes. Pass a list of item ids for each user.")
    return [([""] * _LAST_CLICKS + list(_from_torch(row)))[-_LAST_CLICKS:] for row in rows]


def to_seconds(moment: Any) -> float:
    """Since 1970, from a number or a date-time, which is in UTC unless it says. Anything else is a ValueError."""
    if isinstance(moment, np.datetime64):
        moment = str(moment)
    if isinstance(moment, str):
        text = tidy_text(moment)
        try:
            moment = float(text)
        except ValueError:
            moment = datetime.fromisoformat(text.replace("/", "-").replace(" UTC", "Z"))
    if isinstance(moment, date):
        moment = moment if isinstance(moment, datetime) else datetime(moment.year, moment.month, moment.day)
        return float(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())
    if not isinstance(moment, int | float | np.number) or isinstance(moment, bool) or not math.isfinite(moment):
        raise ValueError(f"{moment!r:.40} is no time")
    return float(moment)


def _read_times(moments: Any) -> np.ndarray:
    try:
        return np.array([to_seconds(each) for each in (moments.tolist() if torch.is_tensor(moments) else moments)])
    except (TypeError, ValueError) as error:
        raise UsageError(f"time cannot be read ({error}). Pass a date-time, or seconds, for each user.") from error


def number_names(names: np.ndarray) -> tuple[list[Any], np.ndarray]:
    """The distinct names in the order of their first use, and the place of each name among them, in its shape."""
    flat = names.ravel().tolist()
    numbers = {name: number for number, name in enumerate(dict.fromkeys(flat))}
    return list(numbers), np.fromiter(map(numbers.__getitem__, flat), np.int32, len(flat)).reshape(names.shape)


def as_tokens(key: str, names: np.ndarray) -> np.ndarray:
    """What a vocabulary lists. Two columns may both have a category "1", so each is marked with its column."""
    if key not in CATEGORY_KEYS:
        return names
    return np.array([f"{column}:" for column in range(names.shape[-1])], object) + names


def select_rows(observation: Observation, rows: np.ndarray | slice) -> Observation:
    return {key: array[rows] for key, array in observation.items()}


def select_items(observation: Observation, slate: np.ndarray) -> Observation:
    """Keep only the candidates that `slate` `(batch, slate_size)` points at; -1 is an empty position."""
    rows = np.arange(len(slate))[:, None]
    selected = {key: array[rows, slate] if key.startswith("item") else array for key, array in observation.items()}
    return selected | {"item_mask": slate >= 0}


def _refuse_rows(faulty: np.ndarray, fault: str) -> None:
    if faulty.any():
        raise UsageError(f"In {name_rows(np.flatnonzero(faulty).tolist())}, {fault}.")


def _from_torch(value: Any) -> Any:
    if isinstance(value, list | tuple) and value and torch.is_tensor(value[0]):  # NumPy reads none from a GPU
        return [_from_torch(each) for each in value]
    if not torch.is_tensor(value):
        return value
    return (value.float() if value.is_floating_point() else value).numpy(force=True)


def _convert(key: str, value: Any, leading_axes: int) -> np.ndarray:
    is_features = key in FEATURE_KEYS
    value = _from_torch(value)
    try:
        with np.errstate(over="ignore"):  # too large for float32 becomes infinity, which is refused with its row
            array = np.asarray(value, dtype=np.float32 if is_features else object)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{key} must hold numbers, equally many for each ({error}).") from error
    if array.ndim != leading_axes + (is_features or key in LIST_KEYS):
        axes = ["batch", *["candidates"] * (key in ITEM_KEYS), *["features"] * is_features]
        axes += ["columns"] * (key in LIST_KEYS)
        how = "many" if array.ndim > leading_axes else "few"
        raise UsageError(f"{key} has too {how} axes. Pass ({', '.join(axes)}).")
    if is_features or (kinds := set(map(type, array.flat))) <= {str}:
        return array
    if not all(issubclass(kind, str | int | np.integer | np.bool) for kind in kinds):
        raise UsageError(f"{key} holds {', '.join(sorted(kind.__name__ for kind in kinds))}. Pass strings or integers.")
    return np.frompyfunc(str, 1, 1)(array)


def _pad_rows(key: str, value: Any) -> tuple[np.ndarray, np.ndarray]:
    value = _from_torch(value)
    if not isinstance(value, Sequence | np.ndarray) or not len(value):
        raise UsageError(f"{key} has no rows. Pass the candidates of at least one user.")
    if isinstance(value, np.ndarray) and (value.dtype != object or value.ndim > 1):
        array = _convert(key, value, leading_axes=2)
        lengths = np.full(len(array), array.shape[1])
        _refuse_rows(lengths == 0, "there is no candidate")
        return array, lengths
    _refuse_rows(np.array([isinstance(row, str) or not hasattr(row, "__len__") for row in value]), f"{key} is no list")
    lengths = np.array([len(row) for row in value])
    _refuse_rows(lengths == 0, "there is no candidate")
    rows = [_convert(key, row, leading_axes=1) for row in value]
    _refuse_rows(np.array([row.shape[1:] != rows[0].shape[1:] for row in rows]), f"{key} has another width than row 0")
    padded = np.full((len(rows), lengths.max(), *rows[0].shape[1:]), 0 if key in FEATURE_KEYS else "", rows[0].dtype)
    padded[np.arange(lengths.max()) < lengths[:, None]] = np.concatenate(rows)
    return padded, lengths


def read_request(config: RankerConfig, user: Any, candidates: Any, mask: Any, time: Any = None) -> Observation:
    """The arguments of `Ranker.rank`, matched to the inputs that a ranker was trained with."""
    if isinstance(user, str):  # one query and its candidates
        user = [user]
        if isinstance(candidates, list | tuple) and all(isinstance(item, str | int) for item in candidates):
            candidates = [candidates]
    named = _name_inputs(config, user, USER_KEYS) | _name_inputs(config, candidates, ITEM_KEYS)
    observation = to_observation(named if mask is None else named | {"item_mask": mask})
    if time is not None:
        count, times = len(observation["item_mask"]), _read_times(time if np.ndim(time) else [time])
        if len(times) not in (1, count):
            raise UsageError(f"time has {len(times)} entries for {count} users. Pass one, or one for each.")
        observation["time"] = np.broadcast_to(times, count)
    for key in observation.keys() & {"user_id", "query", "item_ids", *LIST_KEYS}:  # as the logs were read
        tidy = tidy_text if key == "query" else tidy_category if key in CATEGORY_KEYS else tidy_id
        observation[key] = np.vectorize(tidy, otypes=[object])(observation[key])
    return observation


def _name_inputs(config: RankerConfig, value: Any, side: tuple[str, ...]) -> dict[str, Any]:
    """A bare value is the one input that its side cannot do without."""
    if isinstance(value, Mapping):
        return dict(value)
    keys = [key for key in config.inputs if key in side]
    if value is None or not keys:
        return {}
    needed = [key for key in keys if key not in config.vocabulary_sizes or key in LIST_KEYS] or keys
    if len(needed) > 1 or needed[0] in LIST_KEYS:  # a bare list is far more likely to hold ids
        example = ", ".join(f'"{key}": …' for key in needed)
        raise UsageError(f"This ranker reads {' and '.join(needed)}. Pass them by name: {{{example}}}.")
    return {needed[0]: value}
