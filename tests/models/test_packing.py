import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from peft import get_peft_model

from tests import tiny
from tests.models.test_scoring import batch_of
from trl_ext.models.critic import build_critic
from trl_ext.models.fast import packing
from trl_ext.models.scoring import score, teacher_forced_inputs

LONG, SHORT = "a b c d " * 6, "d c a " * 5
PROMPTS = [LONG, LONG, LONG, SHORT, SHORT, "b"]
COMPLETIONS = ["cat sat. </s>", "</s>", "dog ran. cat sat.", "cat </s>", "yes no yes </s>", "dog </s>"]


def model_of(model_type, **changes):
    torch.manual_seed(0)
    if model_type in ("gpt2", "t5"):
        return tiny.model(model_type, **changes)
    shared = {"vocab_size": len(tiny.WORDS), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | changes
    if model_type == "mt5":
        config = hf.MT5Config(d_model=32, d_ff=32, d_kv=16, num_layers=2, num_heads=2, **shared)
        return hf.AutoModelForSeq2SeqLM.from_config(config).eval()
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    heads = {} if model_type == "gpt_neox" else {"num_key_value_heads": 1}
    window = {"sliding_window": None} if model_type == "mistral" else {}
    config = hf.AutoConfig.for_model(model_type, initializer_range=0.3, **sizes | heads | window | shared)
    return hf.AutoModelForCausalLM.from_config(config).eval()


def rows_read(model, batch):
    return len(teacher_forced_inputs(model, batch)[1])


def scores_and_gradients(model, critic, batch):
    scores = score(model, model, batch, 0.7, critic=critic)
    results = torch.stack([scores.logps, scores.entropies, scores.values])
    weights = torch.arange(results.numel()).view_as(results).sin()
    trained = [each for each in (*model.parameters(), *critic.parameters()) if each.requires_grad]
    return results, torch.autograd.grad((results * weights).sum(), trained, materialize_grads=True)


def assert_packing_changes_nothing(model, batch, monkeypatch, critic_folder=None):
    critic = build_critic(model, "", critic_folder, False).eval()
    torch.nn.init.normal_(critic.head.weight, std=0.1)
    assert rows_read(model, batch) == 3
    packed = scores_and_gradients(model, critic, batch)
    monkeypatch.setattr(packing, "PACKABLE", ())
    assert rows_read(model, batch) == 6
    torch.testing.assert_close(packed, scores_and_gradients(model, critic, batch), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("model_type", packing.PACKABLE)
def test_packed_scores_and_gradients_equal_those_of_separate_rows(model_type, monkeypatch):
    assert_packing_changes_nothing(model_of(model_type), batch_of(PROMPTS, COMPLETIONS), monkeypatch)


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
@pytest.mark.parametrize("extra", ["lora", "checkpointing", "separate_critic", "environment_tokens"])
def test_so_they_do_with(extra, kind, monkeypatch, tmp_path):
    model, batch = tiny.model(kind), batch_of(PROMPTS, COMPLETIONS)
    if extra == "lora":
        model = get_peft_model(model, tiny.lora(kind, init_lora_weights=False))
    if extra == "checkpointing":
        model.train().activation_checkpointing_enable()
    if extra == "environment_tokens":
        batch["policy_mask"] = batch["completion_mask"] * torch.tensor([1, 0, 1, 1])
    folder = tiny.saved(tmp_path, tiny.model(kind, seed=1)) if extra == "separate_critic" else None
    assert_packing_changes_nothing(model, batch, monkeypatch, folder)


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_a_group_is_split_where_one_pack_would_be_too_long(kind, monkeypatch):
    # With 9 + 6 tokens, six rows attend over 6 * 15**2 pairs. One pack and two would take more, and three take fewer.
    texts = [f"{word} sat. dog ran. cat </s>" for word in ("cat", "dog", "yes", "no", "a", "b")]
    assert_packing_changes_nothing(model_of(kind), batch_of(["a b c " * 3] * 6, texts), monkeypatch)


@pytest.mark.parametrize(
    ("model", "prompt", "completion"),
    [
        (lambda: tiny.model("bart"), LONG, "cat"),
        (lambda: model_of("mistral", sliding_window=4), LONG, "cat"),
        (lambda: tiny.model("llama", attn_implementation="eager"), LONG, "cat"),
        (lambda: tiny.model("llama"), "a", "cat " * 9),
    ],
)
def test_rows_stay_apart_where_packing_would_be_wrong_or_slower(model, prompt, completion):
    assert rows_read(model(), batch_of([prompt] * 4, [completion] * 4)) == 4


MODELS = {kind: tiny.model(kind) for kind in ("llama", "t5")}
ROWS = st.tuples(st.sampled_from([LONG, SHORT, "a", "<pad> a"]), st.sampled_from(COMPLETIONS))


@given(st.sampled_from(sorted(MODELS)), st.lists(ROWS, min_size=2, max_size=6).map(sorted))
def test_a_rows_score_does_not_depend_on_its_neighbours(kind, rows):
    model = MODELS[kind]
    together = score(model, model, batch_of(*zip(*rows, strict=True)), 1.0).logps.sum(1)
    alone = [score(model, model, batch_of([prompt], [text]), 1.0).logps.sum() for prompt, text in rows]
    torch.testing.assert_close(together, torch.stack(alone), atol=1e-4, rtol=0)
