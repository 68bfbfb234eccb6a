"""A pretend GPU. Its tensors live on the CPU and say that they are on cuda:0, and it refuses what CUDA refuses.

The mark sits on a tensor's storage, so views, `.data` and saved tensors keep it. The rules are CUDA's, as PyTorch
documents them. It shows nothing of kernels, memory or rounding, and sees only the thread that switched it on, so a
loader must have no workers.
"""

import os
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from accelerate.state import AcceleratorState, PartialState
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")

# The host gets a value from these, or a size that depends on values, and so waits for the device.
_READS = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__contains__", "is_nonzero", "equal"),
    *("allclose", "nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"),
}
# Their other tensors give a shape or are copied, and may lie anywhere.
_FOLLOW_THE_FIRST = {
    *("copy_", "expand_as", "view_as", "reshape_as", "is_same_size", "new_tensor", "result_type"),
    "_has_compatible_shallow_copy_type",
}
# Elementwise operations take a 0-dim CPU tensor as a number. These do not.
_TAKE_NO_NUMBERS = {"cat", "concat", "stack", "hstack", "vstack", "gather", "index_select", "embedding", "isin"}
# Here a 0-dim tensor is read as a number, and says nothing of where the result goes.
_FACTORIES = {"arange", "zeros", "ones", "empty", "full", "rand", "randn", "randint", "randperm", "eye", "tensor"}
_MOVES = {"to", "cpu", "cuda", "type_as"}
_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
_IN_PLACE = {"__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__iand__", "__ior__", "__ixor__"}
_UNCHECKED = {"size", "dim", "numel", "stride", "untyped_storage", "backward", "grad", "_parse_to"}
_WHEREABOUTS = {"device": CUDA, "is_cuda": True, "is_cpu": False}


class DeviceError(RuntimeError):
    pass


def _is_on_device(value):
    storage = _storage(value)
    return storage is not None and "on_device" in vars(storage)


def _storage(value):
    with torch._C.DisableTorchFunction():
        return value.untyped_storage() if isinstance(value, Tensor) and not value.is_meta else None


def _mark(value, unless=()):
    for tensor in _tensors([value]):
        storage = _storage(tensor)
        if storage is not None and not any(storage is _storage(each) for each in unless):
            storage.on_device = True
    return value


