import pytest
import torch
from transformers import GenerationConfig

from tests import tiny
from tests.models.test_packing import model_of
from trl_ext.generation import sampling
from trl_ext.generation.decoding import Decoding, check_constraints
from trl_ext.generation.sampling import beam_search, sample
from trl_ext.models.fast import packing
from trl_ext.models.fast.shortcuts import Shortcut, switched_off

PROMPTS = [tiny.ids(text) for text in ("a", "b c d a b", "a", "d c", "cat dog a")]


def decoding(**settings):
    return Decoding(**{"max_new_tokens": 8, "stop_ids": [tiny.EOS], "pad_id": tiny.PAD} | settings)


def plain_generate(model, prompt, **settings):
    start = getattr(model.generation_config, "decoder_start_token_id", None)
    model.generation_config = GenerationConfig(
        eos_token_id=tiny.EOS, pad_token_id=tiny.PAD, decoder_start_token_id=start
    )
    output = model.generate(torch.tensor([prompt]), max_new_tokens=8, **settings)[0].tolist()
    return output[1 if model.config.is_encoder_decoder else len(prompt) :]


@pytest.mark.parametrize("constraints", [{}, {"min_new_tokens": 3, "no_repeat_ngram_size": 1, "suppress_tokens": [0]}])
@pytest.mark.parametrize("kind", tiny.KINDS)
def test_greedy_equals_generate_row_by_row(kind, constraints):
    model = tiny.model(kind)
    # Alone, since n-gram limits would count left padding.
    batches = [[prompt] for prompt in PROMPTS] if constraints else [PROMPTS]
    settings = decoding(temperature=0, constraints=constraints)
    ours = [
        ids for batch in batches for ids in sample(model, batch, settings, torch.zeros(len(batch), 8)).completion_ids
    ]
    assert ours == [plain_generate(model, prompt, **constraints) for prompt in PROMPTS]


@pytest.mark.parametrize("kind", ["gpt2", "bart"])
def test_beams_equal_generate_and_inherit_nothing(kind):
    model = tiny.model(kind)
    model.generation_config.update(min_length=7, no_repeat_ngram_size=1, forced_eos_token_id=5)
    ours = beam_search(model, PROMPTS, decoding(num_beams=3, temperature=0), torch.device("cpu")).completion_ids
    assert model.generation_config.min_length == 7
    assert ours == [plain_generate(model, prompt, num_beams=3) for prompt in PROMPTS]


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_a_row_is_sampled_the_same_alone_and_in_a_batch_that_drops_finished_rows(kind):
    model, prompts = tiny.model(kind), PROMPTS * 3
    uniforms, settings = torch.rand(15, 8), decoding(stop_ids=[tiny.EOS, 8, 9, 10])
    together = sample(model, prompts, settings, uniforms).completion_ids
    assert len({len(ids) for ids in together}) > 2
    alone = [sample(model, [prompt], settings, uniforms[row, None]) for row, prompt in enumerate(prompts)]
    assert together == [samples.completion_ids[0] for samples in alone]


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({"top_k": 2}, [0, 0.375, 0.625, 0]),
        ({"top_p": 0.6}, [0, 0.375, 0.625, 0]),
        ({"min_p": 0.2}, [0.15 / 0.95, 0.3 / 0.95, 0.5 / 0.95, 0]),
        ({"temperature": 0.5}, [0.0225 / 0.365, 0.09 / 0.365, 0.25 / 0.365, 0.0025 / 0.365]),
    ],
)
def test_sampling_settings_shape_the_distribution(settings, shares):
    logits = torch.tensor([0.15, 0.3, 0.5, 0.05]).log().expand(1000, 4)
    tokens, _ = decoding(**settings).choose(logits, torch.arange(1000) / 1000)
    assert (tokens.bincount(minlength=4) / 1000).tolist() == pytest.approx(shares, abs=2e-3)


@pytest.mark.parametrize("top_k", [4, 50])
def test_a_top_k_that_rules_nothing_out_changes_no_draw(top_k):
    logits, uniforms = torch.tensor([0.15, 0.3, 0.5, 0.05]).log().expand(4, 4), torch.tensor([0.9, 0.8, 0.1, 0.01])
    tokens, candidates = decoding(top_k=top_k).choose(logits, uniforms)
    assert tokens.tolist() == [0, 1, 2, 3] and candidates.tolist() == [[0, 1, 2, 3]] * 4


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_long_completions_outgrow_the_caches_spare_room_and_equal_those_of_stock_caches(kind):
    model, prompts = tiny.model(kind), PROMPTS * 3
    uniforms, settings = torch.rand(15, 150), decoding(max_new_tokens=150, constraints={"min_new_tokens": 70})
    ours = sample(model, prompts, settings, uniforms, with_logps=True)
    switched_off(model).update({Shortcut.ROOMY_CACHE, Shortcut.SHARED_CROSS_ATTENTION})
    stock = sample(model, prompts, settings, uniforms, with_logps=True)
    assert ours.completion_ids == stock.completion_ids and len({len(ids) for ids in ours.completion_ids}) > 4
    torch.testing.assert_close(ours.scores, stock.scores, atol=1e-4, rtol=0)


@pytest.mark.parametrize("model_type", packing.PACKABLE)
def test_between_looks_the_host_reads_no_tensor_and_the_samples_are_those_of_a_plain_mask(model_type, monkeypatch):
    model, uniforms = model_of(model_type), torch.rand(5, 5)
    monkeypatch.setattr(sampling, "_STEPS_BETWEEN_LOOKS", {})  # as on a GPU

    def sampled_with_reads(tokens):
        settings = decoding(max_new_tokens=tokens, top_k=5)
        with torch.profiler.profile() as profile:
            samples = sample(model, PROMPTS, settings, uniforms[:, :tokens], with_logps=True, with_candidates=True)
        return samples, sum(event.name in ("aten::item", "aten::nonzero") for event in profile.events())

    ours, reads = sampled_with_reads(5)
    assert reads == sampled_with_reads(2)[1]
    monkeypatch.setattr(packing, "PACKABLE", ())
    plain, plain_reads = sampled_with_reads(5)
    assert plain_reads > reads and ours.completion_ids == plain.completion_ids
    torch.testing.assert_close(ours.scores, plain.scores, atol=1e-4, rtol=0)


@pytest.mark.parametrize("limits", [{"min_new_tokens": "3"}, {"suppress_tokens": 3}, {"bad_words_ids": [3]}])
def test_a_limit_in_the_wrong_form_is_refused(limits):
    with pytest.raises(ValueError, match=f"generation_kwargs has {next(iter(limits))}=.* in the form"):
        check_constraints(limits, "generation_kwargs")
