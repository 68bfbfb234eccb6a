"""How good a ranker is, on held-out logs or with an environment's users."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from trl_ext.evaluation.intervals import grouped_mean
from trl_ext.slateq.envs.environments import Policy, Users, random_slates
from trl_ext.slateq.envs.simulator import InterestEvolution
from trl_ext.slateq.evaluation import orders
from trl_ext.slateq.evaluation.fitted_q import return_metrics
from trl_ext.slateq.evaluation.off_policy import off_policy_metrics
from trl_ext.slateq.evaluation.scored_logs import BY_CHOICE, ScoredLogs
from trl_ext.slateq.model.baselines import Baselines
from trl_ext.slateq.model.scores import Scores

ORDER_METRICS = {"auc": "AUC", "mrr": "MRR", "ndcg": "nDCG"}


def evaluate_policy(users: Users, policy: Policy, sessions: int, seed: int) -> dict[str, float]:
    return grouped_mean(users.returns(policy, sessions, seed), np.arange(sessions)).named("mean_return")


def evaluate_baselines(env: object, users: Users, sessions: int, seed: int) -> dict[str, dict[str, float]]:
    """A random policy, and in the simulator those that know its users. `users` are those of `env`."""
    random = np.random.default_rng(seed + 1)
    policies: dict[str, Policy] = {"random": partial(random_slates, slate_size=users.slate_size, random=random)}
    if isinstance(env, InterestEvolution):
        policies |= {"myopic": lambda _: env.myopic_slates(), "true_quality": lambda _: env.quality_slates()}
    return {name: evaluate_policy(users, policy, sessions, seed) for name, policy in policies.items()}


def evaluate_on_logs(
    scored: ScoredLogs, baselines: Baselines | None, untrained: torch.Tensor | None = None
) -> dict[str, float]:
    """The served order beside its baselines, and with propensities the reward of the ranker's own slates.

    `untrained` is the similarity of the texts before the text model was trained, if it was.
    """
    ranker, logs, serving = scored.ranker, scored.logs, scored.ranker.serving
    served, simple = scored.served(serving), _baseline_scores(scored, baselines, untrained)
    likelihood = scored.likelihoods(served)
    metrics = {"log_likelihood": float(likelihood.mean())} | _order_metrics(scored, served, simple)
    if serving.q_share and ranker.config.lookahead:
        own = scored.long_term_dcg(serving, served)
        rivals = [scored.long_term_dcg(replace(serving, q_share=0.0), each) for each in _by_choice(served, simple)]
        metrics |= grouped_mean(own - max(rivals, key=np.mean), logs.session).named("long_term_gain")
    if baselines is not None:
        positions = served.position_bias.new_tensor(baselines.position_weights).log()
        by_position = scored.likelihoods(simple["random"]._replace(position_bias=positions))
        metrics["position_only_log_likelihood"] = float(by_position.mean())
        metrics["popularity_log_likelihood"] = float(scored.likelihoods(simple["popularity"]).mean())
        metrics |= grouped_mean(likelihood - by_position, logs.session).named("likelihood_gain")
    if not logs.has_candidates and logs.propensity is None and logs.item_propensities is None:
        return metrics
    slates = scored.slates(serving, served)
    metrics |= off_policy_metrics(logs, served, slates, ranker.config.reward_scale)
    return metrics | return_metrics(scored, served, slates)


def _by_choice(served: Scores, simple: dict[str, Scores]) -> list[Scores]:
    equal = {"q_values": torch.ones_like(served.q_values), "null_q": torch.zeros_like(served.null_q)}
    return [each._replace(**equal) for each in (served, *simple.values())]


def _baseline_scores(
    scored: ScoredLogs, baselines: Baselines | None, untrained: torch.Tensor | None
) -> dict[str, Scores]:
    heads = scored.heads._replace(similarity=untrained) if scored.ranker.trains_backbone else scored.heads
    zeros = {name: torch.zeros_like(getattr(heads, name)) for name in ("log_weights", "null_log_weight")}
    simple = {"random": heads._replace(**zeros)}
    if baselines is not None:
        names = [name for name in baselines.models if name not in ("untrained", "trees")]
        simple |= {name: baselines.rescore(name, heads, scored.logs.observation) for name in names}
    if heads.similarity is not None:
        simple["untrained"] = heads._replace(log_weights=heads.similarity)
    return simple


def _order_metrics(scored: ScoredLogs, served: Scores, simple: dict[str, Scores]) -> dict[str, float]:
    """Each metric of each order, and the served order's gain over the baseline that is best at it."""
    logs = scored.logs
    keys = {"": scored.keys(scored.ranker.serving, served), "choice_": scored.keys(BY_CHOICE, scored.heads)}
    keys |= {f"{name}_": scored.keys(BY_CHOICE, scores) for name, scores in simple.items()}
    if logs.has_positions:
        keys["logged_order_"] = np.where(scored.shown, -np.arange(scored.shown.shape[1]), -np.inf)
    measures = {
        "auc": (orders.auc, logs.clicks),
        "mrr": (orders.reciprocal_rank, logs.clicks),
        "ndcg": (orders.ndcg, logs.rewards.clip(min=0)),
    }
    metrics: dict[str, float] = {}
    for metric, (measure, truth) in measures.items():
        rows = {prefix: measure(each, truth) for prefix, each in keys.items()}
        for prefix, values in rows.items():
            estimate = grouped_mean(values, logs.session)
            low, high = np.clip([estimate.low, estimate.high], 0, 1).tolist()
            metrics |= estimate._replace(low=low, high=high).named(prefix + metric)
        best = max(simple, key=lambda name: metrics[f"{name}_{metric}"])
        metrics |= grouped_mean(rows[""] - rows[f"{best}_"], logs.session).named(f"{metric}_gain")
    return metrics
