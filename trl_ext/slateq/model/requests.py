"""The arguments of `Ranker.rank`, matched to the inputs that a ranker was trained with."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trl_ext.errors import UsageError
from trl_ext.slateq.model.observations import ITEM_KEYS, USER_KEYS, Observation, tidy_id, tidy_text, to_observation
from trl_ext.slateq.model.ranker_config import RankerConfig


def read_request(config: RankerConfig, user: Any, candidates: Any, mask: Any) -> Observation:
    if isinstance(user, str):  # one query and its candidates
        user = [user]
        if isinstance(candidates, list | tuple) and all(isinstance(item, str | int) for item in candidates):
            candidates = [candidates]
    named = _name_inputs(config, user, USER_KEYS) | _name_inputs(config, candidates, ITEM_KEYS)
    observation = to_observation(named if mask is None else named | {"item_mask": mask})
    for key in observation.keys() & {"user_id", "query", "item_ids"}:  # as the logs were read
        observation[key] = np.vectorize(tidy_text if key == "query" else tidy_id, otypes=[object])(observation[key])
    return observation


def _name_inputs(config: RankerConfig, value: Any, side: tuple[str, ...]) -> dict[str, Any]:
    """A bare value is the one input that its side cannot do without."""
    if isinstance(value, Mapping):
        return dict(value)
    keys = [key for key in config.inputs if key in side]
    if value is None or not keys:
        return {}
    needed = [key for key in keys if key not in config.vocabulary_sizes] or keys
    if len(needed) > 1:
        example = ", ".join(f'"{key}": …' for key in needed)
        raise UsageError(f"This ranker reads {' and '.join(needed)}. Pass them by name: {{{example}}}.")
    return {needed[0]: value}
