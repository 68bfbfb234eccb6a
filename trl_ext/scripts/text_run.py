"""A recipe from its trainer on, and the defaults that recipes of text share."""

from collections.abc import Callable, Sequence
from typing import Any

import wandb

from trl_ext.evaluation.report import Report
from trl_ext.options.defaults import EVALUATING, SAVING, Options
from trl_ext.scripts.model_options import is_encoder_decoder
from trl_ext.scripts.progress import show_progress
from trl_ext.training.judged import JudgedTrainer
from trl_ext.training.summarizing import OF_DOCUMENTS, document_defaults

RUN_DEFAULTS: Options = {
    "model_name_or_path": "google-t5/t5-small",
    "per_device_eval_batch_size": 32,
    **EVALUATING,
    **SAVING,
    "report_to": "wandb",
}
SUMMARY_DEFAULTS: Options = OF_DOCUMENTS | {"max_completion_length": 64}
SUMMARY_REWARDS: Options = {"reward_funcs": ["content", "support"]}


def summary_template(options: Options) -> Options:
    """The prompt that suits the model."""
    return {"prompt_template": document_defaults(is_encoder_decoder(options))["prompt_template"]}


def train_and_report(
    trainer: JudgedTrainer, test_dataset: Any, options: Sequence[Any], amend: Callable[[Report], Report] | None = None
) -> None:
    """Train and report, with a progress bar. `options` are the recipe's other dataclasses, for the report."""
    trainer.args.note_recipe(options)
    show_progress(trainer, trainer.watched)
    test = trainer.check_test_data(test_dataset)  # now, and not after the training
    trainer.train()
    report = trainer.assess(test)
    report = trainer.publish(amend(report) if amend else report)
    if trainer.is_world_process_zero():
        wandb.finish()
        print(report, flush=True)
        print(f"{trainer.args.output_dir} holds {report.figures['kept']}, with report.json and curves.png.", flush=True)
    if trainer.args.push_to_hub:
        trainer.push_to_hub()
    if not hasattr(getattr(trainer, "vllm_generation", None), "llm"):  # a colocated vLLM ends the groups at exit
        trainer.accelerator.end_training()
