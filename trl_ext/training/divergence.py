"""Stopping a run before anything that is not finite reaches its weights."""

from collections.abc import Callable
from typing import Any

from torch.nn.utils import get_total_norm
from torch.optim import Optimizer


def diverged(quantity: str, step: int) -> FloatingPointError:
    return FloatingPointError(
        f"The {quantity} of step {step} is not finite, so the run stopped before it reached the weights. "
        "Lower the learning rate or the scale of the rewards, and resume from the last checkpoint."
    )


def guard_steps(optimizer: Optimizer, next_step: Callable[[], int]) -> None:
    """For DeepSpeed, which steps inside its backward pass, and under some configs looks at no gradient."""

    def check(*_: Any) -> None:
        gradients = [each.grad for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
        if not get_total_norm(gradients).isfinite():
            raise diverged("gradient", next_step())

    optimizer.register_step_pre_hook(check)
