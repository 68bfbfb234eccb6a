"""The `trl-ext` command. It imports nothing heavy until a command is chosen."""

import argparse
import runpy
import sys

from trl_ext import __version__
from trl_ext.shipped import RECIPES

# name: (a recipe's file, or a module of trl_ext.scripts; what it does)
_COMMANDS = {
    "summarize": ("summarize_ppo.py", "train a summarizer with PPO and a sentence-level instructor"),
    "summarize-sft": ("summarize_sft.py", "train a summarizer on reference summaries, as a start for PPO"),
    "ppo": ("rlhf_ppo.py", "train on any prompts, with rewards named on the command line"),
    "check": ("check", "probe rewards with degenerate texts before training on them"),
    "dialogue": ("dialogue_ppo.py", "train a dialogue policy by imitation, and then with multi-turn PPO"),
    "slateq": ("slateq_rank.py", "train a slate ranker on the simulator or on click logs"),
    "rank": ("rank", "rank the candidates in a file with a trained slate ranker"),
    "webui": ("webui", "set runs up, start them and inspect them in a browser"),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="trl-ext", description="Reinforcement learning recipes on top of TRL.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    command = parser.parse_args(sys.argv[1:2]).command
    target = _COMMANDS[command][0]
    sys.argv = [f"trl-ext {command}", *sys.argv[2:]]
    if command == "webui":  # it serves its page first, and loads the trainers meanwhile
        from trl_ext.webui import main as serve

        return serve()
    if target.endswith(".py"):
        script = runpy.run_path(str(RECIPES / target))
    else:
        script = runpy.run_module(f"trl_ext.scripts.{target}")
    from trl_ext.scripts.parsing import run_script

    return run_script(script["main"])


if __name__ == "__main__":
    main()
