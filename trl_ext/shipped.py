"""Where the recipes and the accelerate configs are: inside the package in a wheel, and beside it in a checkout."""

from pathlib import Path

from trl_ext.errors import UsageError, did_you_mean

_PACKAGE = Path(__file__).parent
_ROOT = _PACKAGE / "_shipped" if (_PACKAGE / "_shipped").is_dir() else _PACKAGE.parent

RECIPES = _ROOT / "recipes"
ACCELERATE_CONFIGS = _ROOT / "accelerate_configs"
RECIPE_CONFIGS = RECIPES / "configs"


def find_shipped(name: str, folder: Path, flag: str) -> Path:
    """The user's file of that name, or else the YAML file that is shipped under it in `folder`."""
    own, shipped = Path(name).expanduser(), {path.stem: path for path in sorted(folder.glob("*.yaml"))}
    if own.exists() and not own.is_dir():
        return own
    if (stem := name.removesuffix(".yaml")) not in shipped:
        raise UsageError(
            f"{flag} {name} does not exist (looked from {Path.cwd()}).{did_you_mean(own.stem, shipped)} "
            f"Pass a YAML file, or one of: {', '.join(shipped)}."
        )
    return shipped[stem]
