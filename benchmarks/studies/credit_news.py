"""Sentence credit against the same total paid at the end, on summaries of CNN/DailyMail.

python benchmarks/studies/credit_news.py --train_file train.jsonl.gz --eval_file validation.jsonl.gz
"""

import argparse
from statistics import mean
from typing import Any

import numpy as np
from curves import plot
from protocol import SEEDS, Result, Run, final_reward, interval, learning_curve, parser_for, print_table, splits, study

from trl_ext.rewards import EntailmentInstructor, Instructor, RougeInstructor, split_sentences

SENTENCES, ROLLOUT, MINIBATCH = 4, 32, 16
# t5-small was trained on CNN/DailyMail, so its ROUGE has no room to rise. Its samples' entailment has.
LEARNING_RATES = {"entailment": (3e-4, 1e-3), "ROUGE-1": (5e-5, 1.5e-4)}
CONTROL = "paid at the end"
ARMS: dict[str, dict[str, Any]] = {
    CONTROL: {"sentence_credit": False},
    "sentence_gamma 1": {},
    "sentence_gamma 0": {"sentence_gamma": 0.0},
}
# This arm lost to both others in tuning: a sentence's ROUGE depends on those before it.
LEFT_OUT = {("ROUGE-1", "sentence_gamma 0")}
# There is no KL: in the reward, it would be discounted along with the scores, and differ between the arms.
OPTIONS: dict[str, Any] = {
    **{"max_prompt_length": 160, "truncation": "right", "max_completion_length": 72},
    **{"top_k": 50, "keep_sampling_mask": True, "eval_temperature": 1.0, "eval_top_k": 50},
    **{"generation_batch_size": ROLLOUT, "per_device_train_batch_size": MINIBATCH, "num_generations": 8},
    **{"adv_estimator": "sentence_rloo", "lr_scheduler_type": "constant", "per_device_eval_batch_size": 64},
}


class SeveralEntailed(EntailmentInstructor):
    """A missing sentence counts as an unsupported one. The plain mean is best served by a single safe sentence."""

    def score_sentences(self, *args: Any, **columns: Any) -> list[list[float]]:
        rows = super().score_sentences(*args, **columns)
        return [[score * min(len(row) / SENTENCES, 1) for score in row] for row in rows]


def run_task(run: Run, args: argparse.Namespace, options: dict[str, Any]) -> Result:
    train_rows, eval_rows = (
        rows.rename_column("article", "prompt") for rows in splits(run, args, ["article", "highlights"])
    )
    reward: Instructor
    if run.task == "ROUGE-1":
        model, reward = "distilbert/distilgpt2", RougeInstructor("highlights", junk_penalty=0, allow_new_names=True)
        options = options | {"prompt_template": "{prompt}\nTL;DR:"}
    else:
        model, reward = "google-t5/t5-small", SeveralEntailed(window_sentences=1, max_windows=1)
        options = options | {"prompt_template": "summarize: {prompt}", "freeze_encoder": True}
    return learning_curve(
        OPTIONS | {"learning_rate": run.learning_rate, "seed": run.seed} | options,
        model=model,
        reward_funcs=reward,
        train_dataset=train_rows,
        eval_dataset=eval_rows.take(min(args.eval_rows, len(eval_rows))),
    )


def train(run: Run, args: argparse.Namespace) -> Result:
    steps = args.rollouts * ROLLOUT // MINIBATCH
    options = {
        **{"max_steps": steps, "eval_steps": steps if run.is_tuning else steps // 2, "logging_steps": 4},
        "eval_on_start": (run.arm, run.seed) == (CONTROL, SEEDS[0]),  # every run starts from the same model
    }
    return run_task(run, args, options | ARMS[run.arm])


def fragments(evaluation: Result) -> float:
    """The share of sentences with under four words."""
    return mean(len(sentence.split()) < 4 for text in evaluation["texts"] for sentence in split_sentences(text))


def main() -> None:
    parser = parser_for(__doc__, "credit_news")
    parser.add_argument("--rollouts", type=int, default=16)
    parser.add_argument("--eval_rows", type=int, default=128)
    parser.add_argument("--only", nargs="+", choices=LEARNING_RATES, default=list(LEARNING_RATES))
    args = parser.parse_args()
    arms = [(task, arm) for task in args.only for arm in ARMS if (task, arm) not in LEFT_OUT]
    results = study(train, args, arms, LEARNING_RATES)
    rows = []
    for (task, arm), seeds in results.items():
        control = results[task, CONTROL]
        halfway, after = ([seed["curve"][place]["reward"] for seed in seeds] for place in (-2, -1))
        control_ends = [final_reward(seed) for seed in control]
        leads = (interval(np.subtract(own, control_ends).tolist(), "+.3f") for own in (halfway, after))
        rows.append(
            [
                *(task, arm, f"{seeds[0]['learning_rate']:g}", f"{control[0]['curve'][0]['reward']:.3f}"),
                *(interval(halfway), interval(after), *(("", "") if arm == CONTROL else leads)),
                f"{mean(seed['curve'][-1]['sentences'] for seed in seeds):.1f}",
                f"{mean(fragments(seed['curve'][-1]) for seed in seeds):.0%}",
                f"{mean(seed['curve'][-1]['cut_off'] for seed in seeds):.0%}",
            ]
        )
    header = ["reward", "arm", "rate", "before", "halfway", "after", "lead from half", "lead from all"]
    print_table([*header, "sentences", "fragments", "cut off"], rows)
    plot(results, args.output_dir / "curves.png", "reward of the samples", "training")


if __name__ == "__main__":
    main()
