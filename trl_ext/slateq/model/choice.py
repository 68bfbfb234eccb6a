"""Choice models: from the scores of a head, or of the user's own function, to the logarithms of weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trl_ext.errors import UsageError, name_rows
from trl_ext.slateq.model.observations import Observation

# From an observation to the scores of its candidates `(batch, candidates)` and of no click `(batch,)`.
ChoiceFunction = Callable[[Observation], tuple[Any, Any]]

_SMALLEST_WEIGHT = 1e-20  # a click on an item of weight 0 must not make the likelihood infinite


def log_weights_of(scores: Tensor, choice_model: str) -> Tensor:
    """For a learned head, against a no-click weight of 1. A proportional weight is its score, kept above zero."""
    if choice_model == "logit":
        return scores
    return torch.where(scores < -15, scores, torch.nn.functional.softplus(scores.clamp(min=-15)).log())


def supplied_log_weights(
    choice_fn: ChoiceFunction | None, observation: Observation, choice_model: str
) -> tuple[Tensor, Tensor]:
    """For the user's function. Its scores are logits, or with `proportional` the weights themselves."""
    if choice_fn is None:
        raise UsageError("This ranker has no choice head. Pass choice_fn= to Ranker.from_pretrained.")
    mask = torch.from_numpy(observation["item_mask"])
    wanted = f"Return the candidates' scores {tuple(mask.shape)} and the no-click scores ({len(mask)},)."
    answer = choice_fn(observation)
    try:
        scores, null_score = (torch.as_tensor(part, dtype=torch.float32).detach().cpu() for part in answer)
        null_score = null_score.expand(len(mask))
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"choice_fn returned {answer!r:.60}. {wanted}") from error
    if scores.shape != mask.shape:
        raise UsageError(f"choice_fn returned scores of shape {tuple(scores.shape)}. {wanted}")
    both = torch.cat([scores.where(mask, 0.0), null_score[:, None]], -1)
    is_proportional = choice_model == "proportional"
    faulty = (~both.isfinite() | (is_proportional & (both < 0))).any(-1)
    if faulty.any():
        raise UsageError(
            f"choice_fn gave {name_rows(faulty.nonzero()[:, 0].tolist())} a score that is not finite"
            + (', or is negative. Shift the scores, or use choice_model="logit".' if is_proportional else ".")
        )
    both = both.clamp(min=_SMALLEST_WEIGHT).log() if is_proportional else both
    return both[:, :-1], both[:, -1]
