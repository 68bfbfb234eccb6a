import pytest
import torch

from tests import tiny
from trl_ext.generation.sampling import left_pad
from trl_ext.models.critic import build_critic
from trl_ext.models.scoring import score


def batch_of(prompts, completions):
    prompt_ids, prompt_mask = left_pad([tiny.ids(text) for text in prompts], tiny.PAD, "cpu")
    flipped = left_pad([tiny.ids(text)[::-1] for text in completions], tiny.PAD, "cpu")
    ids, mask = (tensor.flip(1) for tensor in flipped)
    return {"prompt_ids": prompt_ids, "prompt_mask": prompt_mask, "completion_ids": ids, "completion_mask": mask}


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_summed_logps_are_minus_the_models_own_cross_entropy(kind):
    model, prompt, target = tiny.model(kind), tiny.ids("a b c"), tiny.ids("cat sat. dog </s>")
    if model.config.is_encoder_decoder:
        loss = model(input_ids=torch.tensor([prompt]), labels=torch.tensor([target])).loss
    else:
        loss = model(input_ids=torch.tensor([prompt + target]), labels=torch.tensor([[-100] * 3 + target])).loss
    logps = score(model, model, batch_of(["a b c"], ["cat sat. dog </s>"]), 1.0).logps
    assert logps.sum().item() == pytest.approx(-4 * loss.item(), abs=1e-4)


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize("kind", tiny.KINDS)
def test_padding_changes_neither_logps_nor_values(kind, separate, tmp_path):
    model = tiny.model(kind)
    critic = build_critic(model, "", tiny.saved(tmp_path, tiny.model(kind, seed=1)) if separate else None, False)
    torch.nn.init.normal_(critic.head.weight, std=0.1)
    alone = score(model, model, batch_of(["a b c"], ["cat </s>"]), 1.0, critic=critic)
    beside = score(model, model, batch_of(["a b c", "d " * 12], ["cat </s>", "dog " * 5]), 1.0, critic=critic)
    assert alone.values.abs().min() > 0
    for name in ("logps", "values", "entropies"):
        torch.testing.assert_close(getattr(beside, name)[:1, :2], getattr(alone, name), atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_a_critic_from_a_reward_model_starts_at_its_scores(kind, tmp_path):
    model, reward_model = tiny.model(kind), tiny.classifier(kind, seed=3)
    critic = build_critic(model, "", tiny.saved(tmp_path, reward_model), False)
    if kind == "gpt2":  # the value before a token is the reward model's score of the text so far
        batch, text = batch_of(["a b"], ["cat sat. </s>"]), "a b cat sat."
    else:  # T5's classifier gives its input to both halves, and reads the decoder at EOS
        batch, text = batch_of(["cat sat. </s>"], ["cat sat. </s>"]), "cat sat. </s>"
    expected = reward_model(torch.tensor([tiny.ids(text)])).logits.item()
    assert score(model, model, batch, 1.0, critic=critic).values[0, -1].item() == pytest.approx(expected, abs=1e-5)


def test_a_value_head_in_bf16_still_tells_close_values_apart():
    head = build_critic(tiny.model(), "", None, False).head
    torch.nn.init.normal_(head.weight, std=1e-4)
    torch.nn.init.ones_(head.bias)
    assert len(head.bfloat16()(torch.randn(20, 32).bfloat16()).unique()) == 20
