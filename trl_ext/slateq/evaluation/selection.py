"""Choosing what a ranker serves. The simpler way stays, unless the other is ahead beyond chance."""

from dataclasses import replace

import numpy as np
from scipy.optimize import isotonic_regression

from trl_ext.evaluation.intervals import Interval, grouped_mean
from trl_ext.slateq.evaluation.orders import auc
from trl_ext.slateq.evaluation.scored_logs import BY_CHOICE, ScoredLogs
from trl_ext.slateq.model.baselines import CLICK_MODELS
from trl_ext.slateq.model.serving import Serving

_SHARES = (0.25, 0.5, 1.0)
_ROUNDING = 1e-6
_MARGINS = 1.5  # of a 95% interval, so about three standard errors: several ways are tried, and one may be lucky
_NOT_HELD_OUT = (
    "The logs are too few to hold sessions out, so this was judged on the training rows, which flatter the heads."
)


def select_serving(scored: ScoredLogs, is_held_out: bool, tries_value: bool) -> Serving:
    """Without `is_held_out` the logs are the few that were trained on, and any lead counts."""
    serving = _select_choice(scored, is_held_out)
    scores = scored.served(serving)
    evened = isotonic_regression(scores.position_bias.numpy(), increasing=False).x.tolist()
    falling = scores._replace(position_bias=scores.position_bias.new_tensor(evened))
    if _is_clear(_gain(scored, scored.likelihoods(scores), scored.likelihoods(falling))):
        reason = "The best item goes to the position that is seen most, which is not always the earliest."
        serving = replace(serving, best_first=False, reasons=[*serving.reasons, reason])
    if tries_value:
        serving = _select_value(scored, serving, is_held_out)
    return serving if is_held_out else replace(serving, reasons=[*serving.reasons, _NOT_HELD_OUT])


def _gain(scored: ScoredLogs, values: np.ndarray, others: np.ndarray) -> Interval:
    return grouped_mean(values - others, scored.logs.session)


def _is_clear(gain: Interval) -> bool:
    return gain.mean - _MARGINS * (gain.mean - gain.low) > _ROUNDING


def _winner(gains: list[Interval], is_held_out: bool) -> tuple[int, bool]:
    """The largest of the gains that count, or else of all; and whether it counts."""
    counts = [_is_clear(gain) if is_held_out else gain.mean > _ROUNDING for gain in gains]
    best = max(range(len(gains)), key=lambda place: (counts[place], np.nan_to_num(gains[place].mean, nan=-np.inf)))
    return best, counts[best]


def _select_choice(scored: ScoredLogs, is_held_out: bool) -> Serving:
    """The baseline with the best AUC, or what explains the clicks better than it once positions are allowed for."""
    ranker, logs = scored.ranker, scored.logs
    assert scored.baselines is not None
    # Whether any clicked item has a rival in its slate. If none has, a count of clicks mostly counts showings.
    compares = bool((logs.clicks.any(1) & (scored.shown & ~logs.clicks).any(1)).any())
    has_ids = "item_ids" in ranker.vocabularies or bool(ranker.config.time_scales)  # else requests may have none
    applies = {"popularity": has_ids, "most_clicked": has_ids and compares}
    names = [name for name in scored.baselines.models if applies.get(name, True)]
    if ranker.choice_head is None or not names:
        return BY_CHOICE

    def likelihoods(serving: Serving) -> np.ndarray:
        return scored.likelihoods(scored.served(serving), given_a_click=compares)

    def quality(serving: Serving) -> float:
        values = auc(scored.keys(serving, scored.served(serving)), logs.clicks) if compares else likelihoods(serving)
        return float(np.nanmean(values))

    baselines = [replace(BY_CHOICE, baseline=name, head_share=0.0) for name in names]
    simple = max(baselines, key=quality)
    rivals = [replace(simple, head_share=share) for share in _SHARES] + [each for each in baselines if each != simple]
    to_beat = likelihoods(simple)
    gains = [_gain(scored, likelihoods(rival), to_beat) for rival in rivals]
    best, wins = _winner(gains, is_held_out)
    rival, words = rivals[best], CLICK_MODELS[str(simple.baseline)]
    measured = f"log-likelihood {gains[best].in_words('+.2g')}"
    if not wins:
        reason = f"Click chances come from {words}: the choice head did not clearly beat it, at best by {measured}."
        return replace(simple, reasons=[reason])
    source = f"{rival.head_share:.0%} from the choice head"
    if not rival.head_share:
        source = f"from {CLICK_MODELS[str(rival.baseline)]}"
    reason = f"Click chances come {source}, which beat {words} by {measured}."
    return replace(rival, baseline=None if rival.head_share == 1 else rival.baseline, reasons=[reason])


def _select_value(scored: ScoredLogs, by_choice: Serving, is_held_out: bool) -> Serving:
    """As much of Q as orders the items best by their long-term worth."""
    rivals = [replace(by_choice, q_share=share) for share in reversed(_SHARES)]
    # Logs that dropped the slates without a click make the exact method shun likely clicks. Top-k does not.
    if scored.logs.clicks.any(1).all() and scored.ranker.config.slate_optimizer == "exact":
        rivals.append(replace(by_choice, q_share=1.0, optimizer="top_k"))
    to_beat, *others = (scored.long_term_dcg(each, scored.served(each)) for each in (by_choice, *rivals))
    gains = [_gain(scored, values, to_beat) for values in others]
    best, wins = _winner(gains, is_held_out)
    rival, measured = rivals[best], f"long-term DCG {gains[best].in_words('+.2g')}"
    if not wins:
        reason = f"Q is left out: it did not clearly beat the order of click chances, at best by {measured}."
        return replace(by_choice, reasons=[*by_choice.reasons, reason])
    method = f", with the optimizer {rival.optimizer}" if rival.optimizer else ""
    reason = f"Q counts {rival.q_share:.0%}{method}, which beat the order of click chances by {measured}."
    return replace(rival, reasons=[*by_choice.reasons, reason])
