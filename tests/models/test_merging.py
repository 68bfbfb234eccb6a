"""A merged model computes what its adapter does, whichever end of a tie the adapter changes."""

import json
import os
import stat
from itertools import product

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests import tiny
from tests.scripts.recipes import call
from trl_ext.errors import UsageError
from trl_ext.models.files import follow_umask
from trl_ext.models.loading import load_policy
from trl_ext.models.snapshots import snapshot

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, on adapting tied layers

TEXT = torch.tensor([tiny.ids("a b c d cat dog")])
KINDS = {"llama": {"tie_word_embeddings": True}, "gpt2": {}, "t5": {}, "bart": {}}
PARTS = ["attention", "embeddings", "head", "both", "whole head", "whole embeddings", "some tokens"]


def adapted(kind, model, part):
    embeddings, inner = "wte" if kind == "gpt2" else "embed_tokens", list(tiny.lora(kind).target_modules)
    options = {
        "attention": {},
        "embeddings": {"target_modules": [embeddings]},
        "head": {"target_modules": ["lm_head"]},
        "both": {"target_modules": [embeddings, "lm_head"]},
        "both, tied": {"target_modules": [embeddings], "ensure_weight_tying": True},
        "whole head": {"modules_to_save": ["lm_head"]},
        "whole embeddings": {"modules_to_save": [embeddings]},
        "whole, tied": {"modules_to_save": [embeddings], "ensure_weight_tying": True},
        "some tokens": {"trainable_token_indices": [4, 8]},
    }[part]
    config = LoraConfig(**{"r": 4, "target_modules": inner, "task_type": tiny.lora(kind).task_type} | options)
    model = get_peft_model(model, config).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.2 * torch.randn_like(weight)
    return model


@torch.no_grad()
def logits(model):
    return model.eval()(TEXT, **{"decoder_input_ids": TEXT} if model.config.is_encoder_decoder else {}).logits


def exported(tmp_path, model):
    model.save_pretrained(tmp_path / "run")
    call("trl_ext/commands/export.py", "--model_name_or_path", tmp_path / "run", "--output_dir", tmp_path / "export")
    return tmp_path / "export"


@pytest.mark.parametrize(
    ("kind", "part"),  # PEFT's own tying is for causal models
    [*product(KINDS, PARTS), *product(["llama", "gpt2"], ["both, tied", "whole, tied"])],
)
def test_a_snapshot_and_an_export_compute_what_the_adapter_does(tmp_path, kind, part):
    base = load_policy(tiny.saved(tmp_path / "base", tiny.model(kind, **KINDS[kind])))
    before = logits(base)
    model = adapted(kind, base, part)
    expected = logits(model)
    assert not torch.allclose(before, expected, atol=1e-3)
    torch.testing.assert_close(logits(snapshot(model)), expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(logits(model), expected)

    loaded = tiny.auto_class(kind).from_pretrained(exported(tmp_path, model))
    torch.testing.assert_close(logits(loaded), expected, atol=1e-4, rtol=1e-4)
    if part == "attention":
        assert loaded.get_output_embeddings().weight is loaded.get_input_embeddings().weight
    loaded.tie_weights()  # as other programs do, if the config tells them to
    if kind != "t5":  # whose config always does
        torch.testing.assert_close(logits(loaded), expected, atol=1e-4, rtol=1e-4)


def test_an_adapter_whose_config_leaves_out_trained_layers_is_refused_until_they_are_added(tmp_path):
    model = adapted("t5", load_policy(tiny.saved(tmp_path / "base", tiny.model("t5"))), "both, tied")
    with pytest.raises(UsageError, match="has weights for embed_tokens, lm_head, which"):
        exported(tmp_path, model)
    config = json.loads((path := tmp_path / "run/adapter_config.json").read_text())
    config["target_modules"] += ["embed_tokens", "lm_head"]
    path.write_text(json.dumps(config | {"ensure_weight_tying": False}))
    torch.testing.assert_close(logits(load_policy(str(tmp_path / "run"))), logits(model))


def test_an_adapter_of_nans_is_refused(tmp_path):
    model = adapted("gpt2", tiny.model("gpt2"), "attention")
    next(weight for weight in model.parameters() if weight.requires_grad).data.fill_(torch.nan)
    with pytest.raises(UsageError, match=r"cannot be merged.*NaNs"):
        snapshot(model)


@pytest.fixture(params=[(0o022, 0o644), (0o007, 0o660), (0o077, 0o600)])
def mode_of_new_files(request):
    before = os.umask(request.param[0])
    yield request.param[1]
    assert os.umask(before) == request.param[0]


def test_exported_files_follow_the_umask(tmp_path, mode_of_new_files):
    folder = exported(tmp_path, adapted("gpt2", load_policy(tiny.saved(tmp_path / "base", tiny.model())), "attention"))
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}
    assert "model.safetensors" in modes and set(modes.values()) == {mode_of_new_files}


def test_only_a_folders_own_weights_are_opened_up(tmp_path, mode_of_new_files):
    (tmp_path / "run/best").mkdir(parents=True)
    paths = [tmp_path / name for name in ("run/best/model.safetensors", "run/.env", "elsewhere.safetensors")]
    for path in paths:
        path.touch(0o600)
    (tmp_path / "run/link.safetensors").symlink_to(paths[-1])
    follow_umask(tmp_path / "run")
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [mode_of_new_files, 0o600, 0o600]
