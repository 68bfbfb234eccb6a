"""Multi-turn PPO with an environment of your own: python examples/guessing_game.py [MODEL [STEPS]]"""

import random
import sys
from typing import Any

from trl_ext import PPOConfig, PPOTrainer
from trl_ext.ppo import Step


class GuessTheDigit:
    def reset(self, seed: int, **row: Any) -> str:
        self.secret = random.Random(seed).randint(1, 9)
        return "I am thinking of a digit from 1 to 9.\nYour guess:"

    def step(self, text: str) -> Step:
        guess = next((int(character) for character in text if character in "123456789"), None)
        if guess is None:
            return Step("\nThat is no digit.\nYour guess:", reward=-0.2, metrics={"won": 0})
        if guess == self.secret:
            return Step("", reward=1.0, done=True, metrics={"won": 1})
        return Step(f"\n{'Higher' if guess < self.secret else 'Lower'}.\nYour guess:", reward=-0.1, metrics={"won": 0})


if __name__ == "__main__":
    model = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
    steps = int(sys.argv[2]) if len(sys.argv) > 2 else 200
    limits: dict[str, Any] = {"max_steps": steps, "max_turns": 4, "max_completion_length": 1}
    args = PPOConfig("runs/guessing", learning_rate=3e-5, use_kl_in_reward=True, **limits)
    PPOTrainer(model, args=args, environment_factory=GuessTheDigit).train()
