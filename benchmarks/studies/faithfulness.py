"""ROUGE alone against ROUGE plus entailment: t5-small on SciTLDR, judged by another NLI model than the one that pays.

python benchmarks/studies/faithfulness.py --train_file train.jsonl.gz --eval_file validation.jsonl.gz
"""

import argparse
from statistics import mean
from typing import Any

from curves import plot
from protocol import SEEDS, Result, Run, interval, learning_curve, parser_for, print_table, splits, study

from trl_ext.evaluation import Examiner
from trl_ext.rewards import EntailmentInstructor, RougeInstructor
from trl_ext.rewards.sentences import split_words

LEARNING_RATES = (3e-4, 1e-3)
JUDGE = "facebook/bart-large-mnli"
# Both NLI models read the one sentence of the abstract that shares the most words, at a fifth of the default's cost.
ONE_WINDOW: dict[str, Any] = {"window_sentences": 1, "max_windows": 1}
ENTAILMENT_WEIGHTS = {"ROUGE": 0, "ROUGE + entailment": 0.2}
# Those of recipes/configs/summarize_scitldr.yaml.
OPTIONS = {
    **{"prompt_template": "summarize: {prompt}", "max_prompt_length": 256, "truncation": "right"},
    **{"max_completion_length": 48, "top_k": 50, "keep_sampling_mask": True, "missing_eos_penalty": 0.1},
    **{"generation_batch_size": 32, "per_device_train_batch_size": 8, "num_generations": 4},
    **{"adv_estimator": "sentence_rloo", "freeze_encoder": True, "use_kl_in_reward": True},
}
MEASURES = {"ROUGE-1": "rouge1", "faithfulness": "faithfulness", "copied": "copied"}


def copied_share(text: str, document: str, n: int = 4) -> float:
    """The share of the text's words that lie in a run of `n` words which the document has too."""
    words, source = split_words(text), f" {' '.join(split_words(document))} "
    starts = [start for start in range(len(words) - n + 1) if f" {' '.join(words[start : start + n])} " in source]
    return len({place for start in starts for place in range(start, start + n)}) / max(len(words), 1)


def copied(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
    return list(map(copied_share, completions, prompts))


def train(run: Run, args: argparse.Namespace) -> Result:
    train_rows, eval_rows = (
        rows.rename_column("document", "prompt") for rows in splits(run, args, ["document", "summary"])
    )
    weight, steps = ENTAILMENT_WEIGHTS[run.arm], 4 * args.rollouts
    plain_rouge = RougeInstructor(junk_penalty=0, allow_new_names=True)
    rewards = [plain_rouge, *([EntailmentInstructor(**ONE_WINDOW)] if weight else [])]
    options = {
        **{"max_steps": steps, "eval_steps": steps, "logging_steps": 16, "per_device_eval_batch_size": 40},
        **{"learning_rate": run.learning_rate, "seed": run.seed, "reward_weights": [1, weight][: len(rewards)]},
        "eval_on_start": not weight and run.seed == SEEDS[0],  # every run starts from the same model
    }
    judge = None if run.is_tuning else EntailmentInstructor(JUDGE, **ONE_WINDOW)
    return learning_curve(
        OPTIONS | options,
        model="google-t5/t5-small",
        reward_funcs=rewards,
        train_dataset=train_rows,
        eval_dataset=eval_rows.take(min(args.eval_rows, len(eval_rows))),
        examiner=Examiner("summary", faithfulness_model=judge, metrics=[copied]),
    )


def main() -> None:
    parser = parser_for(__doc__, "faithfulness")
    parser.add_argument("--rollouts", type=int, default=24)
    parser.add_argument("--eval_rows", type=int, default=160)
    args = parser.parse_args()
    results = study(train, args, [("SciTLDR", arm) for arm in ENTAILMENT_WEIGHTS], LEARNING_RATES)

    def row(name: str, rate: str, seeds: list[dict[str, float]]) -> list[str]:
        shares = [interval([seed[key] for seed in seeds]) for key in MEASURES.values()]
        tokens, cut_off = (mean(seed[key] for seed in seeds) for key in ("length", "cut_off"))
        return [name, rate, *shares, f"{tokens:.0f}", f"{cut_off:.0%}"]

    rows = [row("before", "", [results["SciTLDR", "ROUGE"][0]["curve"][0]])]
    for (_, arm), seeds in results.items():
        rows.append(row(arm, f"{seeds[0]['learning_rate']:g}", [seed["curve"][-1] for seed in seeds]))
    print_table(["arm", "rate", *MEASURES, "tokens", "cut off"], rows)
    plot(results, args.output_dir / "curves.png", "ROUGE-1 of the samples", "training", "rewards/RougeInstructor/mean")


if __name__ == "__main__":
    main()
