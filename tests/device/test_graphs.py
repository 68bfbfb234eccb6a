"""Sampling from a CUDA graph: a real one where there is a GPU, and else a recording on the pretend one."""

import pytest
import torch

from tests import tiny
from tests.models.test_packing import model_of
from trl_ext.generation import readers
from trl_ext.generation.decoding import Decoding
from trl_ext.generation.sampling import sample
from trl_ext.generation.self_check import check_shortcuts
from trl_ext.models.fast import graphs
from trl_ext.models.fast.packing import PACKABLE
from trl_ext.models.fast.shortcuts import Shortcut, switched_off

PROMPTS = [tiny.ids(text) for text in ("a", "b c d a b", "a", "d c", "cat dog a")] * 2
TOKENS = 36


@pytest.fixture
def captures(request, monkeypatch):
    """The number of rows in each graph."""
    if not torch.cuda.is_available():
        request.getfixturevalue("gpu")
    rows, capture = [], graphs.run_and_capture

    def counted(step, device):
        first, replay = capture(step, device)
        rows.append(len(first[0]))
        return first, replay

    monkeypatch.setattr(graphs, "run_and_capture", counted)
    return rows


def check_against_eager_steps(model):
    uniforms = torch.rand(len(PROMPTS), TOKENS, generator=torch.Generator().manual_seed(0)).cuda()
    decoding = Decoding(max_new_tokens=TOKENS, stop_ids=[tiny.EOS], constraints={"min_new_tokens": 6})
    options = {"with_logps": True, "value_head": lambda states: states[:, :1]}
    replayed = sample(model, PROMPTS, decoding, uniforms, **options)
    switched_off(model).add(Shortcut.CUDA_GRAPH)
    eager = sample(model, PROMPTS, decoding, uniforms, **options)
    assert replayed.completion_ids == eager.completion_ids and max(map(len, eager.completion_ids)) > 17
    torch.testing.assert_close(replayed.scores, eager.scores, atol=1e-4, rtol=0)


@pytest.mark.parametrize("model_type", PACKABLE)
def test_one_graph_writes_what_eager_steps_do(captures, model_type):
    check_against_eager_steps(model_of(model_type).cuda())
    assert captures == [len(PROMPTS)]


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_finished_rows_that_cost_much_give_way_to_a_smaller_graph(captures, monkeypatch, kind):
    monkeypatch.setattr(readers, "_IDLE_TOKENS", 1)
    check_against_eager_steps(tiny.model(kind).cuda())
    assert captures[0] == len(PROMPTS) > captures[1]


def test_a_model_that_reads_a_tensor_on_the_host_samples_without_a_graph(captures, caplog):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = tiny.model("llama", rope_parameters=rope).cuda()
    check_shortcuts(model, PROMPTS, tiny.PAD, model.device)
    assert switched_off(model) == {Shortcut.CUDA_GRAPH} and "synchronizing" in caplog.text
    assert torch.rand(2, device="cuda").unique().numel() == 2
