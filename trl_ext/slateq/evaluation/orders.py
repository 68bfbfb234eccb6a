"""How well an order puts the clicked items first.

Each function takes `keys` `(rows, items)`, highest first and -inf where there is no item, and gives a value for each
row, or NaN where it has none. Equal keys count as shuffled, so the order that items came in earns nothing.
"""

import numpy as np
from scipy.stats import rankdata


def discounts(size: int) -> np.ndarray:
    return 1 / np.log2(np.arange(size) + 2)


def _places(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each item, how many are ahead of it, and how many are ahead or level, itself included."""
    return rankdata(-keys, "min", axis=1).astype(int) - 1, rankdata(-keys, "max", axis=1).astype(int)


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.divide(above, below, out=np.full(len(above), np.nan), where=below > 0)


def auc(keys: np.ndarray, clicks: np.ndarray) -> np.ndarray:
    """The chance that a clicked item is ahead of an unclicked one."""
    clicked, shown = clicks.sum(1), np.isfinite(keys).sum(1)
    pairs = clicked * (shown - clicked)
    lost = (rankdata(-keys, axis=1) * clicks).sum(1) - clicked * (clicked + 1) / 2
    return _ratio(pairs - lost, pairs)


def reciprocal_rank(keys: np.ndarray, clicks: np.ndarray) -> np.ndarray:
    """One over the place of the first click."""
    level = keys == np.where(clicks, keys, -np.inf).max(1, keepdims=True)
    ahead = np.where(level, _places(keys)[0], 0).max(1, keepdims=True)
    step = np.arange(keys.shape[1])
    # The chance of a click at each place among those that are level with the first click, given none before it.
    hazard = ((level & clicks).sum(1, keepdims=True) / (level.sum(1, keepdims=True) - step).clip(min=1)).clip(max=1)
    none_before = np.cumprod(np.column_stack([np.ones(len(keys)), 1 - hazard[:, :-1]]), 1)
    return np.where(clicks.any(1), (none_before * hazard / (ahead + step + 1)).sum(1), np.nan)


def ndcg(keys: np.ndarray, gains: np.ndarray) -> np.ndarray:
    discount = discounts(keys.shape[1])
    (ahead, through), total = _places(keys), np.append(0, discount.cumsum())
    actual = (gains * (total[through] - total[ahead]) / (through - ahead)).sum(1)
    return _ratio(actual, np.sort(gains, 1)[:, ::-1] @ discount)
