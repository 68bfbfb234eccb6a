"""A text recipe from start to end: evaluate, train, save, evaluate again and report."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import wandb
from datasets import Dataset
from transformers import TrainerCallback, TrainerState, TrainingArguments

from trl_ext.errors import UsageError
from trl_ext.evaluation.verdict import judge
from trl_ext.ppo.trainer import PPOTrainer
from trl_ext.scripts.keeping import KeepBest
from trl_ext.scripts.model_options import is_encoder_decoder
from trl_ext.scripts.outcome import log_outcome, print_outcome
from trl_ext.scripts.parsing import Options
from trl_ext.scripts.progress import show_progress
from trl_ext.scripts.report import plot_curves, print_table, write_report
from trl_ext.sft.trainer import WarmStartTrainer

logger = logging.getLogger(__name__)

RUN_DEFAULTS: Options = {
    "model_name_or_path": "google-t5/t5-small",
    "per_device_train_batch_size": 8,
    "per_device_eval_batch_size": 32,
    "eval_strategy": "steps",
    "eval_steps": 0.25,
    "save_steps": 0.25,
    "save_total_limit": 2,
    "report_to": "wandb",
}
SUMMARY_DEFAULTS: Options = {"max_prompt_length": 512, "truncation": "right", "max_completion_length": 64}

_SHOWN = ("reward", "kl", "entropy", "eval_reward", "eval_rouge1", "eval_cut_off", "test_reward", "test_rouge1")
_PLOTTED = (
    *("reward", "eval_reward", "eval_rouge1", "kl", "entropy", "completions/mean_length", "completions/clipped_ratio"),
    *("clip_ratio/region_mean", "value_loss", "explained_variance", "loss", "tokens_per_second"),
)


def summary_template(options: Options) -> Options:
    """The prompt that suits the model: T5's prefix, or an instruction."""
    if is_encoder_decoder(options):
        return {"prompt_template": "summarize: {document}"}
    return {"prompt_template": "Summarize this text.\n\n{document}\n\nSummary:"}


class _EvaluateFirst(TrainerCallback):
    """Measures "before" once the model is placed and the trackers run. A resumed run has it from its checkpoint."""

    def __init__(self, trainer: PPOTrainer | WarmStartTrainer, splits: dict[str, Dataset | None]) -> None:
        self._trainer, self._splits = trainer, splits

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        if state.global_step == 0:
            for split, dataset in self._splits.items():
                self._trainer.evaluate(dataset, metric_key_prefix=split)


def train_between_evaluations(
    trainer: PPOTrainer | WarmStartTrainer, test_dataset: Dataset | None, shown: Sequence[str], options: Sequence[Any]
) -> dict[str, Any]:
    """Evaluate, train, choose the model, save it and evaluate it. Returns what a report says of the training itself."""
    keeps_best = trainer.args.keep_model == "best"
    if not keeps_best and trainer.args.load_best_model_at_end:
        raise UsageError("--keep_model last and --load_best_model_at_end contradict each other. Leave one out.")
    splits = {"eval": None} | ({} if test_dataset is None else {"test": test_dataset})
    show_progress(trainer, shown)
    trainer.add_callback(_EvaluateFirst(trainer, splits))
    keeper, trainer.chooses_best = KeepBest(trainer), False
    if keeps_best:
        trainer.add_callback(keeper)
    seconds = trainer.train().metrics["train_runtime"]
    steps = trainer.state.global_step
    if not trainer.evaluator.has_seen("eval", steps):
        trainer.evaluate()
    last = trainer.comparison("eval")  # before the choice, which would flatter the verdict
    facts = judge(last).for_report() | {"steps": steps, "train_seconds": seconds}
    if keeps_best and (folder := keeper.take_best()):
        facts["last"] = last | {"folder": folder.name}
    trainer.save_without_push()  # which waits for the report
    for split, dataset in splits.items():
        if not trainer.evaluator.has_seen(split, trainer.weights_step):
            trainer.evaluate(dataset, metric_key_prefix=split)
    return facts | {"best_step": trainer.weights_step, "kept": _in_words(trainer.weights_step, steps)}


def _in_words(kept: int, steps: int) -> str:
    if kept == steps:
        return f"the model of the last step, {steps}"
    return (
        f"the model of step {kept} of {steps}, the best that was evaluated"
        if kept
        else "the model from before training"
    )


def train_and_report(
    trainer: PPOTrainer | WarmStartTrainer, test_dataset: Dataset | None, options: Sequence[Any]
) -> None:
    """`options` are the recipe's other dataclasses, for the report."""
    args = trainer.args
    shown = _SHOWN if hasattr(args, "adv_estimator") else ("loss", *_SHOWN)
    facts = train_between_evaluations(trainer, test_dataset, shown, options)
    if trainer.is_world_process_zero():
        results = {"eval": _comparison(trainer, "eval", trainer.eval_dataset)}
        if test_dataset is not None:
            results["test"] = _comparison(trainer, "test", test_dataset)
        report = results["eval"] | {"test": results.get("test")} | facts
        write_report(args, options, report)
        plot_curves(trainer.state.log_history, _PLOTTED, Path(args.output_dir) / "curves.png")
        log_outcome(args, report)
        wandb.finish()
        for split, result in results.items():
            _print_comparison(f"{'Validation' if split == 'eval' else 'Test'}: {facts['kept']}", result)
        logger.info("report.json, curves.png and the predictions are in %s", args.output_dir)
        print_outcome(report, args.output_dir)
    if args.push_to_hub:
        trainer.push_to_hub()
    trainer.accelerator.end_training()


def _comparison(trainer: PPOTrainer | WarmStartTrainer, split: str, rows: Dataset) -> dict[str, Any]:
    lead = {"lead": trainer.examiner.lead_baseline(rows)} if trainer.examiner.reference_column else {}
    return trainer.comparison(split) | lead


def _print_comparison(title: str, result: dict[str, Any]) -> None:
    rows = []
    for name, after in result["after"].items():
        gain = result.get("gain", {}).get(name, {})
        change = None if gain.get("gain") is None else f"{gain['gain']:+.4f}"
        interval = None if gain.get("low") is None else f"{gain['low']:+.4f} to {gain['high']:+.4f}"
        rows.append(
            [name, result.get("before", {}).get(name), after, change, interval, result.get("lead", {}).get(name)]
        )
    columns = 6 if "lead" in result else 5
    header = ["metric", "before", "after", "gain", "95% interval", "lead"]
    print_table(title, header[:columns], [row[:columns] for row in rows])
