"""Train a model on any prompts, with rewards, tools and environments named on the command line.

accelerate launch recipes/rlhf_ppo.py --train_file prompts.jsonl --reward_funcs my_rewards.py:is_polite

With no arguments, distilgpt2 learns to finish the openings of film reviews on a positive note.
"""

from trl_ext import PPOConfig, PPOTrainer
from trl_ext.ppo.defaults import ON_PROMPTS
from trl_ext.scripts.agent_options import AgentOptions
from trl_ext.scripts.data_options import PromptData
from trl_ext.scripts.estimator_defaults import job_defaults
from trl_ext.scripts.model_options import MetricOptions, ModelOptions
from trl_ext.scripts.parsing import Options, parse_options, run_script
from trl_ext.scripts.text_run import RUN_DEFAULTS, train_and_report

OPTIONS = (PromptData, ModelOptions, AgentOptions, MetricOptions, PPOConfig)
DEFAULTS = {**RUN_DEFAULTS, **ON_PROMPTS, "model_name_or_path": "distilbert/distilgpt2"}
SAMPLE_DEFAULTS = {
    "reward_funcs": ["distilbert/distilbert-base-uncased-finetuned-sst-2-english:POSITIVE"],
    "max_completion_length": 24,
    "eval_temperature": 1.0,
}


def adapt_defaults(options: Options) -> Options:
    has_data = options.get("train_file") or options.get("dataset_name") or options.get("environment")
    of_the_data: Options = {"reward_funcs": []} if has_data else SAMPLE_DEFAULTS  # own prompts need their own reward
    has_episodes = options.get("tools") or options.get("environment")
    job = options | {"reward_funcs": []} if has_episodes else of_the_data | options  # episodes are not summaries
    return job_defaults(job, of_documents=False) | of_the_data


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
    splits = rewards.splits(data, has_chat_template=bool(tokenizer.chat_template))
    has_references = data.reference_column in splits.eval.column_names
    trainer = PPOTrainer(
        model=model.model_name_or_path,
        reward_funcs=rewards.load(data.reference_column, args.trust_remote_code),
        args=args,
        train_dataset=splits.train,
        eval_dataset=splits.eval,
        processing_class=tokenizer,
        peft_config=model.peft_config(args.trust_remote_code),
        tools=rewards.load_tools(),
        environment_factory=rewards.factory(),
        examiner=metrics.examiner(data.reference_column if has_references else None, args.trust_remote_code),
    )
    train_and_report(trainer, splits.test, (data, model, rewards, metrics))


if __name__ == "__main__":
    run_script(main)
