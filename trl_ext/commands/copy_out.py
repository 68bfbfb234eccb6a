"""Copy a shipped recipe or config out, to edit it. With no name, list them."""

import argparse
import shlex
from pathlib import Path

from trl_ext.commands.table import TRAINING
from trl_ext.errors import UsageError, did_you_mean
from trl_ext.shipped import ACCELERATE_CONFIGS, RECIPE_CONFIGS, RECIPES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", help="As listed, or the file's name.")
    parser.add_argument("destination", nargs="?", default=".", help="A folder or a new file. By default, this folder.")
    options = parser.parse_args()
    recipes = {name: RECIPES / command.target for name, command in TRAINING.items()}
    groups = {
        "Recipes, for `python` or `trl-ext launch`": recipes,
        "Their configs, for --config": _by_name(RECIPE_CONFIGS),
        "Accelerate configs, for `trl-ext launch --config_file`": _by_name(ACCELERATE_CONFIGS),
    }
    if options.name is None:
        print("\n\n".join("\n  ".join([f"{heading}:", *files]) for heading, files in groups.items()))
        return
    known = {key: path for files in groups.values() for name, path in files.items() for key in (name, path.name)}
    if options.name not in known:
        raise UsageError(f'"{options.name}" is not shipped.{did_you_mean(options.name, known)} See `trl-ext copy`.')
    print(f"Wrote {shlex.quote(str(_copy(known[options.name], options.destination)))}")


def _by_name(folder: Path) -> dict[str, Path]:
    return {path.name.removesuffix(".yaml"): path for path in sorted(folder.iterdir()) if path.is_file()}


def _copy(source: Path, destination: str) -> Path:
    target = Path(destination).expanduser()
    if target.is_dir() or not target.suffix:
        target /= source.name
    if target.exists():
        raise UsageError(f"{target} exists. Name another destination, or delete it.")
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(source.read_bytes())
    return target
