"""How often the host waits for the device. Each wait empties the queue of kernels, which small models cannot afford."""

from collections import Counter

import pytest
import torch

from tests import tiny
from trl_ext.generation.decoding import Decoding
from trl_ext.generation.sampling import sample

PROMPTS = [tiny.ids("a b c"), tiny.ids("a b c"), tiny.ids("d")]
SHORT, MORE = 4, 32
SETTINGS = {
    "plain": {},
    "filtered": {"top_k": 5, "top_p": 0.9, "min_p": 0.01, "temperature": 0.7},
    "limited": {"repetition_penalty": 1.2, "constraints": {"min_new_tokens": 99, "suppress_tokens": [3]}},
}


def more_waits(gpu, run):
    """By line, the reads and the copies to the device that `MORE` tokens add."""
    counts = []
    for tokens in (SHORT, SHORT + MORE):
        before = gpu.reads + gpu.uploads
        run(tokens)
        counts.append(gpu.reads + gpu.uploads - before)
    return Counter(counts[1] - counts[0])


def sampler(kind, settings):
    model = tiny.model(kind).cuda()

    def run(tokens):
        decoding, uniforms = Decoding(max_new_tokens=tokens, **settings), torch.rand(3, tokens, device="cuda")
        samples = sample(model, PROMPTS, decoding, uniforms, with_logps=True, with_candidates="top_k" in settings)
        assert {len(ids) for ids in samples.completion_ids} == {tokens}

    return run


@pytest.mark.parametrize(("kind", "settings"), [("gpt2", "plain"), ("llama", "filtered"), ("t5", "limited")])
def test_sampling_waits_twice_in_16_tokens(gpu, kind, settings):
    waits = more_waits(gpu, sampler(kind, SETTINGS[settings]))
    assert 0 < waits.total() / MORE <= 2 / 16, waits


def test_a_model_without_a_prepared_mask_waits_twice_more_a_token(gpu):
    waits = more_waits(gpu, sampler("bart", {}))
    assert 1 <= waits.total() / MORE <= 2 + 2 / 16, waits


def test_nothing_else_in_a_ppo_step_waits_by_the_token(gpu, tmp_path):
    def run(tokens):
        options = {"max_completion_length": tokens, "generation_kwargs": {"min_new_tokens": tokens}}
        tiny.trained(tmp_path / str(tokens), "llama", use_kl_in_reward=True, max_steps=1, **options)

    waits = more_waits(gpu, run)
    assert 0 < waits.total() / MORE <= 2 / 16, waits
