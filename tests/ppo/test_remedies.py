"""A supervised loss mixed into PPO, and dynamic sampling."""

import pytest
import torch

from tests import tiny
from trl_ext.errors import UsageError
from trl_ext.evaluation import Examiner
from trl_ext.generation.sampling import Samples

REFERENCES = {"given": {"examiner": Examiner("summary")}}


def plain_cross_entropy(kind, prompt):
    model, prompt, target = tiny.model(kind), tiny.ids(prompt), tiny.ids("cat sat. dog ran. </s>")
    if kind == "t5":
        return model(input_ids=torch.tensor([prompt]), labels=torch.tensor([target])).loss.item()
    logits = model(torch.tensor([prompt + target])).logits[0, len(prompt) - 1 : -1]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(target)).item()


@pytest.mark.parametrize(
    ("kind", "options"), [("gpt2", {"temperature": 0.5}), ("t5", {"top_k": 3, "keep_sampling_mask": True})]
)
def test_the_supervised_loss_is_the_references_cross_entropy(tmp_path, kind, options):
    options = options | {"max_completion_length": 6, "adv_estimator": "rloo", "num_generations": 4, "max_steps": 2}
    run = tiny.trained(tmp_path, kind, data=tiny.prompts(2), sft_coef=0.5, **REFERENCES, **options)
    expected = sum(plain_cross_entropy(kind, prompt) for prompt in tiny.prompts(2)["prompt"]) / 2
    first, second = tiny.logged(run, "sft_loss")
    assert first == pytest.approx(expected, abs=1e-4) and second < first
    assert tiny.logged(run, "loss")[0] == pytest.approx(tiny.logged(run, "policy_loss")[0] + 0.5 * first, abs=1e-4)


def varies_after_an_a(prompts, completion_ids, **_):
    return [sum(ids) / 10 * prompt.endswith("a") for prompt, ids in zip(prompts, completion_ids, strict=True)]


@pytest.mark.parametrize(("kind", "options"), [("llama", {}), ("t5", {"freeze_encoder": True})])
def test_flat_groups_give_way_to_others(tmp_path, kind, options):
    options = options | {"adv_estimator": "rloo", "num_generations": 2, "top_k": 8, "keep_sampling_mask": True}
    options |= {"rewards": varies_after_an_a, "use_kl_loss": True, "max_steps": 1}
    plain = tiny.trained(tmp_path / "plain", kind, **options)
    run = tiny.trained(tmp_path / "dynamic", kind, dynamic_sampling_rounds=12, **options)
    teaches = [each.batches[0]["advantages"].any(1).float().mean().item() for each in (plain, run)]
    assert teaches[0] < teaches[1] == 1 and tiny.logged(run, "replaced_groups") == [1 - teaches[0]]
    assert tiny.logged(run, "reward") == tiny.logged(plain, "reward")
    assert tiny.logged(run, "approx_kl")[0] < 1e-8  # each row kept its own log-probabilities, candidates and encoding


def test_draws_whose_longest_completions_differ_are_joined():
    """vLLM's candidates are only as wide as the longest completion of their draw."""
    short = Samples([[4]], candidates=torch.tensor([[[4, 5]]]), sampler_logps=torch.tensor([[-1.0]]))
    long = Samples([[6, 8]], candidates=torch.tensor([[[6, 7], [8, 9]]]), sampler_logps=torch.tensor([[-2.0, -3.0]]))
    joined = Samples.joined([short, long])
    assert joined.candidates.tolist() == [[[4, 5], [-1, -1]], [[6, 7], [8, 9]]]
    assert joined.sampler_logps.tolist() == [[-1, 0], [-2, -3]] and joined.completion_ids == [[4], [6, 8]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sft_coef": 1.0, "data": tiny.prompts().select_columns("prompt")}, "Pass examiner="),
        ({"sft_coef": 1.0, "given": {"examiner": Examiner("gist")}}, 'no column "gist"'),
        ({"dynamic_sampling_rounds": 1}, "Set num_generations to 2"),
        ({"dynamic_sampling_rounds": 1, "num_generations": 2, "data": tiny.prompts().to_iterable_dataset()}, "stream"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        tiny.trainer(tmp_path, **options)
