"""Where the recipes and the accelerate configs are: inside the package in a wheel, and beside it in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
_ROOT = _PACKAGE / "_shipped" if (_PACKAGE / "_shipped").is_dir() else _PACKAGE.parent

RECIPES = _ROOT / "recipes"
ACCELERATE_CONFIGS = _ROOT / "accelerate_configs"
