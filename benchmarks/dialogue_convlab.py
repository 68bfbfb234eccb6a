"""Dialogue policies against ConvLab-2's simulated user and evaluator, beside its own rule policy.

python benchmarks/dialogue_convlab.py CONVLAB_CHECKOUT runs/woz runs/woz/imitation

The checkout is of thu-coai/ConvLab-2, and needs `pip install fuzzywuzzy`. Its code runs, and reads its own pickled goal
model, so pass only a checkout that you trust. Each seed draws one goal, the same for every policy.
"""

import argparse
import random
import sys
from collections.abc import Callable, Sequence
from contextlib import chdir
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np

from trl_ext.dialogue import DialoguePolicy
from trl_ext.evaluation.report import Table

MOST_TURNS = 40  # as in ConvLab-2's own evaluation; its user leaves after 20


class ConvLabPolicy:
    def __init__(self, policy: DialoguePolicy) -> None:
        self.policy = policy

    def init_session(self) -> None:
        self.policy.reset()

    def predict(self, state: dict[str, Any]) -> list[list[str]]:
        return self.policy.respond(state["user_action"])


def play(policy: Any, seeds: Sequence[int], show_failures: bool = False) -> list[float]:
    """Mean success, inform precision and recall, turns, and the share of dialogues in which a fallback answered."""
    from convlab2.dialog_agent import BiSession, PipelineAgent
    from convlab2.dst.rule.multiwoz import RuleDST
    from convlab2.evaluator.multiwoz_eval import MultiWozEvaluator
    from convlab2.policy.rule.multiwoz import RulePolicy

    def fallbacks() -> int:
        return policy.policy.fallback_turns if isinstance(policy, ConvLabPolicy) else 0

    system = PipelineAgent(None, RuleDST(), policy, None, "sys")
    user = PipelineAgent(None, None, RulePolicy(character="usr"), None, "user")
    session, rows = BiSession(system, user, None, MultiWozEvaluator()), []
    for seed in seeds:
        random.seed(seed)
        np.random.seed(seed)
        session.init_session()
        reply, is_over, turns, before = list[Any](), False, 0, fallbacks()
        while not is_over and turns < MOST_TURNS:
            reply, _, is_over, _ = session.next_turn(reply)
            turns += 1
        success = is_over and session.evaluator.task_success()
        rows.append([success, *session.evaluator.inform_F1()[:2], turns, fallbacks() > before])
        if show_failures and not success:
            print(f"\nseed {seed}: {session.evaluator.goal}", *session.dialog_history, sep="\n")
    return [fmean(value for value in column if value is not None) for column in zip(*rows, strict=True)]


def _sampling_from_any(sample: Callable[..., Any]) -> Callable[..., Any]:
    """ConvLab-2 samples from a dict's keys, which Python has refused since 3.11."""
    return lambda population, k: sample(list(population), k)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("policies", nargs="*", help="folders that `trl-ext dialogue` wrote")
    parser.add_argument("--goals", type=int, default=300)
    parser.add_argument("--first_seed", type=int, default=0, help="look into failures on other seeds than you report")
    parser.add_argument("--show_failures", action="store_true", help="of the models alone")
    args = parser.parse_args()
    data_dir, seeds = args.checkout.resolve() / "data/multiwoz", range(args.first_seed, args.first_seed + args.goals)
    if not (args.checkout / "convlab2").is_dir() or not (data_dir / "db").is_dir():
        parser.error(f"{args.checkout} lacks convlab2/ or data/multiwoz/db/. Pass a checkout of thu-coai/ConvLab-2.")
    sys.path.insert(0, str(args.checkout.resolve()))
    from convlab2.policy.rule.multiwoz import RulePolicy

    folders = {name: Path(name).resolve() for name in args.policies}
    sampling = patch.object(random, "sample", _sampling_from_any(random.sample))
    with sampling, TemporaryDirectory() as scratch, chdir(scratch):  # its tracker writes logs where it runs
        rows = [
            ["ConvLab-2's rules", *play(RulePolicy(), seeds)],
            ["our rules", *play(ConvLabPolicy(DialoguePolicy.from_rules(data_dir)), seeds)],
        ]
        for given, folder in folders.items():
            for fallback in (False, True):
                policy = ConvLabPolicy(DialoguePolicy.from_pretrained(folder, data_dir, fallback=fallback))
                name = f"{given}, {'with fallback' if fallback else 'alone'}"
                rows.append([name, *play(policy, seeds, args.show_failures and not fallback)])
    print(Table(f"{args.goals} goals", ["policy", "success", "precision", "recall", "turns", "fallback"], rows))


if __name__ == "__main__":
    main()
