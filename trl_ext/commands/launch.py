"""Run a recipe on several GPUs, through accelerate.

  trl-ext launch summarize --train_file train.csv
  trl-ext launch --config_file deepspeed_zero3 --num_processes 4 summarize --config my.yaml
  trl-ext launch --config_file fsdp2 my_recipe.py

Flags before the command or script go to `accelerate launch`, and those after it to the recipe.
"""

import argparse
import os
import sys
from pathlib import Path

import yaml

from trl_ext.commands.table import TRAINING
from trl_ext.errors import UsageError, require_extra
from trl_ext.shipped import ACCELERATE_CONFIGS, find_shipped

_LAUNCHABLE = (*TRAINING, "evaluate")


def main() -> None:
    command = launch_command(sys.argv[1:])
    # DeepSpeed looks for ninja on the PATH, which lacks an environment that was not activated.
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)])
    os.execve(command[0], command, os.environ | {"PATH": path})


def launch_command(argv: list[str]) -> list[str]:
    start = next((at for at, word in enumerate(argv) if word in _LAUNCHABLE or word.endswith(".py")), len(argv))
    options, others = _parser().parse_known_args(argv[:start])
    if start == len(argv):
        raise UsageError(f"There is nothing to launch. Name a script, or one of: {', '.join(_LAUNCHABLE)}.")
    job = argv[start:]
    if job[0] in _LAUNCHABLE:
        job = ["--module", "trl_ext.cli", *job]
    elif not Path(job[0]).is_file():
        raise UsageError(f"{job[0]} does not exist (looked from {Path.cwd()}). `trl-ext copy` gets you a recipe.")
    config, processes = _placement(options.config_file, options.num_processes)
    count = ["--num_processes", str(processes)] if processes else []
    return [sys.executable, "-m", "accelerate.commands.launch", "--config_file", str(config), *count, *others, *job]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        usage="%(prog)s [options] COMMAND_OR_SCRIPT [its options]",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    names = ", ".join(sorted(path.stem for path in ACCELERATE_CONFIGS.glob("*.yaml")))
    parser.add_argument("--config_file", help=f"An accelerate config of yours, or one of: {names}. By default, DDP.")
    parser.add_argument("--num_processes", type=int, help="With a shipped config, by default one for each GPU.")
    return parser


def _placement(name: str | None, processes: int | None) -> tuple[Path, int | None]:
    """The config, and the number of processes where it is not the config's own."""
    if processes is not None and processes < 1:
        raise UsageError(f"--num_processes {processes} starts nothing. Pass 1 or more.")
    if name is None:
        processes = processes or _device_count()
        return ACCELERATE_CONFIGS / ("multi_gpu.yaml" if processes > 1 else "single_gpu.yaml"), processes
    path = find_shipped(name, ACCELERATE_CONFIGS, "--config_file")
    try:
        settings = dict(yaml.safe_load(path.read_bytes()))
    except (TypeError, ValueError, yaml.YAMLError) as error:
        raise UsageError(f"{path} is no accelerate config ({error}). `trl-ext copy multi_gpu` gets you one.") from error
    kind = settings.get("distributed_type")
    if kind == "DEEPSPEED":
        require_extra("deepspeed", "deepspeed", path.name)
    if kind == "NO" and (processes or 1) > 1:
        raise UsageError(f"{path.name} runs one process. For {processes}, pass --config_file multi_gpu.")
    fits_the_machine = path.parent == ACCELERATE_CONFIGS and kind != "NO" and settings.get("num_machines") == 1
    return path, processes or (_device_count() if fits_the_machine else None)


def _device_count() -> int:
    import torch

    return max(torch.accelerator.device_count(), 1)
