"""Logs of a uniformly random policy in an environment, for trying offline training where the truth is known."""

import numpy as np
from datasets import Dataset

from trl_ext.slateq.envs.environments import Environment, Users, random_slates


def record_random_sessions(env: Environment, sessions: int, seed: int = 0) -> Dataset:
    """One row for each slate, with its propensities. An item with no id is named by its place among the candidates."""
    users, random = Users(env), np.random.default_rng(seed)
    size, rows = users.slate_size, []
    steps = np.zeros(sessions, int)
    for turn, session in users.play(lambda observation: random_slates(observation, size, random), sessions, seed):
        for user in np.flatnonzero(session >= 0):
            seen = {key: array[user] for key, array in turn.observation.items()}
            mask = seen.pop("item_mask")
            ids, count = seen.pop("item_ids", np.arange(len(mask))), int(mask.sum())
            rows.append(
                {key: value[mask] if key.startswith("item") else value for key, value in seen.items()}
                | {"session_id": session[user], "step": steps[session[user]], "truncated": turn.truncated[user]}
                | {"candidates": ids[mask], "slate": ids[turn.slate[user]]}
                | {"clicks": turn.clicks[user].astype(int), "reward": turn.reward[user]}
                | {
                    "propensity": 1 / np.prod(count - np.arange(size, dtype=float)),
                    "item_propensities": [1 / count] * size,
                }
            )
            steps[session[user]] += 1
    return Dataset.from_list(rows)
