"""The two options of the form that belong to `accelerate launch`, and not to the recipe."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from trl_ext.errors import UsageError
from trl_ext.options.fields import check_options, option
from trl_ext.shipped import ACCELERATE_CONFIGS

_SINGLE, _SEVERAL = "single_gpu", "multi_gpu"
_CONFIGS = sorted(path.stem for path in ACCELERATE_CONFIGS.glob("*.yaml"))


@cache
def _settings(config: str) -> dict[str, Any]:
    settings: dict[str, Any] = yaml.safe_load((ACCELERATE_CONFIGS / f"{config}.yaml").read_bytes())
    return settings


@dataclass
class Launch:
    accelerate_config: str = option(
        _SINGLE, "How the work is spread: one GPU or the CPU, DDP, ZeRO or FSDP.", choices=_CONFIGS
    )
    num_processes: int = option(1, "One for each GPU of the machine that will run it.", low=1, high=65536)

    def __post_init__(self) -> None:
        check_options(self)
        if self.accelerate_config == _SINGLE and self.num_processes > 1:
            raise UsageError(
                f'accelerate_config="{_SINGLE}" is one process. Choose {_SEVERAL}, or lower num_processes.',
                option="num_processes",
            )

    @property
    def path(self) -> Path:
        return ACCELERATE_CONFIGS / f"{self.accelerate_config}.yaml"

    @property
    def num_machines(self) -> int:
        return int(_settings(self.accelerate_config)["num_machines"])

    @property
    def flags(self) -> list[str]:
        """What the config file does not say already."""
        is_same = self.num_processes == _settings(self.accelerate_config)["num_processes"]
        return [] if is_same else ["--num_processes", str(self.num_processes)]


def launch_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """Each of the two follows the other."""
    config = _SEVERAL if given.get("num_processes", 1) > 1 else _SINGLE
    processes = _settings(given.get("accelerate_config", _SINGLE))["num_processes"]
    return {"accelerate_config": config, "num_processes": processes}
