"""Train a summarizer: on the references, and then with PPO, which pays each sentence for content and support.

accelerate launch recipes/summarize_ppo.py
accelerate launch recipes/summarize_ppo.py --config recipes/configs/summarize_scitldr.yaml --train_file train.jsonl
"""

from trl_ext import PPOConfig, PPOTrainer
from trl_ext.ppo.defaults import TO_SUMMARIZE
from trl_ext.scripts.data_options import SummaryData
from trl_ext.scripts.estimator_defaults import job_defaults
from trl_ext.scripts.model_options import MetricOptions, ModelOptions, RewardOptions
from trl_ext.scripts.parsing import Options, parse_options, run_script
from trl_ext.scripts.text_run import RUN_DEFAULTS, SUMMARY_DEFAULTS, SUMMARY_REWARDS, summary_template, train_and_report

OPTIONS = (SummaryData, ModelOptions, RewardOptions, MetricOptions, PPOConfig)
DEFAULTS = {**RUN_DEFAULTS, **SUMMARY_DEFAULTS, **SUMMARY_REWARDS, **TO_SUMMARIZE}


def adapt_defaults(options: Options) -> Options:
    return summary_template(options) | job_defaults(options, of_documents=True)


def main() -> None:
    data, model, rewards, metrics, args = parse_options(
        OPTIONS,
        DEFAULTS,
        description=__doc__,
        run_name="summarize",
        adapt_defaults=adapt_defaults,
    )
    model.apply_to(args)
    tokenizer = model.tokenizer(args.trust_remote_code)
    splits = data.load(has_chat_template=bool(tokenizer.chat_template), needs_references=False)
    references = data.references_in(splits.eval)
    trainer = PPOTrainer(
        model=model.model_name_or_path,
        reward_funcs=rewards.load(data.references_in(splits.train), args.trust_remote_code),
        args=args,
        train_dataset=splits.train,
        eval_dataset=splits.eval,
        processing_class=tokenizer,
        peft_config=model.peft_config(args.trust_remote_code),
        examiner=metrics.examiner(references, args.trust_remote_code, None if references else "prompt"),
    )
    train_and_report(trainer, splits.test, (data, model, rewards, metrics))


if __name__ == "__main__":
    run_script(main)
