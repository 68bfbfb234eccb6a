"""One pass of `generate` and `step` over a file's documents, with distilgpt2."""

import json
import sys
from pathlib import Path

from trl_ext import PPOConfig, PPOTrainer

if __name__ == "__main__":
    prompts = [json.loads(line)["document"][:200] for line in Path(sys.argv[1]).read_text().splitlines()]
    args = PPOConfig("run", max_completion_length=24, use_kl_in_reward=True, save_strategy="no", report_to="none")
    trainer = PPOTrainer("distilbert/distilgpt2", args=args)
    for start in range(0, len(prompts), 16):
        completions = trainer.generate(prompts[start : start + 16])
        trainer.step(prompts[start : start + 16], completions, [len(each.text) / 100 for each in completions])
    trainer.finish()
