"""Simple click models of the training logs. A ranker keeps them, to be compared with and to fall back on."""

from dataclasses import asdict, dataclass
from functools import lru_cache
from hashlib import blake2b
from pathlib import Path
from typing import Self

import numpy as np
import torch

from trl_ext.data.stored import read_json, write_json
from trl_ext.slateq.model.history import RECENT_RATE
from trl_ext.slateq.model.observations import Observation
from trl_ext.slateq.model.scores import Scores

BASELINES_FILE = "baselines.json"
BASELINES = {
    "popularity": "popularity",
    "most_clicked": "the most clicked",
    "linear": "a linear model",
    "untrained": "the text model's own score",
    "recent": "the recent click rate",
}
CLICK_MODELS = BASELINES | {"trees": "boosted trees"}  # these are the ranker's own, and no rival
PRIOR_CLICKS = 1.0
_VERSION = 2


@lru_cache(2**16)
def digest(item_id: str) -> str:
    """An id may be the item's whole text, which a saved ranker must not give away."""
    return blake2b(item_id.encode(errors="surrogatepass"), digest_size=8).hexdigest()


def click_signal(name: str, clicks: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """`(..., 1)`. Popularity is an item's clicks over those that its positions would get; most_clicked only counts."""
    return np.log((clicks + PRIOR_CLICKS) / (expected + PRIOR_CLICKS if name == "popularity" else 1))[..., None]


@dataclass
class ClickModel:
    """An item's log-weight is linear in its signals."""

    slopes: list[float]
    intercept: float
    position_bias: list[float]


@dataclass
class Baselines:
    position_weights: list[float]  # of the model that knows nothing else
    counts: dict[str, list[float]]  # for the digest of each id, its clicks and those that its positions would get
    models: dict[str, ClickModel]
    trees: str | None = None

    def rescore(self, name: str, scores: Scores, observation: Observation) -> Scores:
        """`scores` with the choice model `name` in place of the ranker's."""
        model = self.models[name]
        log_weights = self._signals(name, scores, observation) @ np.array(model.slopes) + model.intercept
        return scores._replace(
            log_weights=torch.from_numpy(log_weights).to(scores.log_weights),
            null_log_weight=torch.zeros_like(scores.null_log_weight),
            position_bias=scores.position_bias.new_tensor(model.position_bias),
        )

    def _signals(self, name: str, scores: Scores, observation: Observation) -> np.ndarray:
        if name == "linear":
            return observation["item_features"]
        if name == "recent":
            return observation["item_history"][..., [RECENT_RATE]]
        if name == "trees":
            return observation["item_tree_scores"][..., None]
        if name == "untrained":
            assert scores.similarity is not None
            return scores.similarity.numpy(force=True)[..., None]
        counts = np.zeros((*scores.mask.shape, 2))
        if "item_ids" in observation:
            mask = observation["item_mask"]
            counts[mask] = [self.counts.get(digest(each), (0.0, 0.0)) for each in observation["item_ids"][mask]]
        return click_signal(name, counts[..., 0], counts[..., 1])

    def save(self, folder: Path) -> None:
        models = {name: asdict(model) for name, model in self.models.items()}
        write_json(folder / BASELINES_FILE, vars(self) | {"models": models}, _VERSION)

    @classmethod
    def load(cls, path: Path) -> Self:
        stored = read_json(path, _VERSION)
        models = {name: ClickModel(**model) for name, model in stored["models"].items()}
        return cls(stored["position_weights"], stored["counts"], models, stored.get("trees"))
