"""Train a reward model on your own labels: preference pairs, labelled steps, or error spans.

accelerate launch recipes/reward_model.py --train_file labels.jsonl --output_dir runs/reward

The columns tell the kind: prompt, chosen, rejected; or prompt, completions, labels; or prompt, completion, spans.
With a document in place of the prompt, spans train a checker that reads each sentence against it.
"""

from trl_ext.reward_training.config import RewardTrainingConfig
from trl_ext.reward_training.trainer import trainer_class
from trl_ext.scripts.model_options import ModelOptions
from trl_ext.scripts.parsing import parse_options, run_script
from trl_ext.scripts.reward_run import LabelData, defaults_for_labels, train_and_judge
from trl_ext.scripts.text_run import RUN_DEFAULTS

OPTIONS = (LabelData, ModelOptions, RewardTrainingConfig)
DEFAULTS = {**RUN_DEFAULTS, "model_name_or_path": "distilbert/distilbert-base-uncased"}


def main() -> None:
    data, model, args = parse_options(
        OPTIONS, DEFAULTS, description=__doc__, run_name="reward", adapt_defaults=defaults_for_labels
    )
    model.apply_to(args)
    tokenizer = model.tokenizer(args.trust_remote_code)
    splits = data.load(has_chat_template=bool(tokenizer.chat_template))
    trainer = trainer_class(splits.train)(
        model=model.model_name_or_path,
        args=args,
        train_dataset=splits.train,
        eval_dataset=splits.eval,
        processing_class=tokenizer,
        peft_config=model.peft_config(args.trust_remote_code),
    )
    train_and_judge(trainer, splits.test, (data, model))


if __name__ == "__main__":
    run_script(main)
