"""A model that no test has seen is held to its own forward pass on the first rollout."""

import pytest
import torch
import transformers as hf

from tests import tiny
from tests.conformance import architectures, plain
from trl_ext.errors import UsageError
from trl_ext.generation.self_check import check_shortcuts
from trl_ext.models.families import adapt
from trl_ext.models.fast.shortcuts import Shortcut, switched_off
from trl_ext.models.loading import load_policy, load_tokenizer


class CountsPadding(hf.GPT2LMHeadModel):
    """Takes its positions from the width of the batch."""

    def forward(self, input_ids, position_ids=None, **inputs):
        return super().forward(input_ids, **inputs)


class BiasAfterTheHead(hf.GPT2LMHeadModel):
    def forward(self, input_ids, position_ids=None, **inputs):
        output = super().forward(input_ids, position_ids=position_ids, **inputs)
        output.logits = output.logits + torch.arange(len(tiny.WORDS)) / 4
        return output


class LooksAhead(hf.GPT2LMHeadModel):
    def forward(self, input_ids, position_ids=None, **inputs):
        return super().forward(input_ids.roll(-1, 1), position_ids=position_ids, **inputs)


def built(kind):
    torch.manual_seed(0)
    return kind(tiny.config("gpt2", initializer_range=0.3)).eval()


@pytest.mark.parametrize(
    ("kind", "to_blame"),
    [
        (hf.GPT2LMHeadModel, set()),
        (CountsPadding, {Shortcut.CACHE, Shortcut.PACKING}),
        (BiasAfterTheHead, {Shortcut.NARROW_HEAD}),
    ],
)
def test_the_shortcuts_that_go_wrong_are_named_and_switched_off_and_the_run_is_right(kind, to_blame, tmp_path, caplog):
    run = tiny.trained(tmp_path, built(kind), num_generations=4, use_kl_loss=True, top_k=0)
    assert switched_off(run.model) == to_blame
    assert {each for each in Shortcut if f"goes wrong when {each} (" in caplog.text} == to_blame
    first = run.batches[0]
    for name in ("old_per_token_logps", "ref_per_token_logps"):
        logps = first[name][first["completion_mask"].bool()]
        torch.testing.assert_close(logps, plain.batch_logps(built(kind), first).detach(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("given", [{}, tiny.scripted("cat </s>")], ids=["sampled here", "rollout_func"])
def test_a_model_that_is_wrong_without_any_shortcut_stops_the_run_before_an_update(given, tmp_path):
    run = tiny.trainer(tmp_path, built(LooksAhead), given=given)
    with pytest.raises(UsageError, match=r"LooksAhead cannot be used.*off by"):
        run.train()
    assert not run.batches


def test_the_check_draws_nothing_from_the_runs_randomness(tmp_path):
    unchecked = tiny.without_self_check(tiny.trainer(tmp_path / "unchecked"))
    unchecked.train()
    assert not tiny.changed(tiny.weights(unchecked.model), tiny.weights(tiny.trained(tmp_path / "checked").model))


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5"])
def test_rounding_in_half_precision_is_no_mismatch(name):
    model = architectures.model(name).bfloat16()
    check_shortcuts(model, [tiny.ids("a b c d cat dog a b c yes no")], tiny.PAD, torch.device("cpu"))
    assert not switched_off(model)


@pytest.mark.matrix
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_pretrained_models_keep_every_shortcut(name, precision):
    model, tokenizer = load_policy(name, dtype=precision.replace("autocast", "float32")), load_tokenizer(name)
    adapt(model)
    prompt = tokenizer("Summarize: The council met on Monday, and voted to repair the old bridge by May.").input_ids
    with torch.autocast("cpu", enabled=precision == "autocast"):
        check_shortcuts(model.eval(), [prompt], tokenizer.pad_token_id, torch.device("cpu"))
    assert not switched_off(model)
