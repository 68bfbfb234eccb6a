"""Limits on positions, and RoPE that depends on a sequence's length."""

import pytest
import torch

from tests import tiny
from tests.conformance import architectures, plain
from tests.conformance.test_families import CLOSE, LONG, batch_of, decoding, pair
from trl_ext.errors import UsageError
from trl_ext.generation.sampling import sample
from trl_ext.models.scoring import score
from trl_ext.ppo import Step

THRESHOLD = 12
FACTORS = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
LONGROPE = {
    "original_max_position_embeddings": THRESHOLD,
    "rope_parameters": {"rope_type": "longrope", "original_max_position_embeddings": THRESHOLD, **FACTORS},
}
# With six tokens more: below the threshold, across it, and past it from the start.
PROMPTS = [LONG[:3], LONG[:10], LONG + LONG[:4]]


@pytest.mark.parametrize("name", ["phi3", "llama"])
@torch.no_grad()
def test_under_longrope_each_row_of_a_batch_goes_by_its_own_length(name):
    ours, stock = pair(name, **LONGROPE)
    uniforms = torch.rand(3, 6, generator=torch.Generator().manual_seed(0))
    samples = sample(ours, PROMPTS, decoding(stop_ids=[]), uniforms, with_logps=True)
    for prompt, written, logps in zip(PROMPTS, samples.completion_ids, samples.scores["logps"], strict=True):
        by_step = [plain.logps(stock, prompt + written[:step], [token]) for step, token in enumerate(written)]
        torch.testing.assert_close(logps, torch.cat(by_step), **CLOSE)
    batch = batch_of(PROMPTS, samples.completion_ids)
    scored = score(ours, ours, batch, 1.0).logps
    torch.testing.assert_close(scored.flatten(), plain.batch_logps(stock, batch), **CLOSE)
    assert (scored - samples.scores["logps"]).abs().amax(1).gt(0.01).tolist() == [False, True, False]


def test_a_run_across_the_threshold_starts_each_update_at_a_ratio_of_one(tmp_path):
    data = tiny.prompts().map(lambda row: {"prompt": "a b c d a b c d " + row["prompt"]})
    run = tiny.trained(tmp_path, architectures.model("phi3", **LONGROPE), data=data, max_completion_length=6)
    assert max(tiny.logged(run, "approx_kl")) < 1e-8


@pytest.mark.parametrize("name", ["mpt", "gpt2", "roberta", "llama"])
def test_prompts_are_cut_to_what_the_model_can_read(name, tmp_path):
    """Dynamic RoPE rescales only past the limit, and so never does."""
    changes = {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}} if name == "llama" else {}
    data = tiny.prompts().map(lambda row: {"prompt": row["prompt"] + " a b c" * 30})
    options = {"max_prompt_length": None, "truncation": "left", "generation_kwargs": {"suppress_tokens": [tiny.PAD]}}
    batch = tiny.trained(tmp_path, architectures.model(name, **changes), data=data, max_steps=1, **options).batches[0]
    assert batch["prompt_mask"].sum(1).max() == architectures.POSITIONS - 4 - (name == "roberta")
    expected = plain.batch_logps(architectures.model(name, **changes), batch).detach()
    torch.testing.assert_close(batch["old_per_token_logps"][batch["completion_mask"].bool()], expected, **CLOSE)


@pytest.mark.parametrize("name", ["mpt", "led"])
def test_a_completion_that_cannot_fit_is_refused(name, tmp_path):
    with pytest.raises(UsageError, match="has 48 positions, too few for max_completion_length=48"):
        tiny.trainer(tmp_path, architectures.model(name), max_completion_length=48)


class LongFirstOrLongLater:
    def reset(self, seed, **row):
        self.first, self.later = (34, 1) if len(row["prompt"]) == 1 else (1, 34)
        self.turn = 0
        return " ".join("a" * self.first)

    def step(self, text):
        self.turn += 1
        return Step(" ".join("b" * self.later), 1.0, self.turn == 2)


def test_gpt_neo_plays_episodes_whose_batch_is_wider_than_its_positions(tmp_path):
    given = {"environment_factory": LongFirstOrLongLater}
    model = architectures.model("gpt_neo")
    run = tiny.trained(tmp_path, model, None, tiny.prompts(8), given=given, max_steps=1, top_k=0, keep_history=True)
    batch = run.batches[0]
    assert batch["prompt_ids"].shape[1] + batch["completion_ids"].shape[1] > architectures.POSITIONS
    valid, own = batch["completion_mask"].bool(), batch["tool_mask"].bool()
    expected = plain.batch_logps(architectures.model("gpt_neo"), batch).detach()
    torch.testing.assert_close(batch["old_per_token_logps"][valid & own], expected[own[valid]], **CLOSE)
