"""Train a dialogue policy: imitate the system's turns in a corpus, then improve with PPO against a simulated user.

trl-ext dialogue --data_dir examples/rentals
trl-ext dialogue --config recipes/configs/dialogue_multiwoz.yaml --data_dir multiwoz
trl-ext dialogue --model_name_or_path runs/dialogue-1 --eval_only

With no arguments it learns in a small built-in town.
"""

from dataclasses import fields
from functools import partial

from trl_ext import PPOConfig, PPOTrainer
from trl_ext.dialogue.imitation import ImitationOptions
from trl_ext.dialogue.model import has_act_vocabulary, reply_length
from trl_ext.models.loading import load_config, load_tokenizer
from trl_ext.scripts import trained
from trl_ext.scripts.dialogue_options import DialogueData, DialogueModel, goal_rows, varied_goal_rows
from trl_ext.scripts.dialogue_run import evaluate_and_report, train_and_report
from trl_ext.scripts.dialogue_start import starting_policy, trained_domains
from trl_ext.scripts.parsing import Options, parse_options, run_script

OPTIONS = (DialogueData, DialogueModel, ImitationOptions, PPOConfig)
DEFAULTS = {
    "keep_history": False,
    "max_completion_length": 10,
    "max_steps": 160,
    "per_device_train_batch_size": 32,
    "per_device_eval_batch_size": 256,
    "steps_per_generation": 8,
    "logging_steps": 1,  # so that no two rollouts are averaged, whatever their length
    "learning_rate": 1.5e-3,
    "critic_learning_rate": 3e-3,
    "vf_coef": 1.0,
    "lam": 0.9,
    "use_kl_loss": True,
    "kl_loss_coef": 0.005,
    "eval_strategy": "steps",
    "eval_steps": 0.25,
    "save_steps": 0.25,
    "save_total_limit": 2,
    "report_to": "wandb",
}
# A Hub model spells an act in several tokens, and is far larger.
PRETRAINED_DEFAULTS = {
    "max_completion_length": 40,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 64,
    "gradient_accumulation_steps": 8,
    "steps_per_generation": 32,
    "learning_rate": 1e-5,
    "critic_learning_rate": 1e-3,
}
PRETRAINED_IMITATION = {"imitation_learning_rate": 1e-4, "imitation_batch_size": 16}
# What --eval_only has no use for.
TRAINING_ONLY = trained.TRAINING_ONLY.union(spec.name for spec in fields(ImitationOptions)) - {
    *("output_dir", "overwrite_output_dir", "max_turns", "report_to", "disable_tqdm", "ddp_backend")
}


def adapt_defaults(options: Options) -> Options:
    if not (name := options.get("model_name_or_path")):
        return {}
    hub_options = {"revision": options.get("model_revision"), "trust_remote_code": options.get("trust_remote_code")}
    load_config(name, **hub_options)  # it names a wrong path more plainly than the tokenizer would
    tokenizer = load_tokenizer(name, **hub_options)
    trained_length = {"max_completion_length": length} if (length := reply_length(tokenizer)) else {}
    if has_act_vocabulary(tokenizer):
        return trained_length
    imitates = not (options.get("skip_imitation") or options.get("eval_only"))
    return PRETRAINED_DEFAULTS | (PRETRAINED_IMITATION if imitates else {}) | trained_length


def main() -> None:
    parse = partial(
        parse_options, OPTIONS, DEFAULTS, description=__doc__, run_name="dialogue", adapt_defaults=adapt_defaults
    )
    data, model, imitation, args = parse()
    if model.eval_only:
        data, model, imitation, args = parse(training_only=TRAINING_ONLY)
    task = data.load(args.max_turns, trained_domains(model, args))
    start = starting_policy(task, model, imitation, args)
    trainer = PPOTrainer(
        model=start.model,
        args=args,
        train_dataset=varied_goal_rows(task.train, at_least=args.generation_batch_size),
        eval_dataset=goal_rows(task.validation),
        processing_class=start.tokenizer,
        peft_config=start.peft_config,
        environment_factory=task.environment,
    )
    finish = evaluate_and_report if model.eval_only else train_and_report
    finish(trainer, task, (data, model, imitation))


if __name__ == "__main__":
    run_script(main)
