"""Train a ranker that chooses the slate with the best long-term value.

With no arguments it learns in the interest-evolution simulator. With --train_file it learns from click logs.
"""

from trl_ext import SlateQConfig, SlateQTrainer
from trl_ext.scripts.parsing import Options, parse_options, run_script
from trl_ext.scripts.slate_options import SlateData, SlateModel
from trl_ext.scripts.text_run import train_and_report
from trl_ext.slateq.defaults import log_defaults, simulator_defaults

OPTIONS = (SlateData, SlateModel, SlateQConfig)
DEFAULTS = {"save_steps": 0.25, "save_total_limit": 2, "report_to": "wandb"}
SIMULATOR = {"slate_size": 3, "num_envs": 1024, "eval_episodes": 4000}


def adapt_defaults(options: Options) -> Options:
    if options.get("train_file") or options.get("dataset_name"):
        return log_defaults(options)
    return SIMULATOR | simulator_defaults(options, has_time_limit=bool(options.get("time_limit")))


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
    train_and_report(trainer, None, (data, model))


if __name__ == "__main__":
    run_script(main)
