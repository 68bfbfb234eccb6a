"""How good a ranker is, on held-out logs or with an environment's users."""

from collections import defaultdict

import numpy as np
import torch

from trl_ext.slateq.envs.environments import Policy, Users
from trl_ext.slateq.evaluation.baselines import Baselines, log_likelihoods
from trl_ext.slateq.evaluation.estimates import ndcg, self_normalized, session_mean
from trl_ext.slateq.logs.reading import SlateLogs
from trl_ext.slateq.model.observations import select_rows
from trl_ext.slateq.model.ranker import Ranker


def evaluate_policy(users: Users, policy: Policy, sessions: int, seed: int) -> dict[str, float]:
    return session_mean(users.returns(policy, sessions, seed), np.arange(sessions)).named("mean_return")


def evaluate_on_logs(ranker: Ranker, logs: SlateLogs, baselines: Baselines | None, batch_size: int) -> dict[str, float]:
    """Likelihood and NDCG beside their baselines, and with propensities the reward of the ranker's own slates."""
    said = _consult(ranker, logs, batch_size)
    likelihood = log_likelihoods(said["placed"], said["null"], logs)
    gains, is_empty = logs.rewards.clip(min=0), logs.slate < 0
    metrics = {
        "log_likelihood": float(likelihood.mean()),
        "ndcg": ndcg(gains, said["order"]),
        "choice_ndcg": ndcg(gains, np.argsort(np.where(is_empty, np.inf, -said["unplaced"]), 1, kind="stable")),
        "logged_order_ndcg": ndcg(gains, np.argsort(is_empty, 1, kind="stable")),
    }
    if baselines is not None:
        positions, popularity, null = baselines.position_weights(logs), baselines.popularity(logs), np.zeros(len(logs))
        by_position = log_likelihoods(np.log(positions + is_empty), null, logs)
        by_popularity = log_likelihoods(np.log(positions * popularity + is_empty), null, logs)
        metrics |= {
            "position_only_log_likelihood": float(by_position.mean()),
            "popularity_log_likelihood": float(by_popularity.mean()),
            "popularity_ndcg": ndcg(gains, np.argsort(-popularity, 1, kind="stable")),
        } | session_mean(likelihood - by_position, logs.session).named("likelihood_gain")
    return metrics | _off_policy(logs, said["slate"])


def _off_policy(logs: SlateLogs, slate: np.ndarray) -> dict[str, float]:
    """The reward for each slate, had the ranker chosen in the states that were logged."""
    metrics: dict[str, float] = {}
    agrees, shown = slate == logs.slate, logs.slate >= 0
    if logs.propensity is not None:
        estimate = self_normalized(logs.reward[:, None], (agrees.all(1) / logs.propensity)[:, None], logs.session)
        metrics |= estimate.named("snips_reward") | {"snips_effective_rows": estimate.effective_rows}
    if logs.item_propensities is not None:
        # An empty position is empty under both policies: it earns nothing, with weight 1.
        weights = np.where(shown, agrees / logs.item_propensities, 1.0)
        estimate = self_normalized(logs.rewards, weights, logs.session)
        metrics |= estimate.named("item_snips_reward") | {"item_snips_effective_rows": estimate.effective_rows}
    return metrics and metrics | session_mean(logs.reward, logs.session).named("logged_reward")


def _consult(ranker: Ranker, logs: SlateLogs, batch_size: int) -> dict[str, np.ndarray]:
    """`(rows, positions)` each: the shown items' log-weights, the ranker's order of them, and its own slate."""
    parts, method = defaultdict(list), ranker.config.slate_optimizer
    for start in range(0, len(logs), batch_size):
        rows = slice(start, start + batch_size)
        scores = ranker.score(select_rows(logs.observation, rows))
        logged = torch.from_numpy(logs.slate[rows]).to(scores.mask.device)
        shown, places = logged >= 0, logged.clamp(min=0)
        of_shown = scores._replace(
            q_values=scores.q_values.gather(1, places),
            log_weights=scores.log_weights.gather(1, places),
            mask=shown,
            supported=torch.ones_like(shown),
        )
        first_positions = torch.arange(shown.shape[1], device=shown.device) < shown.sum(1, keepdim=True)
        said = {
            "unplaced": of_shown.log_weights,
            "placed": of_shown.log_weights + scores.position_log_weights(shown.shape[1]),
            "null": scores.null_log_weight,
            "order": of_shown.choose(first_positions, method),
            "slate": scores.choose(shown, method),
        }
        for name, value in said.items():
            parts[name].append(value.numpy(force=True))
    return {name: np.concatenate(values) for name, values in parts.items()}