def _tensors(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _tensors(value)
        elif isinstance(value, slice):
            yield from _tensors((value.start, value.stop))


def _place():
    """The innermost line of the call stack that is neither torch's nor this file's."""
    frame = sys._getframe()
    while frame.f_globals.get("__name__", "").partition(".")[0] == "torch" or frame.f_globals is globals():
        frame = frame.f_back
    return f"{'/'.join(Path(frame.f_code.co_filename).parts[-2:])}:{frame.f_lineno}"


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.on_device = torch.device(device).type == "cuda"
        return generator


class PretendDevice(TorchFunctionMode):
    """`reads` counts by line the times that the host waits for a value, and `uploads` its copies to the device.

    `faults` keeps each error that was raised, since code such as the check of the shortcuts catches them all.
    """

    def __init__(self):
        super().__init__()
        self.faults, self.reads, self.uploads = [], Counter(), Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, kwargs or {}
        if name == "__get__":
            return self._attribute(func, args[0])
        if name == "__set__":
            return self._assign(func, *args)
        if name in _UNCHECKED:
            return func(*args, **kwargs)
        if name in _MOVES:
            return self._move(name, *args, **kwargs)
        if name == "pin_memory":
            return args[0].clone()
        kwargs.pop("pin_memory", None)
        if name == "histc" and _is_on_device(args[0]):  # CUDA's takes integers too, and mixtures of experts pass them
            return _mark(func(args[0].float(), *args[1:], **kwargs).to(args[0].dtype))
        on_host, on_device = [], []
        for each in _tensors((*args, *kwargs.values())):
            if not each.is_meta:
                (on_device if _is_on_device(each) else on_host).append(each)
        if kwargs.get("device") is not None:
            return self._create(func, args, kwargs, bool(on_device))
        if name in _FACTORIES and not (args and isinstance(args[0], Tensor) and name == "tensor"):
            self._count(self.reads, len(on_device))
            on_device = []
        self._check_generator(name, kwargs, bool(on_device))
        if not on_device:
            return func(*args, **kwargs)
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            self._fail("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first", TypeError)
        if name in _INDEXING:
            self._check_indexing(name, *args[:3])
        elif name in _FOLLOW_THE_FIRST:
            if name in ("copy_", "new_tensor") and _is_on_device(args[0]) != _is_on_device(args[1]):
                self._count(self.uploads if _is_on_device(args[0]) else self.reads)
        elif on_host:
            self._check_mixture(name, kwargs.get("out", args[0] if args else None), on_host)
        if _waits(name, args, kwargs):
            self._count(self.reads)
        result = func(*args, **kwargs)
        if name in _FOLLOW_THE_FIRST | _INDEXING and not _is_on_device(args[0]):
            return result
        return 0 if name == "get_device" else _mark(result, unless=on_host)

    def _fail(self, message, kind=DeviceError):
        self.faults.append(f"{message}, at {_place()}")
        raise kind(self.faults[-1])

    def _count(self, counter, times=1):
        if times:
            counter[_place()] += times

    def _attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", None)
        if name in _WHEREABOUTS and _is_on_device(tensor):
            return _WHEREABOUTS[name]
        return _mark(getter(tensor)) if name == "grad" and _is_on_device(tensor) else getter(tensor)

    def _assign(self, setter, tensor, value):
        is_gradient = getattr(setter.__self__, "__name__", None) == "grad" and value is not None
        if is_gradient and _is_on_device(tensor) != _is_on_device(value):
            self._fail("a gradient was assigned that is not on its tensor's device")
        return setter(tensor, value)

    def _move(self, name, tensor, *args, **kwargs):
        other = next(_tensors((*args, *kwargs.values())), None)
        device, dtype = {"cpu": CPU, "cuda": CUDA}.get(name), None
        copy = kwargs.pop("copy", False)
        if other is not None:
            device, dtype = CUDA if _is_on_device(other) else other.device, other.dtype
        elif name == "to":
            args = [CUDA if type(each) is int else each for each in args]
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        was_there = _is_on_device(tensor)
        goes_there = was_there if device is None else device.type == "cuda"
        if was_there != goes_there:
            self._count(self.reads if was_there else self.uploads)
        layout = kwargs.get("memory_format", torch.preserve_format)
        moved = tensor.to(
            CPU if goes_there else device, dtype, copy=copy or was_there != goes_there, memory_format=layout
        )
        return _mark(moved) if goes_there else moved

    def _create(self, func, args, kwargs, has_device_input):
        name, device = func.__name__, kwargs["device"]
        goes_there = isinstance(device, int) or torch.device(device).type == "cuda"
        self._check_generator(name, kwargs, goes_there)
        if name in ("tensor", "as_tensor", "asarray"):
            made = func(*args, **kwargs | {"device": CPU if goes_there else device})
            if isinstance(args[0], Tensor) and _is_on_device(args[0]):
                _mark(made)
            elif has_device_input:
                self._count(self.reads)
            return self._move("to", made, device)
        if not goes_there:
            return func(*args, **kwargs)
        if has_device_input and name in _FACTORIES:
            self._count(self.reads)
        return _mark(func(*args, **kwargs | {"device": CPU}))

    def _check_generator(self, name, kwargs, is_on_device):
        generator = kwargs.get("generator")
        if generator is not None and getattr(generator, "on_device", False) != is_on_device:
            self._fail(f"{name} got a generator for another device than its tensor's")

    def _check_mixture(self, name, first, on_host):
        is_in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        writes_to_host = is_in_place and not all(map(_is_on_device, _tensors([first])))
        if writes_to_host or name in _TAKE_NO_NUMBERS or any(each.dim() for each in on_host):
            self._fail(f"{name} expected all tensors to be on the same device, and found cuda:0 and cpu")

    def _check_indexing(self, name, tensor, index, value=None):
        parts = list(_tensors([index]))
        indices = [each for each in parts if each.dim() or each.dtype == torch.bool]
        is_listed = any(isinstance(each, list) for each in (index if isinstance(index, tuple) else [index]))
        self._count(self.reads, sum(_is_on_device(each) for each in parts if not each.dim()))
        if not _is_on_device(tensor) and any(map(_is_on_device, indices)):
            self._fail("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        if isinstance(value, Tensor) and _is_on_device(value) != _is_on_device(tensor):
            if (indices or is_listed) and value.dim():  # with slices alone, it is `copy_`
                self._fail(f"{name} expected all tensors to be on the same device, and found cuda:0 and cpu")
            self._count(self.reads if _is_on_device(value) else self.uploads)
        is_masked_fill = name != "__getitem__" and len(indices) == 1 and not _is_on_device(value)
        for each in indices:
            if not _is_on_device(each):
                self._count(self.uploads, _is_on_device(tensor))
            elif each.dtype == torch.bool and not is_masked_fill:
                self._count(self.reads)


def _waits(name, args, kwargs):
    if name == "repeat_interleave":
        repeats = kwargs.get("repeats", args[min(1, len(args) - 1)])
        return isinstance(repeats, Tensor) and kwargs.get("output_size") is None
    return name in _READS or (name == "where" and len(args) + len(kwargs) == 1) or name == "numpy"


def _on_the_cpu(function, position=0):
    """`function`, with "cpu" for the device type "cuda"."""

    def translated(*args, **kwargs):
        if args[position : position + 1] == ("cuda",):
            args = (*args[:position], "cpu", *args[position + 1 :])
        return function(*args, **kwargs | ({"device_type": "cpu"} if kwargs.get("device_type") == "cuda" else {}))

    return translated


def _backward_patches(device):
    """Autograd calls back into Python, for our own functions and to recompute activations. That is checked too."""
    run_backward, apply, roots = torch.autograd._engine_run_backward, BackwardCFunction.apply, []

    def watched(outputs, *args, **kwargs):
        roots[:] = [any(map(_is_on_device, outputs))]
        with device:
            gradients = run_backward(outputs, *args, **kwargs)
        return _mark(gradients) if roots[0] else gradients

    def with_marked_gradients(node, *gradients):
        results = apply(node, *(_mark(gradients) if roots[0] else gradients))
        if roots[0] and any(each.dim() and not _is_on_device(each) for each in _tensors([results])):
            device._fail(f"{type(node).__name__} returned a gradient on the cpu for a tensor on cuda:0")
        return results

    yield patch.object(torch.autograd, "_engine_run_backward", watched)
    yield patch.object(BackwardCFunction, "apply", with_marked_gradients)
    # Checkpointing notes a tensor's device inside an operation, where the mode is off, and compares it outside one.
    yield patch.dict(checkpoint._allowed_determinism_checks_to_fns, default=lambda tensor: {"shape": tensor.shape})


def _patches(device):
    """What a `TorchFunctionMode` is not asked about."""
    yield from _backward_patches(device)
    # On a GPU, transformers would fetch compiled kernels from the Hub for each model that it loads.
    yield patch.dict(os.environ, ACCELERATE_TORCH_DEVICE=str(CUDA), USE_HUB_KERNELS="NO")
    yield patch("trl.kernels.chunked_logprob._TRITON_AVAILABLE", False)  # CUDA builds of torch bring Triton
    yield patch.multiple(torch.cuda, _exchange_device=lambda index: 0, _maybe_exchange_device=lambda index: 0)
    yield patch("transformers.training_args.is_torch_bf16_gpu_available", lambda: True)
    yield patch.object(PartialState, "set_device", lambda state: setattr(state, "device", CPU if state._cpu else CUDA))
    yield patch.multiple(
        torch.accelerator,
        is_available=lambda: True,
        device_count=lambda: 1,
        get_memory_info=lambda device=None: (80 * 2**30, 80 * 2**30),
        current_accelerator=lambda check_available=False: None if check_available else torch.device("cuda"),
    )
    yield patch.object(torch, "Generator", _Generator)
    yield patch.multiple(
        torch.cuda,
        set_device=lambda device: None,
        get_device_capability=lambda device=None: (8, 0),
        get_device_properties=lambda device=None: SimpleNamespace(memory_clock_rate=0, memory_bus_width=0),
        get_device_name=lambda device=None: "pretend",
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: None,
    )
    yield patch.object(torch.autocast, "__init__", _on_the_cpu(torch.autocast.__init__, 1))
    for name in ("is_autocast_enabled", "get_autocast_dtype"):
        yield patch.object(torch, name, _on_the_cpu(getattr(torch, name)))

    def save_as(storage):
        return str(CUDA) if "on_device" in vars(storage) else None

    def load_to(storage, location):
        if not location.startswith("cuda"):
            return None
        storage.on_device = True
        return storage

    registry = [(0, save_as, load_to), *torch.serialization._package_registry]
    yield patch.object(torch.serialization, "_package_registry", registry)


@contextmanager
def pretend_gpu():
    """Inside, trainers choose cuda:0. A fault that is still in `faults` at the end fails the test."""
    device = PretendDevice()
    with ExitStack() as stack:
        for each in _patches(device):
            stack.enter_context(each)
        AcceleratorState._reset_state(reset_partial_state=True)
        stack.callback(AcceleratorState._reset_state, reset_partial_state=True)
        with device:
            yield device
    assert not device.faults, f"A GPU would have failed: {device.faults}"
