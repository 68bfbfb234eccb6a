"""How often the interval of a session's estimated return holds the truth, on a random policy's logs in the simulator.

trl-ext slateq --seed 1 --output_dir runs/sim
python benchmarks/slate_returns.py runs/sim
"""

import argparse
from functools import partial

import numpy as np

from trl_ext.evaluation.report import Table
from trl_ext.slateq import InterestEvolution, Ranker
from trl_ext.slateq.envs.environments import Users, random_slates
from trl_ext.slateq.evaluation.fitted_q import FittedQ, interval_of
from trl_ext.slateq.evaluation.measures import evaluate_baselines, evaluate_policy
from trl_ext.slateq.evaluation.scored_logs import ScoredLogs
from trl_ext.slateq.learning.sources import best_slates
from trl_ext.slateq.logs.slate_logs import SlateLogs

SLATE_SIZE, TRUE_SESSIONS = 3, 10_000


def random_logs(sessions: int, seed: int) -> SlateLogs:
    """Built as arrays, which is quicker than reading rows."""
    users = Users(InterestEvolution(sessions))
    policy = partial(random_slates, slate_size=SLATE_SIZE, random=np.random.default_rng([seed, 1]))
    turns, numbers = zip(*users.play(policy, sessions, seed), strict=True)
    session = np.concatenate(numbers)
    rows = session.argsort(kind="stable")[(session < 0).sum() :]
    parts = {
        name: np.concatenate([getattr(turn, name) for turn in turns])[rows]
        for name in ("slate", "clicks", "reward", "terminated")
    }
    return SlateLogs(
        observation={key: np.concatenate([turn.observation[key] for turn in turns])[rows] for key in users.observation},
        **parts,
        next_row=np.where(parts["terminated"], -1, np.arange(len(rows)) + 1),
        rewards=parts["clicks"] * parts["reward"][:, None],
        session=session[rows],
        row_number=rows,
        propensity=None,
        item_propensities=None,
        columns={},
        source="The simulator",
        has_positions=True,
        has_candidates=True,
        has_lone_impressions=False,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranker")
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--sessions", type=int, default=300, help="in each trial's logs")
    parser.add_argument("--seed", type=int, default=1000, help="of the first trial")
    options = parser.parse_args()
    ranker, env = Ranker.from_pretrained(options.ranker), InterestEvolution(TRUE_SESSIONS)
    played = evaluate_baselines(env, Users(env), TRUE_SESSIONS, 0)
    played["SlateQ"] = evaluate_policy(
        Users(env), partial(best_slates, ranker, slate_size=SLATE_SIZE), TRUE_SESSIONS, 0
    )
    names, trials = ("random", "myopic", "SlateQ"), []
    for seed in range(options.seed, options.seed + options.trials):
        scored = ScoredLogs(ranker, random_logs(options.sessions, seed), None, 4096)
        seen, served = scored.logs.observation, scored.served(ranker.serving)
        interests = np.einsum("rct,rt->rc", seen["item_features"], seen["user_features"])
        slates = (
            random_slates(seen, SLATE_SIZE, np.random.default_rng([seed, 2])),
            np.argsort(-interests, axis=1, kind="stable")[:, :SLATE_SIZE],
            scored.slates(ranker.serving, served),
        )
        fitted = FittedQ(scored, served)
        trials.append([interval_of(fitted.estimate(slate))[:3] for slate in slates])
    means, lows, highs = np.array(trials).transpose(2, 0, 1)
    truths = np.array([played[name]["mean_return"] for name in names])
    columns = (
        truths,
        np.nanmedian(means, 0),
        np.nanmedian(highs - means, 0),
        ((lows <= truths) & (truths <= highs)).sum(0),
    )
    rows = [[name, *(f"{value:.1f}" for value in values)] for name, *values in zip(names, *columns, strict=True)]
    print(Table(f"{options.trials} trials", ["policy", "truth", "median estimate", "median margin", "covered"], rows))
    print(f"In the true order: {(np.diff(means) > 0).all(1).sum()}")


if __name__ == "__main__":
    main()
