"""PPO with sentence-level rewards, critics and encoder-decoder models for Hugging Face TRL."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trl_ext.ppo import PPOConfig, PPOTrainer
    from trl_ext.slateq import RerankConfig, RerankTrainer, SlateQConfig, SlateQTrainer

__version__ = "0.3.0"
__all__ = ["PPOConfig", "PPOTrainer", "RerankConfig", "RerankTrainer", "SlateQConfig", "SlateQTrainer"]

# Loaded on first use, so that `trl-ext --help` does not wait for torch.
_HOMES = {"PPOConfig": "ppo", "PPOTrainer": "ppo"}
_HOMES |= dict.fromkeys(("RerankConfig", "RerankTrainer", "SlateQConfig", "SlateQTrainer"), "slateq")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
