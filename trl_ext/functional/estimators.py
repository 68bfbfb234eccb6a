"""Advantage estimators: picked by name, with one signature."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from trl_ext.errors import UsageError, did_you_mean
from trl_ext.functional.advantages import gae, group_mean, group_sum, mean_of_others, reward_to_go
from trl_ext.functional.masked import masked, masked_variance, masked_whiten


@dataclass(frozen=True, kw_only=True)
class AdvantageInputs:
    """What an advantage estimator is given: one whole rollout, gathered from all ranks.

    Args:
        rewards: `(batch, tokens)`, each token's reward, with any KL penalty already subtracted.
        mask: `(batch, tokens)`, set on the policy's own tokens. A row with none set takes no part in baselines.
        group_size: The number of completions for each prompt. They are neighbouring rows.
        gamma: The discount from one token to the next.
        sentence_gamma: A further discount at the end of each sentence.
        lam: GAE's lambda.
        scale_rewards: Which standard deviation `grpo` divides by: that of the "group", of the "batch", or "none".
        values: `(batch, tokens)`, the critic's values, under `needs_critic`.
        greedy_rewards: `(batch,)`, the reward of the greedy completion of each row's prompt, for an estimator
            registered with `needs_greedy`.
        sentence_ends: `(batch, tokens)`, set on the last token of each scored sentence or turn.
    """

    rewards: Tensor
    mask: Tensor
    group_size: int = 1
    gamma: float = 1.0
    sentence_gamma: float = 1.0
    lam: float = 0.95
    scale_rewards: str = "group"
    values: Tensor | None = None
    greedy_rewards: Tensor | None = None
    sentence_ends: Tensor | None = None

    @property
    def totals(self) -> Tensor:
        """`(batch,)`, each completion's summed reward."""
        return masked(self.rewards, self.mask).sum(1)

    @property
    def discounts(self) -> Tensor | float:
        """For each token, the discount of all that follows it: `gamma`, times `sentence_gamma` at a sentence's end."""
        if self.sentence_ends is None or self.sentence_gamma == 1:
            return self.gamma
        return self.gamma * torch.where(self.sentence_ends.bool(), self.sentence_gamma, 1.0)

    @property
    def scored(self) -> Tensor:
        """`(batch,)`, whether a row has any valid token."""
        return self.mask.bool().any(1)


EstimatorFunction = Callable[[AdvantageInputs], Tensor]


@dataclass(frozen=True)
class Estimator:
    function: EstimatorFunction
    needs_group: bool
    needs_critic: bool
    needs_greedy: bool


ESTIMATORS: dict[str, Estimator] = {}


def register_estimator(
    name: str, *, needs_group: bool = False, needs_critic: bool = False, needs_greedy: bool = False
) -> Callable[[EstimatorFunction], EstimatorFunction]:
    """Add an advantage estimator that `PPOConfig(adv_estimator=name)` can select.

    Args:
        name: Any but a built-in estimator's. Registering a name again replaces the earlier function.
        needs_group: The estimator compares several completions of one prompt.
        needs_critic: Train a critic, and pass its `values`.
        needs_greedy: Also decode each prompt greedily, and pass `greedy_rewards`.

    Returns:
        A decorator for a function from `AdvantageInputs` to advantages of shape `(batch, tokens)` or `(batch, 1)`.
    """

    def register(function: EstimatorFunction) -> EstimatorFunction:
        if name in ESTIMATORS and ESTIMATORS[name].function.__module__ == __name__:
            raise UsageError(f'"{name}" is a built-in estimator. Register yours under another name.')
        ESTIMATORS[name] = Estimator(function, needs_group, needs_critic, needs_greedy)
        return function

    return register


def get_estimator(name: str) -> Estimator:
    if name not in ESTIMATORS:
        raise UsageError(
            f'adv_estimator="{name}" is not one of: {", ".join(ESTIMATORS)}.{did_you_mean(name, ESTIMATORS)} '
            "Add your own with trl_ext.functional.register_estimator.",
            option="adv_estimator",
        )
    return ESTIMATORS[name]


def estimate_advantages(name: str, inputs: AdvantageInputs) -> Tensor:
    """The named estimator's `(batch, tokens)` advantages, 0 under the mask."""
    advantages = get_estimator(name).function(inputs)
    if advantages.shape not in (inputs.rewards.shape, (len(inputs.rewards), 1)):
        raise UsageError(
            f'The estimator "{name}" returned shape {tuple(advantages.shape)}. '
            f"Return (batch, tokens), here {tuple(inputs.rewards.shape)}, or (batch, 1)."
        )
    return masked(advantages, inputs.mask)


