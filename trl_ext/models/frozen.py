"""A frozen copy of the policy: the KL reference, and NLPO's masking policy."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from trl.trainer.utils import use_adapter

from trl_ext.errors import UsageError
from trl_ext.models.families import adapt
from trl_ext.models.fast.shortcuts import switched_off
from trl_ext.models.loading import Policy
from trl_ext.models.precision import hold_as_multiplied
from trl_ext.models.weights import copy_model, fill_from_file, read_weight, write_weight

_FROZEN_VERSION = 1


class FrozenPolicy:
    """The policy's weights as they are now.

    Without PEFT this is a second model. With PEFT it is a second adapter on the same model, or, when `is_base_model`
    says that the adapter still changes nothing, the model with its adapter switched off.
    """

    def __init__(self, policy: Policy, name: str, *, is_base_model: bool = False, **sharing: bool) -> None:
        self._policy, self._name = policy, name
        self._trained = [key for key, parameter in policy.named_parameters() if parameter.requires_grad]
        self.adapter: str | None = None
        self._own_keys: dict[str, str] = {}
        if not isinstance(policy, PeftModel):
            self.model = copy_model(policy, **sharing)
            adapt(self.model, switched_off(policy))  # ZeRO-3's copy is built anew
            self._own_keys = {key: key for key in self._trained}
        else:
            self.model = policy
            if not is_base_model:
                self._add_adapter()
        self.runner: nn.Module = self.model

    @property
    def is_separate(self) -> bool:
        return self.model is not self._policy

    def _add_adapter(self) -> None:
        active, self.adapter = self._policy.active_adapter, self._name
        config = copy.copy(self._policy.peft_config[active])
        if hasattr(config, "init_lora_weights"):
            config.init_lora_weights = True  # PiSSA and its kin would rewrite the base weights a second time
        if getattr(config, "bias", "none") != "none":
            raise UsageError(
                'This adapter trains the base model\'s biases, so the starting policy would be lost. Set bias="none".'
            )
        with self._keeping_trainable():
            self._policy.add_adapter(self._name, config)
        for key in self._trained:
            own_key = ".".join(self._name if part == active else part for part in key.split("."))
            if own_key == key:
                raise UsageError(
                    f"{key} is trained outside the adapter, so the starting policy would be lost. "
                    "List its module in the adapter's modules_to_save, or freeze it."
                )
            self._own_keys[key] = own_key
            self._policy.get_parameter(own_key).requires_grad_(False)
        self.follow()

    def prepare(self, wrap: Callable[[nn.Module], nn.Module]) -> None:
        """Place or shard a separate model."""
        if self.is_separate:
            self.runner = wrap(self.model)

    def hold_in(self, dtype: torch.dtype) -> None:
        """Cast once what autocast would cast at each pass."""
        if self.is_separate:
            hold_as_multiplied(self.model, self._policy, dtype)
        # Beside a float32 base, half weights would make the whole model pass for one that is served in that type.
        elif self.model.dtype == dtype and not getattr(self.model.active_peft_config, "use_dora", False):
            for key, own in self._parameters().items():
                if {"lora_A", "lora_B"} & set(key.split(".")):
                    own.data = own.data.to(dtype)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Inside, calls of `self.runner` give the frozen policy's outputs."""
        if self.is_separate:
            yield
        else:
            with self._keeping_trainable(), use_adapter(self._policy, self.adapter):
                yield

    @contextmanager
    def _keeping_trainable(self) -> Iterator[None]:
        """PEFT resets `requires_grad` whenever it switches adapters, which would thaw a frozen encoder."""
        flags = [(parameter, parameter.requires_grad) for parameter in self._policy.parameters()]
        try:
            yield
        finally:
            for parameter, flag in flags:
                parameter.requires_grad = flag

    def follow(self, share: float = 1.0) -> None:
        """Move `share` of the way to the policy's present weights."""
        for key, own in self._parameters().items():
            target = read_weight(self._policy.get_parameter(key))
            write_weight(own, target if share == 1 else read_weight(own).lerp(target.to(own.dtype), share))

    def follow_frozen_weights(self) -> None:
        """For a policy whose frozen weights have been replaced. Those that it shares need nothing."""
        for key, own in self.model.named_parameters() if self.is_separate else ():
            if key not in self._own_keys and own is not (weight := self._policy.get_parameter(key)):
                write_weight(own, read_weight(weight))

    def _parameters(self) -> dict[str, Tensor]:
        """By the names that they have in the policy."""
        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # after a forward pass it may show a gathered copy, and writes to that are lost
        return {key: self.model.get_parameter(own_key) for key, own_key in self._own_keys.items()}

    def save(self, folder: Path, should_write: bool) -> None:
        weights = {}
        for key, parameter in self._parameters().items():
            weight = read_weight(parameter)
            if should_write:
                weights[key] = weight.cpu().contiguous()
        if weights:
            save_file(weights, folder / f"{self._name}.safetensors", {"format_version": str(_FROZEN_VERSION)})

    def load(self, folder: Path) -> None:
        """A checkpoint without this copy comes from a run that did not use it; the starting weights then stand."""
        if self._own_keys and (path := folder / f"{self._name}.safetensors").exists():
            fill_from_file(self._parameters(), path)
