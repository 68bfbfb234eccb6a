"""From a batch of slates to a loss: the target network, and the wiring of the heads to the maths."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from trl_ext.slateq.config import SlateQConfig
from trl_ext.slateq.learning.losses import choice_log_likelihood, outcome_shares, td_loss, td_target
from trl_ext.slateq.learning.steps import Batch
from trl_ext.slateq.model.heads import Head
from trl_ext.slateq.model.observations import Observation, select_items
from trl_ext.slateq.model.ranker import Ranker
from trl_ext.slateq.model.scores import Scores


class TargetNetwork:
    """A lagging copy of the trained weights that lead to q-values. Frozen weights and the text cache are shared."""

    def __init__(self, ranker: Ranker, device: torch.device) -> None:
        self._ranker = ranker
        # Under DeepSpeed the ranker is still on the CPU here, and moves to `device` only as training starts.
        self.weights = {
            name: parameter.detach().to(device, copy=True)
            for name, parameter in ranker.named_parameters()
            if parameter.requires_grad and name.startswith(("q_head.", "text."))
        }

    @torch.no_grad()
    def follow(self, share: float) -> None:
        for name, weight in self.weights.items():
            weight.lerp_(self._ranker.get_parameter(name), share)

    @torch.no_grad()
    def __call__(self, observation: Observation) -> Scores:
        with self._ranker.without_dropout():
            return functional_call(self._ranker, self.weights, (observation, True))


@dataclass
class Lesson:
    """What one batch says, before the loss is put together. Row tensors are `(batch,)`."""

    for_callbacks: dict[str, Any]
    row_losses: dict[str, Tensor]
    metrics: dict[str, tuple[Tensor, Tensor | None]]  # values, and the weight of each in their mean
    errors: Tensor  # the size of each row's TD error, in units of the reward scale

    @torch.no_grad()
    def sums(self) -> dict[str, list[float]]:
        """Each metric's sum and count, fetched from the device at once."""
        pairs = []
        for values, weights in self.metrics.values():
            weights = torch.ones_like(values) if weights is None else weights
            pairs += [(values * weights).sum(), weights.sum(dtype=values.dtype)]
        return dict(zip(self.metrics, torch.stack(pairs).view(-1, 2).tolist(), strict=True))


