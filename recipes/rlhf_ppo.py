"""Train a model on any prompts, with rewards named on the command line.

accelerate launch recipes/rlhf_ppo.py --train_file prompts.jsonl --reward_funcs my_rewards.py:is_polite

With no arguments, distilgpt2 learns to finish the openings of film reviews on a positive note.
"""

from trl_ext import PPOConfig, PPOTrainer
from trl_ext.scripts.data_options import PromptData
from trl_ext.scripts.model_options import MetricOptions, ModelOptions, RewardOptions
from trl_ext.scripts.parsing import Options, parse_options, run_script
from trl_ext.scripts.text_run import RUN_DEFAULTS, train_and_report

OPTIONS = (PromptData, ModelOptions, RewardOptions, MetricOptions, PPOConfig)
DEFAULTS = {
    **RUN_DEFAULTS,
    "model_name_or_path": "distilbert/distilgpt2",
    "max_completion_length": 64,
    "max_steps": 160,
    "steps_per_generation": 4,
    "logging_steps": 4,
    "learning_rate": 3e-5,
    "use_kl_in_reward": True,
    "kl_coef": 0.03,
}
SAMPLE_DEFAULTS = {
    "reward_funcs": ["distilbert/distilbert-base-uncased-finetuned-sst-2-english:POSITIVE"],
    "max_completion_length": 24,
    "eval_temperature": 1.0,
}


def adapt_defaults(options: Options) -> Options:
    if not (options.get("train_file") or options.get("dataset_name")):
        return SAMPLE_DEFAULTS
    return {"reward_funcs": []}  # the user's own prompts need the user's own reward


def main() -> None:
    data, model, rewards, metrics, args = parse_options(
        OPTIONS,
        DEFAULTS,
        description=__doc__,
        run_name="ppo",
        adapt_defaults=adapt_defaults,
    )
    model.apply_to(args)
    tokenizer = model.tokenizer(args.trust_remote_code)
    splits = data.load(has_chat_template=bool(tokenizer.chat_template))
    has_references = data.reference_column in splits.eval.column_names
    trainer = PPOTrainer(
        model=model.model_name_or_path,
        reward_funcs=rewards.load(data.reference_column),
        args=args,
        train_dataset=splits.train,
        eval_dataset=splits.eval,
        processing_class=tokenizer,
        peft_config=model.peft_config(args.trust_remote_code),
        examiner=metrics.examiner(data.reference_column if has_references else None),
    )
    train_and_report(trainer, splits.test, (data, model, rewards, metrics))


if __name__ == "__main__":
    run_script(main)
