"""Train only on logs of a random policy in the simulator, then show the ranker's slates to fresh users.

python benchmarks/slate_offline.py --config recipes/configs/slateq_random_logs.yaml --seed 1
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trl_ext import SlateQConfig, SlateQTrainer
from trl_ext.scripts.parsing import parse_options, run_script
from trl_ext.scripts.report import print_table
from trl_ext.scripts.slate_run import simulator_baselines
from trl_ext.slateq import InterestEvolution, Ranker, read_logs
from trl_ext.slateq.envs.environments import Users
from trl_ext.slateq.envs.recording import record_random_sessions
from trl_ext.slateq.evaluation.measures import evaluate_policy
from trl_ext.slateq.learning.sources import best_slates, stream_seed
from trl_ext.training.options import option

FRESH_USERS = 2_000


@dataclass
class Logging:
    sessions: int = option(3_000, "Sessions to log. A tenth is held out.")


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
    results = simulator_baselines(env, FRESH_USERS, seed)
    policy = partial(best_slates, Ranker.from_pretrained(args.output_dir), slate_size=3)
    results["SlateQ"] = evaluate_policy(Users(env), policy, FRESH_USERS, seed)
    myopic = results["myopic"]["mean_return"]
    rows = [
        [name, f"{of['mean_return']:.1f}", f"{of['mean_return'] / myopic - 1:+.1%}"] for name, of in results.items()
    ]
    print_table(f"Trained on {len(train)} logged slates", ["policy", "mean return", "above myopic"], rows)
    print_table("Held-out logs", ["metric", "value"], list(trainer.measure().items()))


if __name__ == "__main__":
    run_script(main)
