"""Mean returns of fixed policies in the simulator, beside the figures for RecSim."""

from functools import partial

import numpy as np
import torch

from trl_ext.evaluation.report import Table
from trl_ext.slateq import InterestEvolution, best_slate
from trl_ext.slateq.envs.environments import Users
from trl_ext.slateq.envs.simulator import TOPIC_QUALITY
from trl_ext.slateq.evaluation.measures import evaluate_baselines, evaluate_policy

SESSIONS, USERS, BUDGET = 10_000, 2_000, 200
REFERENCE = {
    (10, 2): {"random": 154.2, "myopic": 166.0, "true_quality": 280.1},
    (10, 3): {"random": 160.3, "myopic": 167.9, "true_quality": 264.2},
    (50, 2): {"random": 154.5, "myopic": 191.3, "true_quality": 410.5},
}


def informed_slates(env: InterestEvolution, size: int, price: float, _: object) -> np.ndarray:
    """The best slates for one who knows the hidden weights and qualities, and values a unit of budget at `price`."""
    weights = torch.from_numpy(np.take_along_axis(env.interests, env.topics, 1) + 1)
    q_values = torch.from_numpy(4 - price * 4 * (1 - 0.9 / 3.4 * TOPIC_QUALITY[env.topics]))
    ones = torch.ones(len(weights))
    return best_slate(weights, q_values, size, 2 * ones, -0.5 * price * ones)[0].numpy()


if __name__ == "__main__":
    rows = []
    for (candidates, size), reference in REFERENCE.items():
        env = InterestEvolution(USERS, candidates, size)
        results = evaluate_baselines(env, Users(env), SESSIONS, seed=0)
        policy = partial(informed_slates, env, size, results["true_quality"]["mean_return"] / BUDGET)
        results["informed"] = evaluate_policy(Users(env), policy, SESSIONS, seed=0)
        for name, result in results.items():
            mean, margin = result["mean_return"], result["mean_return_high"] - result["mean_return"]
            rows.append([f"{candidates}/{size}", name, f"{mean:.1f} ± {margin:.1f}", str(reference.get(name, ""))])
    print(Table(f"{SESSIONS} sessions each", ["candidates/slate", "policy", "mean return", "reference"], rows))
