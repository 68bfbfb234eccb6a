"""Logs with all that a ranker's heads say of them, on which ways of serving are compared without scoring again."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from trl_ext.evaluation.intervals import grouped_mean
from trl_ext.slateq.evaluation.orders import discounts
from trl_ext.slateq.learning.losses import choice_log_likelihood, outcome_shares
from trl_ext.slateq.logs.slate_logs import SlateLogs
from trl_ext.slateq.model.baselines import Baselines
from trl_ext.slateq.model.observations import select_rows
from trl_ext.slateq.model.ranker import Ranker
from trl_ext.slateq.model.scores import Scores
from trl_ext.slateq.model.serving import Serving

BY_CHOICE = Serving(q_share=0.0, best_first=True, has_checked_positions=True)


class ScoredLogs:
    """Its tensors are on the CPU. `baselines` are those to serve with, and must not have been fitted on `logs`."""

    def __init__(self, ranker: Ranker, logs: SlateLogs, baselines: Baselines | None, batch_size: int) -> None:
        self.ranker, self.logs, self.baselines = ranker, logs.padded(), baselines
        self.shown, self._slate = self.logs.slate >= 0, torch.from_numpy(self.logs.slate)
        observation = self.logs.observation
        seen = [ranker.with_history(select_rows(observation, rows), baselines) for rows in logs.blocks(batch_size)]
        self.heads = Scores.join(list(map(ranker.score, seen)))
        if ranker.config.time_scales:
            for key in ("item_history", "item_tree_scores"):
                observation[key] = np.concatenate([each[key] for each in seen])

    def served(self, serving: Serving) -> Scores:
        return serving.adjust(self.heads, self.logs.observation, self.baselines, self.ranker.config.reward_scale)

    def _choose(self, serving: Serving, scores: Scores, filled: Tensor) -> Tensor:
        return serving.choose(scores, filled, serving.optimizer or self.ranker.config.slate_optimizer)

    def slates(self, serving: Serving, scores: Scores) -> np.ndarray:
        """The ranker's own slates, from all candidates, of the sizes that were logged."""
        filled = torch.from_numpy(self.shown)
        if self.logs.has_lone_impressions:  # the rest of the slate was shown too
            filled = torch.arange(filled.shape[1]) < scores.mask.sum(1, keepdim=True)
        # Shuffled, since equal items keep their order, and logs often list first what they showed.
        order = torch.from_numpy(np.random.default_rng(0).permutation(scores.mask.shape[1]))
        slate = self._choose(serving, scores.of_items(order.expand(len(filled), -1)), filled)
        return order[slate.clamp(0, len(order) - 1)].where(slate >= 0, -1).numpy()

    def keys(self, serving: Serving, scores: Scores) -> np.ndarray:
        """The order in which the shown items would be served, highest first, and -inf at an empty position."""
        scores = scores.of_items(self._slate)
        keys = scores.log_weights.double()
        if serving.q_share:
            filled = torch.arange(keys.shape[1]) < scores.mask.sum(1, keepdim=True)
            trusted = scores._replace(supported=torch.ones_like(scores.mask))
            if serving.has_checked_positions:  # the position that is seen most then counts as the first
                trusted = trusted.with_falling_positions()
            order = self._choose(serving, trusted, filled)
            ordered = scores.of_items(order)
            differs = (ordered.q_values.diff() != 0) | (ordered.log_weights.diff() != 0)
            places = torch.nn.functional.pad(differs.cumsum(1), (1, 0)).double()
            keys = torch.zeros_like(keys).scatter_add_(1, order.clamp(min=0), -places * filled)
        return np.where(self.shown, keys.numpy(), -np.inf)

    def likelihoods(self, scores: Scores, given_a_click: bool = False) -> np.ndarray:
        """The log-probability of each row's clicks. `given_a_click` asks only which item it was: NaN without one."""
        placed = scores.of_items(self._slate).log_weights + scores.position_log_weights(self.shown.shape[1])
        null = scores.null_log_weight - (torch.inf if given_a_click else 0)
        shares = outcome_shares(torch.from_numpy(self.logs.clicks))
        values = choice_log_likelihood(placed.double(), null.double(), self._slate >= 0, shares).numpy()
        return np.where(np.isfinite(values), values, np.nan)

    def long_term_dcg(self, serving: Serving, scores: Scores) -> np.ndarray:
        """For each row, the worth of the logged items, discounted by their places in the ranker's own slate.

        Worth counts from its mean, so that nothing is earned by choosing what the logging policy shows often.
        """
        slates = self.slates(replace(serving, best_first=True), scores)
        discount = np.zeros((len(self.logs), scores.mask.shape[1] + 1))  # the last column takes the empty positions
        np.put_along_axis(discount, slates, discounts(self.shown.shape[1]), 1)
        centred = (self._worth - self._worth[self.shown].mean()) * self.shown
        return (centred * np.take_along_axis(discount, self.logs.slate, 1)).sum(1)

    @cached_property
    def _worth(self) -> np.ndarray:
        """Each impression's reward, and for a click how much more followed it than follows no click."""
        logs, heads, ahead = self.logs, self.heads, self.ranker.config.lookahead
        if not ahead or not ahead["discount"] or (logs.next_row < 0).all():
            return logs.rewards
        following = logs.slate if ahead["target"] == "sarsa" else self.slates(Serving(), heads)
        value = heads.value(torch.from_numpy(following)).numpy()
        last, gains, discount = logs.look_ahead(np.arange(len(logs)), ahead["n_step"], ahead["discount"])
        has_next, clicked = logs.next_row[last] >= 0, logs.clicks.any(1)
        # Logs in which every slate has a click teach no value of no click, so the items' mean stands in for it.
        usual = (heads.q_values * heads.mask).sum(1) / heads.mask.sum(1) if clicked.all() else heads.null_q
        excess = gains - logs.reward + has_next * discount * value[logs.next_row[last]] - usual.numpy()
        excess[~(has_next | logs.terminated[last])] = np.nan
        # The value of no click is set right on these rows. In doubt it is low, which favours serving by choice.
        error = grouped_mean(np.where(clicked, np.nan, excess + logs.reward), logs.session).low
        error = grouped_mean(excess, logs.session).mean if np.isnan(error) else error
        shares = logs.clicks / logs.clicks.sum(1, keepdims=True).clip(min=1)
        return logs.rewards + shares * np.nan_to_num(excess - error)[:, None]
