"""A chat model plays an OpenEnv environment on loopback: python examples/openenv_lock.py [MODEL [STEPS]]

It needs `pip install openenv`. `Lock` is the server's side. `RemoteLock` is what TRL would be given, and so are we.
"""

import random
import socket
import sys
import threading
from typing import Any

import uvicorn
from datasets import Dataset
from openenv.core import Action, Environment, GenericEnvClient, Observation, State, create_fastapi_app

from trl_ext import PPOConfig, PPOTrainer

SOLVED = [
    {"role": "user", "content": "The code is 12. Open the lock."},
    {"role": "assistant", "tool_calls": [{"function": {"name": "dial", "arguments": {"code": 12}}}]},
    {"role": "tool", "content": "It opens."},
    {"role": "assistant", "content": "Done."},
]


class Dial(Action):
    code: int


class Sign(Observation):
    text: str


class Lock(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, **_: Any) -> Sign:
        self.code = random.randint(10, 99)
        return Sign(text=f"The code is {self.code}. Open the lock.")

    def step(self, action: Dial, **_: Any) -> Sign:
        opens = action.code == self.code
        return Sign(text="It opens." if opens else "It stays shut.", reward=float(opens), done=opens)

    @property
    def state(self) -> State:
        return State()


class RemoteLock:
    def __init__(self, url: str) -> None:
        self.client = GenericEnvClient(base_url=url).sync()

    def reset(self, **_: Any) -> str:
        self.reward = 0.0
        return str(self.client.reset().observation["text"])

    def dial(self, code: int) -> str:
        """Try a code.

        Args:
            code: Two digits.
        """
        result = self.client.step({"code": code})
        self.reward = result.reward
        return str(result.observation["text"])

    def get_reward(self) -> float:
        return self.reward


def serve() -> str:
    """Gives the address."""
    listener = socket.create_server(("127.0.0.1", 0))
    app = create_fastapi_app(Lock, Dial, Sign, max_concurrent_envs=8)  # a session for each episode of a batch
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws_ping_interval=None))
    threading.Thread(target=server.run, args=([listener],), daemon=True).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


if __name__ == "__main__":
    model, url = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct", serve()
    args = PPOConfig(
        "runs/lock",
        max_steps=int(sys.argv[2]) if len(sys.argv) > 2 else 6,
        adv_estimator="grpo",
        learning_rate=1e-5,
        max_completion_length=40,
        max_turns=2,
        logging_steps=1,
    )
    rows = Dataset.from_dict({"prompt": [[*SOLVED, {"role": "user", "content": ""}]] * 64})
    PPOTrainer(model, args=args, train_dataset=rows, environment_factory=lambda: RemoteLock(url)).train()
