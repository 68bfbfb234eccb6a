"""Our side of each comparison."""

import argparse
import runpy
import sys
from typing import Any

import work
from datasets import Dataset
from pace import Pace
from transformers import trainer as trainer_module

from trl_ext import PPOConfig, PPOTrainer
from trl_ext.rewards import RougeInstructor
from trl_ext.shipped import RECIPE_CONFIGS, RECIPES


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


def shipped_recipe(given: argparse.Namespace) -> None:
    """The recipe and its SciTLDR config, without the evaluations and checkpoints that the peers' loops lack too."""
    trainer_module.DEFAULT_CALLBACKS.append(Pace)
    flags = {
        **{"config": RECIPE_CONFIGS / "summarize_scitldr.yaml", "model_name_or_path": given.model},
        **{"train_file": given.rows, "eval_file": given.rows, "max_eval_samples": 1, "output_dir": given.output_dir},
        **{"eval_strategy": "no", "save_strategy": "no", "report_to": "none", "seed": given.seed, "bf16": given.bf16},
    }
    flags |= {"learning_rate": given.learning_rate} if given.learning_rate else {}
    sys.argv[1:] = [f"--{name}={value}" for name, value in flags.items()]
    runpy.run_path(str(RECIPES / "summarize_ppo.py"), run_name="__main__")


if __name__ == "__main__":
    arguments = work.arguments()
    (shipped_recipe if arguments.job == "t5_default_recipe" else same_work)(arguments)
