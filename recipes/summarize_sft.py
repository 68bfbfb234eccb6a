"""Train a summarizer on reference summaries. Its output folder is a --model_name_or_path for summarize_ppo.py.

accelerate launch recipes/summarize_sft.py --train_file train.jsonl --output_dir warm
"""

from trl_ext.scripts.data_options import SummaryData
from trl_ext.scripts.model_options import MetricOptions, ModelOptions
from trl_ext.scripts.parsing import Options, parse_options, run_script
from trl_ext.scripts.text_run import RUN_DEFAULTS, SUMMARY_DEFAULTS, summary_template, train_and_report
from trl_ext.sft.trainer import WarmStartConfig, WarmStartTrainer

OPTIONS = (SummaryData, ModelOptions, MetricOptions, WarmStartConfig)
DEFAULTS = {**RUN_DEFAULTS, **SUMMARY_DEFAULTS, "max_completion_length": None}  # that comes from the references


def adapt_defaults(options: Options) -> Options:
    return summary_template(options)


def main() -> None:
    data, model, metrics, args = parse_options(
        OPTIONS,
        DEFAULTS,
        description=__doc__,
        run_name="summarize-sft",
        adapt_defaults=adapt_defaults,
    )
    model.apply_to(args)
    tokenizer = model.tokenizer(args.trust_remote_code)
    splits = data.load(has_chat_template=bool(tokenizer.chat_template))
    trainer = WarmStartTrainer(
        model=model.model_name_or_path,
        args=args,
        train_dataset=splits.train,
        eval_dataset=splits.eval,
        processing_class=tokenizer,
        peft_config=model.peft_config(args.trust_remote_code),
        examiner=metrics.examiner(data.summary_column, args.trust_remote_code),
    )
    train_and_report(trainer, splits.test, (data, model, metrics))


if __name__ == "__main__":
    run_script(main)
