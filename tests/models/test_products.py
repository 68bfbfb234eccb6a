import pytest
import torch

from tests import tiny
from trl_ext.models.fast import layers

pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="the order matters to MKL alone")


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(("shape", "first"), [((32, 1), 600), ((4, 5), 600), ((16,), 600), ((15,), 15), ((64, 1), 64)])
def test_a_layer_gives_its_own_result_with_the_weights_first_for_few_rows(shape, first, bias):
    torch.manual_seed(0)
    layer, rows = torch.nn.Linear(512, 600, bias), torch.randn(*shape, 512)
    with layers.weights_first(layer, set()), torch.profiler.profile(record_shapes=True) as profile:
        output = layer(rows)
    product = next(event for event in profile.events() if event.name in ("aten::mm", "aten::addmm"))
    assert [first, 512] in product.input_shapes
    assert "forward" not in vars(layer)
    torch.testing.assert_close(output, layer(rows))


@pytest.mark.parametrize("kind", ["llama", "t5", "bart"])
def test_a_run_samples_and_learns_the_same_in_either_order(kind, tmp_path, monkeypatch):
    options = {"per_device_train_batch_size": 20, "optim": "sgd", "data": tiny.prompts(40)}
    plain, calls, forward = tiny.trained(tmp_path / "plain", kind, **options), [], layers._forward
    monkeypatch.setattr(layers, "_LEAST_WEIGHTS", 1)
    monkeypatch.setattr(layers, "_forward", lambda *args: calls.append(torch.is_grad_enabled()) or forward(*args))
    fast = tiny.trained(tmp_path / "fast", kind, **options)
    assert calls and not any(calls)
    torch.testing.assert_close(fast.batches, plain.batches, atol=1e-4, rtol=0)
