"""Boosted trees (LightGBM) as a choice model, for logs with times."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from trl_ext.slateq.model.observations import FEATURE_KEYS, Observation

_WIDEST_FEATURES = 64  # a text's embedding would slow the trees, and teach them little
_CLICKS_FOR_A_TREE, _FEWEST_TREES, _MOST_TREES = 60, 20, 300
_SETTINGS = {
    "learning_rate": 0.07,
    "feature_fraction": 0.35,
    "min_data_in_leaf": 100,
    "lambda_l2": 20,
    "max_bin": 63,
    "feature_pre_filter": False,  # else a very small log is left with no feature, which is an error
    "num_threads": 1,  # so that every rank grows the same trees
    "force_col_wise": True,
    "verbose": -1,
}


def tree_inputs(observation: Observation, history: np.ndarray, inputs: list[str], codes: Observation) -> np.ndarray:
    """A row for each candidate. Its first columns are the categories, as `codes` numbers them."""
    mask = observation["item_mask"]
    row = mask.nonzero()[0]
    features = {key: observation[key] for key in FEATURE_KEYS if key in inputs}
    narrow = {key: array for key, array in features.items() if array.shape[-1] <= _WIDEST_FEATURES}
    parts = [array[mask] if key.startswith("item") else array[row] for key, array in (codes | narrow).items()]
    if "user_clicks" in inputs:
        parts.append((observation["user_clicks"][row] == observation["item_ids"][mask][:, None]).any(1, keepdims=True))
    return np.hstack([*parts, history], dtype=np.float32)


def grow_trees(
    inputs: np.ndarray, num_categories: int, shares: np.ndarray, chances: Callable[[np.ndarray], np.ndarray]
) -> str:
    """Trees whose scores make each impression's `chances` like its share of the clicks, in LightGBM's text format."""
    import lightgbm

    def derivatives(scores: np.ndarray, _: Any) -> tuple[np.ndarray, np.ndarray]:
        chance = chances(scores)
        return chance - shares, chance * (1 - chance)

    data = lightgbm.Dataset(inputs, shares, categorical_feature=list(range(num_categories)))
    count = int(np.clip(shares.sum() / _CLICKS_FOR_A_TREE, _FEWEST_TREES, _MOST_TREES))
    return str(lightgbm.train(_SETTINGS | {"objective": derivatives}, data, count).model_to_string())


def tree_scores(trees: str, inputs: np.ndarray) -> np.ndarray:
    return np.asarray(_parsed(trees).predict(inputs, num_threads=1), np.float32)


@lru_cache(4)
def _parsed(trees: str) -> Any:
    import lightgbm  # rankers without times start without it

    return lightgbm.Booster(model_str=trees)
