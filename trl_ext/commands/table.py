"""The commands of `trl-ext`. Importing this loads none of them."""

import sys
from contextlib import redirect_stdout
from importlib import import_module
from runpy import run_path
from typing import Any, NamedTuple

from trl_ext.shipped import RECIPES


class Command(NamedTuple):
    target: str
    """A recipe's file, or a module. Either has a `main`."""
    summary: str

    @property
    def is_recipe(self) -> bool:
        return self.target.endswith(".py")

    def load(self) -> dict[str, Any]:
        """The names that it defines."""
        # W&B and DeepSpeed print notices as they are imported, which would end up among a command's results.
        with redirect_stdout(sys.stderr):
            return run_path(str(RECIPES / self.target)) if self.is_recipe else vars(import_module(self.target))


TRAINING = {
    "summarize": Command("summarize_ppo.py", "a summarizer, with PPO and a reward for each sentence"),
    "summarize-sft": Command("summarize_sft.py", "a summarizer, on reference summaries, as a start for PPO"),
    "summarize-rank": Command("summarize_rank.py", "a ranking head that picks the best of a summarizer's samples"),
    "ppo": Command("rlhf_ppo.py", "any model on any prompts, with rewards named by flags"),
    "reward": Command(
        "reward_model.py", "a reward model or a checker, on preference pairs, labelled steps or error spans"
    ),
    "dialogue": Command("dialogue_ppo.py", "a dialogue policy, by imitation and then with multi-turn PPO"),
    "slateq": Command("slateq_rank.py", "a slate ranker, in the simulator or on click logs"),
}
WITH_A_MODEL = {
    "check": Command("trl_ext.commands.check", "probe rewards with degenerate texts before training on them"),
    "evaluate": Command("trl_ext.commands.evaluate", "score a summarizer on held-out rows, or a ranker on click logs"),
    "compare": Command("trl_ext.commands.compare", "compare two runs or models on the same rows"),
    "predict": Command("trl_ext.commands.predict", "summarize a file, or standard input"),
    "export": Command("trl_ext.commands.export", "merge an adapter into its model, and write a model card"),
    "rank": Command("trl_ext.commands.rank", "rank the candidates in a file with a slate ranker"),
}
TOOLS = {
    "launch": Command("trl_ext.commands.launch", "run a recipe on several GPUs"),
    "copy": Command("trl_ext.commands.copy_out", "list the shipped recipes and configs, or copy one out to edit"),
    "webui": Command("trl_ext.webui", "set runs up, start them and inspect them in a browser"),
    "env": Command("trl_ext.commands.env", "print versions and hardware, for a bug report"),
}
COMMANDS = TRAINING | WITH_A_MODEL | TOOLS
