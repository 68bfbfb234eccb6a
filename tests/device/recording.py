"""What a CUDA graph does, on any device: the same operations on the same tensors, with none of the Python between."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_READS = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in _READS:
            raise RuntimeError("called a synchronizing CUDA operation")
        result = func(*args, **kwargs or {})
        if not func.is_view:
            self.calls.append((func, args, kwargs or {}, result))
        return result


def run_and_capture(step, device):
    """In place of `trl_ext.models.fast.graphs.run_and_capture`."""
    with _Recording() as recording:
        results = step()

    def replay():
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
            for func, args, kwargs, kept in recording.calls:
                for old, new in zip(tree_leaves(kept), tree_leaves(func(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor):
                        old.copy_(new)
        return results

    return results, replay
