"""Train a ranker that chooses the slate with the best long-term value.

With no arguments it learns in the interest-evolution simulator. With --train_file it learns from click logs.
"""

from trl_ext import SlateQConfig, SlateQTrainer
from trl_ext.scripts.parsing import Options, parse_options, run_script
from trl_ext.scripts.slate_options import SlateData, SlateModel
from trl_ext.scripts.slate_run import train_and_report

OPTIONS = (SlateData, SlateModel, SlateQConfig)
DEFAULTS = {"save_steps": 0.25, "save_total_limit": 2, "logging_steps": 0.02, "report_to": "wandb"}
LOG_DEFAULTS = {"num_train_epochs": 10, "q_weight_decay": 10.0, "eval_strategy": "steps", "eval_steps": 0.1}
# An item's worth shows only in when sessions end, once in about a hundred slates: it takes many users to see it.
SIMULATOR_DEFAULTS = {
    "slate_size": 3,
    "max_steps": 4000,
    "num_envs": 1024,
    "per_device_train_batch_size": 1024,
    "hidden_size": 32,
    "weight_decay": 0.0,
    "q_weight_decay": 10.0,
    "eval_episodes": 4000,
}
# Without a time limit its sessions end, and need no discount. One step shows too little of their hidden budgets.
FUTURE_DEFAULTS = {"gamma": 1.0, "n_step": 3}


def adapt_defaults(options: Options) -> Options:
    if options.get("train_file") or options.get("dataset_name"):
        return LOG_DEFAULTS
    future = {} if options.get("target") == "myopic" or options.get("time_limit") else FUTURE_DEFAULTS
    exploration = {} if options.get("exploration") == "softmax" else {"exploration_fraction": 0.15}
    return SIMULATOR_DEFAULTS | future | exploration


def main() -> None:
    data, model, args = parse_options(
        OPTIONS,
        DEFAULTS,
        description=__doc__,
        run_name="slateq",
        adapt_defaults=adapt_defaults,
    )
    sources = data.sources(args, as_text=model.model_name_or_path is not None)
    trainer = SlateQTrainer(model.model_name_or_path, args, peft_config=model.peft_config(), **sources)
    train_and_report(trainer, sources.get("eval_env"), (data, model))


if __name__ == "__main__":
    run_script(main)
