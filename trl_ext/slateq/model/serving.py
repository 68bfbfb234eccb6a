"""How far a ranker trusts its heads when it serves."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from trl_ext.slateq.model.baselines import Baselines
from trl_ext.slateq.model.observations import Observation
from trl_ext.slateq.model.scores import Scores


@dataclass(frozen=True)
class Serving:
    """The defaults trust both heads wholly, as SlateQ does."""

    baseline: str | None = None
    head_share: float = 1.0  # of the way from the baseline's log-weights to the choice head's
    q_share: float = 1.0  # of the way from "every click is worth the same" to the Q head's values
    optimizer: str | None = None  # in place of the ranker's own
    best_first: bool = False  # and not at the position that seems to be seen most
    has_checked_positions: bool = False  # whether held-out sessions decided that
    reasons: list[str] = field(default_factory=list)

    @property
    def by(self) -> str:
        return "value" if self.q_share else "choice" if self.head_share else str(self.baseline)

    def adjust(self, heads: Scores, observation: Observation, baselines: Baselines | None, reward: float) -> Scores:
        """What to serve by, from what the heads say. `reward` is that of a typical click."""
        scores = heads._replace(
            q_values=self.q_share * heads.q_values + (1 - self.q_share) * reward, null_q=self.q_share * heads.null_q
        )
        if self.baseline is None:
            return scores
        assert baselines is not None
        simple = baselines.rescore(self.baseline, heads, observation)
        size = max(len(heads.position_bias), len(simple.position_bias))
        positions = (each.position_log_weights(size) for each in (simple, heads))
        return scores._replace(
            log_weights=torch.lerp(simple.log_weights, heads.log_weights, self.head_share),
            position_bias=torch.lerp(*positions, self.head_share),  # type: ignore[call-overload]
        )

    def choose(self, scores: Scores, filled: Tensor, method: str) -> Tensor:
        """`Scores.choose`, for the result of `adjust`."""
        if self.best_first:
            scores = scores.with_falling_positions()
        # With equal values all methods agree, and only top-k cannot lose the order to rounding.
        return scores.choose(filled, method if self.q_share else "top_k")
