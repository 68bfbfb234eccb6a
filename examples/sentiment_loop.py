"""TRL 0.11's sentiment tutorial as a loop of your own: python examples/sentiment_loop.py [MODEL [STEPS [JUDGE]]]

The policy continues the openings of film reviews, and a classifier pays it for being positive.
"""

import random
import sys

from transformers import pipeline

from trl_ext import PPOConfig, PPOTrainer

SUBJECTS = ["This film", "The plot", "The acting", "The ending", "The script", "The music", "The sequel", "The cast"]
VERBS = ["was", "is", "felt", "seemed", "turned out to be", "left me"]

if __name__ == "__main__":
    model = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
    steps = int(sys.argv[2]) if len(sys.argv) > 2 else 30
    judge = sys.argv[3] if len(sys.argv) > 3 else "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    sentiment = pipeline("text-classification", judge, top_k=None)
    args = PPOConfig(
        "runs/sentiment",
        learning_rate=2e-5,
        generation_batch_size=32,
        max_completion_length=16,
        use_kl_in_reward=True,
        kl_coef=0.05,
        logging_strategy="no",
    )
    trainer, draw = PPOTrainer(model, args=args), random.Random(args.process_index)
    for step in range(steps):
        prompts = [f"{draw.choice(SUBJECTS)} {draw.choice(VERBS)}" for _ in range(32 // args.world_size)]
        completions = trainer.generate(prompts)
        reviews = [prompt + completion.text for prompt, completion in zip(prompts, completions, strict=True)]
        rewards = [next(each["score"] for each in row if each["label"] == "POSITIVE") for row in sentiment(reviews)]
        metrics = trainer.step(prompts, completions, rewards)
        print(f"step {step}: reward {metrics['reward']:.2f}, KL {metrics['kl']:.2f}, {reviews[0]!r}")
    trainer.finish()
    trainer.save_model()
