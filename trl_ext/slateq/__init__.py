"""SlateQ: rankers that choose the slate with the best long-term value. See docs/slateq.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trl_ext.slateq.model.ranker import Ranker
from trl_ext.slateq.model.ranker_config import RankerConfig
from trl_ext.slateq.slates import best_slate

if TYPE_CHECKING:
    from trl_ext.slateq.config import SlateQConfig as SlateQConfig
    from trl_ext.slateq.envs.simulator import InterestEvolution as InterestEvolution
    from trl_ext.slateq.logs.reading import read_logs as read_logs
    from trl_ext.slateq.replies.config import RerankConfig as RerankConfig
    from trl_ext.slateq.replies.reranker import Reranker as Reranker
    from trl_ext.slateq.replies.reward import RankerReward as RankerReward
    from trl_ext.slateq.replies.trainer import RerankTrainer as RerankTrainer
    from trl_ext.slateq.trainer import SlateQTrainer as SlateQTrainer

# Loaded on first use, so that a process that only serves imports no trainer and no simulator.
_HOMES = {
    "InterestEvolution": "envs.simulator",
    "RankerReward": "replies.reward",
    "RerankConfig": "replies.config",
    "RerankTrainer": "replies.trainer",
    "Reranker": "replies.reranker",
    "SlateQConfig": "config",
    "SlateQTrainer": "trainer",
    "read_logs": "logs.reading",
}
__all__ = ["Ranker", "RankerConfig", "best_slate", *_HOMES]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
