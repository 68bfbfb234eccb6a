"""Train a summarizer with PPO, paying each sentence for what it adds.

accelerate launch recipes/summarize_ppo.py
accelerate launch recipes/summarize_ppo.py --config recipes/configs/summarize_scitldr.yaml --train_file train.jsonl
"""

from trl_ext import PPOConfig, PPOTrainer
from trl_ext.scripts.data_options import SummaryData
from trl_ext.scripts.estimator_defaults import estimator_defaults, supervision_defaults
from trl_ext.scripts.lengths import fit_length
from trl_ext.scripts.model_options import MetricOptions, ModelOptions, RewardOptions, is_encoder_decoder, trains_adapter
from trl_ext.scripts.parsing import Options, parse_options, run_script
from trl_ext.scripts.text_run import RUN_DEFAULTS, SUMMARY_DEFAULTS, summary_template, train_and_report

OPTIONS = (SummaryData, ModelOptions, RewardOptions, MetricOptions, PPOConfig)
DEFAULTS = {
    **RUN_DEFAULTS,
    **SUMMARY_DEFAULTS,
    "max_completion_length": None,  # from the references
    "max_steps": 160,
    "steps_per_generation": 4,
    "num_generations": 4,
    "logging_steps": 4,
    "temperature": 0.5,  # at 1, samples seldom loop where greedy outputs do, and the reward never sees it
    "top_k": 50,
    "use_kl_in_reward": True,
    "missing_eos_penalty": 0.3,
}


def adapt_defaults(options: Options) -> Options:
    defaults = summary_template(options) | estimator_defaults(options) | supervision_defaults(options)
    if is_encoder_decoder(options):
        return defaults | {"freeze_encoder": True, "learning_rate": 3e-4}
    return defaults | {"learning_rate": 1e-4 if trains_adapter(options) else 1e-5}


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
    splits = data.load(has_chat_template=bool(tokenizer.chat_template))
    fit_length(args, splits.train, data.summary_column, tokenizer)
    trainer = PPOTrainer(
        model=model.model_name_or_path,
        reward_funcs=rewards.load(data.summary_column),
        args=args,
        train_dataset=splits.train,
        eval_dataset=splits.eval,
        processing_class=tokenizer,
        peft_config=model.peft_config(args.trust_remote_code),
        examiner=metrics.examiner(data.summary_column),
    )
    train_and_report(trainer, splits.test, (data, model, rewards, metrics))


if __name__ == "__main__":
    run_script(main)