class Learner:
    """`logged_rows` is the size of the training logs, or 0 in an environment."""

    def __init__(self, ranker: Ranker, args: SlateQConfig, logged_rows: int) -> None:
        self._ranker, self._args = ranker, args
        self.target = TargetNetwork(ranker, args.device) if args.discount else None
        self._step = 0
        # A Gaussian prior, spread over the rows, that allows an id's whole embedding the variance of its one bias.
        self._id_penalty = args.id_penalty / logged_rows if logged_rows else 0.0
        heads = (head for head in ranker.children() if isinstance(head, Head))
        self._id_tables = [part for head in heads for part in head.modules() if isinstance(part, nn.Embedding)]

    def catch_up(self, step: int) -> None:
        """Update the target network, if that is due after `step` optimizer steps."""
        if self.target and step > self._step and step % self._args.target_update_steps == 0:
            self.target.follow(self._args.target_tau)
        self._step = step

    def state_dict(self) -> dict[str, Any]:
        weights = self.target.weights if self.target else {}
        return {"step": self._step, "target": {name: weight.numpy(force=True) for name, weight in weights.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._step = state["step"]
        if self.target:
            for name, weight in state["target"].items():
                self.target.weights[name].copy_(torch.from_numpy(weight))

    def loss(self, lesson: Lesson) -> Tensor:
        losses = lesson.row_losses
        rows = losses["td_loss"] + self._args.choice_loss_coef * losses["choice_loss"] + losses.get("support_loss", 0)
        tables = self._id_tables if self._id_penalty else []
        prior = sum(table.embedding_dim * table.weight.square().sum() for table in tables)
        return (rows * lesson.for_callbacks["importance"]).mean() + self._id_penalty * prior / 2

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._args.device)

    def study(self, model: nn.Module, batch: Batch) -> Lesson:
        """`model` is the ranker as it is wrapped for training."""
        args, scale = self._args, self._ranker.config.reward_scale
        slate, clicks = self._tensor(batch.slate), self._tensor(batch.clicks)
        reward, terminated = self._tensor(batch.reward), self._tensor(batch.terminated)
        metrics: dict[str, tuple[Tensor, Tensor | None]] = {}
        next_value = self._next_value(batch, metrics) if self.target else torch.zeros_like(reward)
        target = td_target(self._tensor(batch.gains), next_value, terminated, self._tensor(batch.discount))

        shown, row_losses = slate >= 0, {}
        if self._ranker.shown_head is None and self._ranker.choice_fn is None:
            scores: Scores = model(select_items(batch.observation, batch.slate))  # the others get no gradient
        else:
            of_all: Scores = model(batch.observation)
            scores = of_all.of_items(slate)
            if self._ranker.shown_head is not None:
                row_losses["support_loss"] = _support_loss(of_all, slate)

        q_values, log_weights, shares = scores.q_values, scores.log_weights, outcome_shares(clicks)
        placed = log_weights + scores.position_log_weights(slate.shape[1])
        row_losses["choice_loss"] = -choice_log_likelihood(placed, scores.null_log_weight, shown, shares)

        # A session that was cut short with its next state unknown says nothing about values.
        has_target = terminated | self._tensor(batch.has_next) | (self.target is None)
        learned = shares * has_target[:, None]
        if self._ranker.config.null_value == "zero":
            learned[:, -1] = 0
        errors = target[:, None] - torch.cat([q_values, scores.null_q[:, None]], -1)
        row_losses["td_loss"] = td_loss(errors / scale, learned, args.huber_delta if args.td_loss == "huber" else None)
        td_error = (errors.detach() * learned).sum(-1)

        metrics |= {
            "q_values": (q_values, shown),
            "q_clicked": (q_values, clicks),
            "q_no_click": (scores.null_q, None),
            "scores": (log_weights, shown),
            "score_no_click": (scores.null_log_weight, None),
            "reward": (reward, None),
            "click_rate": (clicks.any(-1).float(), None),
            "target": (target, has_target),
            "td_error": (td_error.abs(), learned.sum(-1)),
        } | {name: (losses, None) for name, losses in row_losses.items()}
        for_callbacks = {
            "observation": batch.observation,
            "slate": slate,
            "clicks": clicks,
            "reward": reward,
            "terminated": terminated,
            "q_values": q_values.detach(),
            "null_q": scores.null_q.detach(),
            "target": target,
            "td_error": td_error,
            "importance": self._tensor(batch.importance),
        }
        return Lesson(for_callbacks, row_losses, metrics, (errors.detach().abs() * learned).sum(-1) / scale)

    @torch.no_grad()
    def _next_value(self, batch: Batch, metrics: dict[str, tuple[Tensor, Tensor | None]]) -> Tensor:
        """The value of the slate that follows: the one that was shown, or the best one."""
        assert self.target is not None
        args, observation, slate = self._args, batch.next_observation, self._tensor(batch.next_slate)
        scores = self._ranker.score(observation)
        if not (scores.q_values.sum() + scores.log_weights.sum()).isfinite():
            return torch.full_like(scores.null_q, torch.nan)  # the trainer reports a run that diverged
        if args.target == "q_learning":
            if not args.double_q:
                lagging = self.target(observation)
                scores = scores._replace(q_values=lagging.q_values, null_q=lagging.null_q)
            filled = slate >= 0 if args.slate_size is None else scores.mask.new_ones(len(slate), args.slate_size)
            if self._ranker.shown_head is not None:
                scores = scores._replace(supported=scores.supported | _membership(slate, scores.mask))
            slate = scores.choose(filled, args.slate_optimizer)
        lagging = self.target(select_items(observation, slate.cpu().numpy()))
        clicks = scores.click_probabilities(slate)
        value = lagging.null_q + (clicks * (lagging.q_values - lagging.null_q[:, None])).sum(-1)
        has_next = self._tensor(batch.has_next)
        metrics["next_q_values"] = lagging.q_values, lagging.mask & has_next[:, None]
        metrics["next_slate_value"] = value, has_next
        return value


def _support_loss(scores: Scores, slate: Tensor) -> Tensor:
    was_shown = _membership(slate, scores.mask).float()
    losses = nn.functional.binary_cross_entropy_with_logits(scores.shown_logits, was_shown, reduction="none")
    return (losses * scores.mask).sum(-1) / scores.mask.sum(-1)


def _membership(slate: Tensor, mask: Tensor) -> Tensor:
    """Which candidates `(batch, candidates)` are in the slate."""
    return torch.zeros_like(mask, dtype=torch.long).scatter_add_(1, slate.clamp(min=0), (slate >= 0).long()) > 0
