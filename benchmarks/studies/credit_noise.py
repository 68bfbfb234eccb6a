"""How much noise each way of paying leaves in the advantages, on one rollout of the untrained models of credit_news.py.

A gradient's variance goes roughly with the mean squared advantage, and so does the number of samples that it needs.

python benchmarks/studies/credit_noise.py --train_file train.jsonl.gz
"""

import argparse
from dataclasses import replace

import torch
from credit_news import CONTROL, LEARNING_RATES, run_task
from protocol import TUNING_SEED, Run, print_table
from torch import Tensor

from trl_ext.functional.estimators import AdvantageInputs, estimate_advantages, register_estimator

SENTENCE_GAMMAS = (1.0, 0.5, 0.0)
rollouts: list[AdvantageInputs] = []


@register_estimator("kept", needs_group=True)
def keep(inputs: AdvantageInputs) -> Tensor:
    rollouts.append(inputs)
    return torch.zeros_like(inputs.rewards)


def sentence_lengths(rollout: AdvantageInputs) -> Tensor:
    """For each token, the number of tokens in its sentence."""
    assert rollout.sentence_ends is not None
    ends = rollout.sentence_ends.long()
    sentence = ends.cumsum(1) - ends
    return torch.zeros_like(rollout.rewards).scatter_add(1, sentence, rollout.mask.float()).gather(1, sentence)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train_file", required=True)
    parser.add_argument("--completions", type=int, default=256)
    parser.set_defaults(eval_rows=1)
    args = parser.parse_args()
    options = {"adv_estimator": "kept", "generation_batch_size": args.completions, "max_steps": 1}
    rows = []
    for task, (rate, _) in LEARNING_RATES.items():
        run_task(Run(task, "", rate, TUNING_SEED), args, options | {"eval_strategy": "no", "eval_on_start": False})
        rollout = rollouts.pop()
        ways = {CONTROL: estimate_advantages("rloo", rollout)}
        for gamma in SENTENCE_GAMMAS:
            discounted = replace(rollout, sentence_gamma=gamma)
            ways[f"sentence_gamma {gamma:g}"] = estimate_advantages("sentence_rloo", discounted)
        for way, advantages in ways.items():
            noise = advantages.square().sum() / ways[CONTROL].square().sum()
            bias = torch.stack([advantages, sentence_lengths(rollout)])[:, rollout.mask.bool()].corrcoef()[0, 1]
            rows.append([task, way, f"{noise:.2f}", f"{bias:+.2f}"])
    print_table(["reward", "arm", "mean squared advantage", "correlation with the sentence's length"], rows)


if __name__ == "__main__":
    main()
