"""The slate recipe from start to end: evaluate, train, save, evaluate again and report beside the baselines."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import wandb

from trl_ext.scripts.outcome import verdict_lines
from trl_ext.scripts.progress import show_progress
from trl_ext.scripts.report import plot_curves, print_table, write_report
from trl_ext.scripts.slate_report import conclusions, print_logs, with_interval
from trl_ext.slateq.envs.environments import Policy, Users, random_slates
from trl_ext.slateq.envs.simulator import InterestEvolution
from trl_ext.slateq.evaluation.measures import evaluate_policy
from trl_ext.slateq.evaluation.verdict import judge_returns
from trl_ext.slateq.learning.sources import stream_seed
from trl_ext.slateq.trainer import SlateQTrainer

logger = logging.getLogger(__name__)

_SHOWN = ("episode_return", "td_error", "choice_loss", "eval_mean_return", "eval_log_likelihood", "eval_ndcg")
_PLOTTED = (*_SHOWN, "q_values", "q_no_click", "click_rate")
Metrics = dict[str, float]


def simulator_baselines(env: InterestEvolution, sessions: int, seed: int) -> dict[str, Metrics]:
    users = Users(env)
    policies: dict[str, Policy] = {
        "random": partial(random_slates, slate_size=users.slate_size, random=np.random.default_rng(seed + 1)),
        "myopic": lambda _: env.myopic_slates(),
        "true_quality": lambda _: env.quality_slates(),
    }
    return {name: evaluate_policy(users, policy, sessions, seed) for name, policy in policies.items()}


def train_and_report(trainer: SlateQTrainer, eval_env: InterestEvolution | None, options: Sequence[Any]) -> None:
    """`options` are the recipe's other dataclasses, for the report."""
    args = trainer.args
    show_progress(trainer, _SHOWN)
    # The weights come from the seed, so a resumed run measures the same "before". No tracker runs yet.
    before = trainer.measure()
    seconds = trainer.train().metrics["train_runtime"]
    trainer.save_without_push()  # which waits for the report
    after = {name.removeprefix("eval_"): value for name, value in trainer.evaluate().items()}
    if trainer.is_world_process_zero():
        results: dict[str, Any] = {"before": before, "after": after}
        if eval_env is None:
            results |= conclusions(trainer.model, after)
        else:
            seed = stream_seed(args.seed, "evaluation")
            results["baselines"] = simulator_baselines(eval_env, args.eval_episodes, seed)
            fair = {name: results["baselines"][name] for name in ("random", "myopic")}
            results |= judge_returns(after, fair).for_report()
        write_report(args, options, results | {"steps": trainer.state.global_step, "train_seconds": seconds})
        plot_curves(trainer.state.log_history, _PLOTTED, Path(args.output_dir) / "curves.png")
        wandb.finish()
        if eval_env is None:
            print_logs(results)
        else:
            _print_returns(results["baselines"] | {"untrained": before, "SlateQ": after}, args.eval_episodes)
        print("\n".join(verdict_lines(results)), flush=True)
        logger.info("The ranker, report.json and curves.png are in %s", args.output_dir)
    if args.push_to_hub:
        trainer.push_to_hub()
    trainer.accelerator.end_training()


def _print_returns(policies: dict[str, Metrics], sessions: int) -> None:
    rows = [
        [name.replace("true_quality", "true quality (cheats)"), with_interval(metrics, "mean_return", 1)]
        for name, metrics in policies.items()
    ]
    print_table(f"{sessions} fresh users, with 95% intervals", ["policy", "mean return"], rows)
