"""Train only on logs of a random policy in the simulator, then show the ranker's slates to fresh users.

python benchmarks/slate_offline.py --config recipes/configs/slateq_random_logs.yaml --seed 1
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from datasets import Dataset

from trl_ext import SlateQConfig, SlateQTrainer
from trl_ext.evaluation.report import Table
from trl_ext.options.fields import option
from trl_ext.scripts.parsing import parse_options, run_script
from trl_ext.slateq import InterestEvolution, Ranker, read_logs
from trl_ext.slateq.envs.environments import Environment, Users, random_slates
from trl_ext.slateq.evaluation.measures import evaluate_baselines, evaluate_policy
from trl_ext.slateq.learning.sources import best_slates, stream_seed

FRESH_USERS = 2_000


@dataclass
class Logging:
    sessions: int = option(3_000, "Sessions to log. A tenth is held out.")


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


def main() -> None:
    logging, args = parse_options((Logging, SlateQConfig), {}, description=__doc__, run_name="slateq-offline")
    path = Path(args.output_dir) / "logs.parquet"
    path.parent.mkdir(parents=True, exist_ok=True)
    record_random_sessions(InterestEvolution(), logging.sessions, args.seed).to_parquet(path)
    train, held_out = read_logs(path).split(0.1)
    trainer = SlateQTrainer(args=args, train_dataset=train, eval_dataset=held_out)
    trainer.train()
    trainer.save_model()

    env, seed = InterestEvolution(FRESH_USERS), stream_seed(args.seed, "evaluation")
    results = evaluate_baselines(env, Users(env), FRESH_USERS, seed)
    policy = partial(best_slates, Ranker.from_pretrained(args.output_dir), slate_size=3)
    results["SlateQ"] = evaluate_policy(Users(env), policy, FRESH_USERS, seed)
    myopic = results["myopic"]["mean_return"]
    rows = [
        [name, f"{of['mean_return']:.1f}", f"{of['mean_return'] / myopic - 1:+.1%}"] for name, of in results.items()
    ]
    print(Table(f"Trained on {len(train)} logged slates", ["policy", "mean return", "above myopic"], rows))
    print(Table("Held-out logs", ["metric", "value"], list(trainer.measure().items())))


if __name__ == "__main__":
    run_script(main)