def _centred_totals(inputs: AdvantageInputs) -> Tensor:
    return masked(inputs.totals - group_mean(inputs.totals, inputs.scored, inputs.group_size), inputs.scored)


@register_estimator("gae", needs_critic=True)
def _whitened_gae(inputs: AdvantageInputs) -> Tensor:
    assert inputs.values is not None
    advantages, _ = gae(inputs.rewards, inputs.values, inputs.mask, inputs.discounts, inputs.lam)
    return masked_whiten(advantages, inputs.mask)


@register_estimator("grpo", needs_group=True)
def _grpo(inputs: AdvantageInputs) -> Tensor:
    centred = _centred_totals(inputs)
    if inputs.scale_rewards == "none":
        return centred[:, None]
    if inputs.scale_rewards == "batch":
        variance = masked_variance(inputs.totals, inputs.scored)
    else:
        members = group_sum(inputs.scored.long(), inputs.group_size)
        variance = group_sum(centred.square(), inputs.group_size) / (members - 1).clamp(min=1)
    return (centred / (variance.sqrt() + 1e-6))[:, None]


@register_estimator("rloo", needs_group=True)
def _rloo(inputs: AdvantageInputs) -> Tensor:
    return (inputs.totals - mean_of_others(inputs.totals, inputs.scored, inputs.group_size))[:, None]


@register_estimator("reinforce_plus_plus")
def _reinforce_plus_plus(inputs: AdvantageInputs) -> Tensor:
    return masked_whiten(reward_to_go(inputs.rewards, inputs.mask, inputs.discounts), inputs.mask)


@register_estimator("reinforce_plus_plus_baseline", needs_group=True)
def _reinforce_plus_plus_baseline(inputs: AdvantageInputs) -> Tensor:
    return masked_whiten(_centred_totals(inputs)[:, None].expand_as(inputs.rewards), inputs.mask)


@register_estimator("remax", needs_greedy=True)
def _remax(inputs: AdvantageInputs) -> Tensor:
    assert inputs.greedy_rewards is not None
    return reward_to_go(inputs.rewards, inputs.mask, gamma=1.0) - inputs.greedy_rewards[:, None]


@register_estimator("sentence_rloo", needs_group=True)
def _sentence_rloo(inputs: AdvantageInputs) -> Tensor:
    """A token's reward-to-go, less the mean of what the group's others earned from the same sentence onward.

    So a sentence gets no credit for those before it, and stopping after k sentences is compared with going on.
    """
    to_go = reward_to_go(inputs.rewards, inputs.mask, inputs.discounts)
    return to_go - _of_others_at_sentence(to_go, inputs)


def values_in_group(inputs: AdvantageInputs) -> Tensor:
    """The critic's values, plus what it missed on the group's other completions from the same sentence onward.

    Rewards differ most between prompts, for reasons that a critic cannot read, such as the reference. The others'
    errors show that part, and they do not depend on this row's tokens, so they add no bias.
    """
    assert inputs.values is not None
    if inputs.group_size == 1:
        return inputs.values
    errors = reward_to_go(inputs.rewards, inputs.mask, inputs.discounts) - inputs.values
    others = group_sum(inputs.scored.long(), inputs.group_size) > 1
    return inputs.values + _of_others_at_sentence(errors, inputs) * others[:, None]


def _of_others_at_sentence(x: Tensor, inputs: AdvantageInputs) -> Tensor:
    """For a token of a row's k-th sentence, the others' mean `x` where their k-th begins; 0 for one that has none."""
    valid = inputs.mask.bool()
    ends = torch.zeros_like(valid) if inputs.sentence_ends is None else inputs.sentence_ends.bool() & valid
    sentence = ends.cumsum(1) - ends.long()
    seen = valid.cumsum(1)
    seen_at_last_end = pad(masked(seen, ends).cummax(1).values[:, :-1], (1, 0))
    opens = valid & (seen == seen_at_last_end + 1)
    at_opening = torch.zeros_like(x).scatter_add(1, sentence, masked(x, opens))
    return mean_of_others(at_opening, inputs.scored[:, None], inputs.group_size).gather(1, sentence)


@register_estimator("token_mean", needs_group=True)
def _token_mean(inputs: AdvantageInputs) -> Tensor:
    """A token's reward-to-go, less its mean over all the group's tokens.

    With `sentence_gamma=0` that is its own sentence's score against all the group's sentences, wherever they stand.
    """
    to_go = masked(reward_to_go(inputs.rewards, inputs.mask, inputs.discounts), inputs.mask)
    total, tokens = (group_sum(each.sum(1), inputs.group_size) for each in (to_go, inputs.mask))
    return to_go - (total / tokens.clamp(min=1))[:, None]
