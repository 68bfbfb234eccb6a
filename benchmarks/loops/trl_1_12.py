"""TRL 1.12.0's PPO on a causal model, with the separate critic that it requires."""

import work
from datasets import Dataset
from pace import Pace
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from trl.experimental.ppo import PPOConfig, PPOTrainer


def main() -> None:
    given = work.arguments()
    tokenizer = work.load_tokenizer(given.model)
    prompts = Dataset.from_dict({"input_ids": tokenizer([r["prompt"] for r in work.read_rows(given.rows)]).input_ids})
    config = PPOConfig(
        **work.trainer_options(given),
        gradient_accumulation_steps=work.STEPS,  # this sets its rollout's size, so a rollout is one optimizer step
        **{"num_ppo_epochs": 1, "response_length": work.NEW_TOKENS, "kl_coef": 0.001, "num_sample_generations": 0},
        **{"total_episodes": work.ROLLOUTS * work.ROLLOUT, "local_rollout_forward_batch_size": work.ROLLOUT},
    )
    trainer = PPOTrainer(
        config,
        tokenizer,
        AutoModelForCausalLM.from_pretrained(given.model, dtype="float32"),
        None,
        work.small_reward_model(tokenizer),
        prompts,
        AutoModelForSequenceClassification.from_pretrained(given.model, dtype="float32", num_labels=1),
        eval_dataset=prompts,
        callbacks=[Pace(steps_per_rollout=1)],
    )
    # In the file's order, as on our side.
    trainer.dataloader = DataLoader(prompts, work.ROLLOUT, collate_fn=trainer.data_collator, drop_last=True)
    trainer.train()


if __name__ == "__main__":
    main()
