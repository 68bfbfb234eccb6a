"""The `trl-ext` command. It imports nothing heavy until a command is chosen."""

import os
import sys

from trl_ext import __version__
from trl_ext.commands.table import COMMANDS, TOOLS, TRAINING, WITH_A_MODEL
from trl_ext.errors import UsageError, did_you_mean, exit_on_mistake, require_extra


def main() -> None:
    name, *flags = sys.argv[1:] or ["--help"]
    try:
        with exit_on_mistake():
            _run(name, flags)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)


def _run(name: str, flags: list[str]) -> None:
    if name == "help" and flags:
        name, flags = flags[0], ["--help"]
    if name in ("-h", "--help", "help", "--version"):
        print(__version__ if name == "--version" else _overview())
        return
    if name not in COMMANDS:
        raise UsageError(f'"{name}" is not a command.{did_you_mean(name, COMMANDS)} See trl-ext --help.')
    if name == "webui":
        require_extra("webui", "gradio", "trl-ext webui")
    sys.argv = [f"trl-ext {name}", *flags]
    command = COMMANDS[name].load()["main"]
    if name in TOOLS:  # they start without the trainers, which `parsing` imports
        command()
    else:
        from trl_ext.scripts.parsing import run_script

        run_script(command)


def _overview() -> str:
    lines = ["usage: trl-ext COMMAND [options]", "", "Reinforcement learning recipes on top of Hugging Face TRL."]
    for heading, commands in (("Train", TRAINING), ("Use a model", WITH_A_MODEL), ("Tools", TOOLS)):
        lines += ["", f"{heading}:", *(f"  {name:<15}{command.summary}" for name, command in commands.items())]
    return "\n".join(
        [*lines, "", "`trl-ext COMMAND --help` lists a command's options. `--version` prints the version."]
    )


if __name__ == "__main__":
    main()
