"""Our side of each comparison."""

import argparse
from typing import Any

import work
from datasets import Dataset
from pace import Pace

from trl_ext import PPOConfig, PPOTrainer
from trl_ext.rewards import RougeInstructor


def same_work(given: argparse.Namespace) -> None:
    tokenizer = work.load_tokenizer(given.model)
    options: dict[str, Any] = {"use_kl_in_reward": True}
    rewards: dict[str, Any] = {"reward_funcs": RougeInstructor()}
    if given.job in ("grpo", "chat_lora"):
        options, rewards = {"adv_estimator": "grpo", "num_generations": work.GROUP}, {"reward_funcs": work.rouge1}
    elif given.job == "causal_ppo":
        options |= {"critic_model_name_or_path": given.model, "gradient_accumulation_steps": work.STEPS}
        rewards = {"reward_funcs": work.small_reward_model(tokenizer), "reward_processing_classes": tokenizer}
    args = PPOConfig(**work.grpo_options(given) | options)
    args.is_resolved = True  # the peers' plain defaults, for the same work
    PPOTrainer(
        given.model,
        args=args,
        train_dataset=Dataset.from_list(work.read_rows(given.rows)),
        processing_class=tokenizer,
        peft_config=work.adapter(given),
        callbacks=[Pace(1 if given.job == "causal_ppo" else work.STEPS)],
        **rewards,
    ).train()


if __name__ == "__main__":
    same_work(work.arguments())
