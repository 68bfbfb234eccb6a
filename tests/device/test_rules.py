"""The pretend GPU refuses what CUDA refuses, allows what it allows, and counts what makes the host wait."""

import copy
import io

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.device.pretend import DeviceError, pretend_gpu


def pair():
    return torch.arange(3.0), torch.arange(3.0, device="cuda")


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, value, device):
        context.device = device
        return value * 2

    @staticmethod
    def backward(context, gradient):
        return gradient * torch.full((3,), 2.0, device=context.device), None


REFUSED = {
    "sum": lambda host, there: there + host,
    "by keyword": lambda host, there: torch.where(there > 0, input=there, other=host),
    "of a view": lambda host, there: there.detach()[1:].data * host[1:],
    "of a copy": lambda host, there: copy.deepcopy(there) * host,
    "a number on the device": lambda host, there: host * there.sum(),
    "into a number on the host": lambda host, there: host.sum().add_(there.sum()),
    "stacked numbers": lambda host, there: torch.stack([host.sum(), there.sum()]),
    "a layer left behind": lambda host, there: torch.nn.Linear(3, 1)(there),
    "index": lambda host, there: host[there.long()],
    "mask": lambda host, there: host[there > 0],
    "gather": lambda host, there: there.gather(0, host.long()),
    "assignment by index": lambda host, there: there.__setitem__(there.long(), host),
    "assignment by list": lambda host, there: there.__setitem__([0, 1, 2], host),
    "generator": lambda host, there: there.multinomial(1, generator=torch.Generator()),
    "generator of a factory": lambda host, there: torch.rand(1, device="cuda", generator=torch.Generator()),
    "generator for the device": lambda host, there: torch.rand(1, generator=torch.Generator("cuda")),
    "in backward": lambda host, there: Doubled.apply(there.requires_grad_(), "cpu").sum().backward(),
}
# With the device of the result, and the host's reads.
ALLOWED = {
    "a number on the host": (lambda host, there: there * host.sum(), "cuda", 0),
    "index on the host": (lambda host, there: there[host.long()], "cuda", 0),
    "mask on the host": (lambda host, there: there[host > 0], "cuda", 0),
    "mask": (lambda host, there: there[there > 0], "cuda", 1),
    "a number as the index": (lambda host, there: host[there.long()[1]], "cpu", 1),
    "a number in a slice": (lambda host, there: there[: there.long()[1]], "cuda", 1),
    "a number as a size": (lambda host, there: torch.arange(there.long()[2]), "cpu", 1),
    "copy_ there": (lambda host, there: there.copy_(host), "cuda", 0),
    "copy_ back": (lambda host, there: host.copy_(there), "cpu", 1),
    "assignment by slice": (lambda host, there: host.__setitem__(slice(3), there) or host, "cpu", 1),
    "filling by mask": (lambda host, there: there.__setitem__(there > 0, 1) or there, "cuda", 0),
    "to": (lambda host, there: host.to(there), "cuda", 0),
    "to a dtype": (lambda host, there: there.to(torch.int64), "cuda", 0),
    "cpu": (lambda host, there: there.cpu(), "cpu", 1),
    "as_tensor": (lambda host, there: torch.as_tensor(host, device=there.device), "cuda", 0),
    "a list of numbers": (lambda host, there: torch.tensor([there[0], there[1]]), "cpu", 2),
    "new": (lambda host, there: there.new_zeros(2), "cuda", 0),
    "like": (lambda host, there: torch.ones_like(there), "cuda", 0),
    "expand_as": (lambda host, there: host.expand_as(there), "cpu", 0),
    "generator": (lambda host, there: there.multinomial(1, generator=torch.Generator("cuda")), "cuda", 0),
    "nonzero": (lambda host, there: there.nonzero(), "cuda", 1),
    "repeats": (lambda host, there: there.repeat_interleave(there.long()), "cuda", 1),
    "values": (lambda host, there: host * there[0].item() * len(there.tolist()) * bool(there[1]), "cpu", 3),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_cuda_refuses(gpu, case):
    with pytest.raises(DeviceError, match="at device/test_rules"):
        REFUSED[case](*pair())
    gpu.faults.clear()


@pytest.mark.parametrize("case", ALLOWED)
def test_what_cuda_allows(gpu, case):
    (operation, device, reads), (host, there) = ALLOWED[case], pair()
    assert (operation(host, there).device.type, gpu.reads.total()) == (device, reads)
    assert (host.is_cuda, there.is_cuda) == (False, True)


@pytest.mark.parametrize("convert", [torch.Tensor.numpy, np.asarray, np.mean, lambda each: np.array([each, each])])
def test_numpy_takes_no_tensor_from_the_device(gpu, convert):
    with pytest.raises(TypeError):
        convert(pair()[1])
    gpu.faults.clear()
    assert pair()[1].cpu().numpy().tolist() == [0, 1, 2]


def test_gradients_are_on_the_device_and_right(gpu):
    weight = pair()[1].requires_grad_()
    checkpoint(lambda each: Doubled.apply(each, "cuda").square(), weight, use_reentrant=False).sum().backward()
    assert weight.grad.is_cuda and weight.grad.tolist() == [0, 8, 16]


@pytest.mark.parametrize(("location", "devices"), [(None, "cpu cuda"), ("cpu", "cpu cpu"), ("cuda", "cuda cuda")])
def test_a_saved_tensor_comes_back_where_it_was_unless_told(gpu, location, devices):
    torch.save(pair(), file := io.BytesIO())
    file.seek(0)
    assert [each.device.type for each in torch.load(file, location, weights_only=True)] == devices.split()


def test_a_fault_that_was_caught_still_fails_the_test_and_nothing_stays_patched():
    with pytest.raises(AssertionError, match="A GPU would have failed"), pretend_gpu(), pytest.raises(DeviceError):
        torch.add(*pair())
    assert torch.accelerator.is_available() == torch.cuda.is_available() and torch.Generator is torch._C.Generator
