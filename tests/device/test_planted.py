"""Faults planted in real runs. Each of them passes on a CPU."""

import numpy as np
import pytest
import torch

from tests import tiny
from tests.device.pretend import DeviceError, pretend_gpu
from tests.device.test_text_runs import LONG_PROMPTS
from tests.slateq.helpers import simulator, train
from trl_ext.generation import sampling
from trl_ext.generation.decoding import Decoding
from trl_ext.models.fast.packing import Packing
from trl_ext.ppo.batches import Buffer
from trl_ext.slateq.model.scores import Scores


def after(monkeypatch, owner, name, change):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: change(original(*args, **kwargs)))


def ppo(folder):
    return tiny.trained(folder, max_steps=1, adv_estimator="grpo", data=LONG_PROMPTS)


def slateq(folder):
    return train(folder, env=simulator(), max_steps=1)


def shuffled_on_the_host(tokens):
    return tokens.clone().random_(4, 8, generator=torch.Generator())


PLANTED = {
    "advantages": (ppo, Buffer, "next", lambda batch: batch | {"advantages": batch["advantages"].cpu()}, "same device"),
    "prompts": (ppo, sampling, "left_pad", lambda both: (both[0].cpu(), both[1]), "same device"),
    "generator": (ppo, Decoding, "choose", lambda both: (shuffled_on_the_host(both[0]), both[1]), "a generator"),
    "numpy": (slateq, Scores, "choose", lambda slates: slates.new_tensor(np.asarray(slates)), "to numpy"),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_stops_the_run(gpu, tmp_path, monkeypatch, name):
    run, *place, message = PLANTED[name]
    after(monkeypatch, *place)
    with pytest.raises((DeviceError, TypeError, ValueError), match=message):
        run(tmp_path)
    gpu.faults.clear()


def test_a_fault_in_a_shortcut_is_not_hidden_by_the_check_that_switches_it_off(tmp_path, monkeypatch):
    after(monkeypatch, Packing, "lay", lambda laid: laid.cpu())
    with pytest.raises(AssertionError, match=r"A GPU would have failed.*scoring\.py"), pretend_gpu():
        assert ppo(tmp_path).state.global_step == 1
