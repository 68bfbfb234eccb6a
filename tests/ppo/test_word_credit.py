"""Credit for single words, and the critic's share of its group, against values worked by hand."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from trl_ext.functional.estimators import AdvantageInputs, estimate_advantages, values_in_group
from trl_ext.functional.masked import masked_whiten
from trl_ext.ppo.word_credit import lean_toward_words
from trl_ext.rewards import RougeInstructor

HIT_AND_MISS, OTHER = "cat yes </s>", "no no </s>"
LONGER = [{"cat": "cats", "yes": "horse"}.get(word, word) for word in tiny.WORDS]  # short words get no credit


def test_advantages_lean_toward_the_words_that_match(tmp_path):
    def advantages(name, **options):
        options |= {"adv_estimator": "rloo", "num_generations": 2, "max_steps": 1}
        given = tiny.scripted(HIT_AND_MISS, OTHER) | {"processing_class": tiny.tokenizer(LONGER)}
        run = tiny.trained(tmp_path / name, "llama", RougeInstructor(), given=given, **options)
        return [tiny.row_of(run.batches[0], text, "advantages") for text in (HIT_AND_MISS, OTHER)]

    # ROUGE is 1/3 and 0. Of the first row's words one matches, so they get +1 and -1, and "cat" half of the next too.
    assert advantages("plain") == [pytest.approx([1 / 3] * 3), pytest.approx([-1 / 3] * 3)]
    size = 0.5 * (6 / 9) ** 0.5 / (0.5**2 + 1) ** 0.5
    leaning = [1 / 3 + size / 2, 1 / 3 - size, 1 / 3]
    assert advantages("words", word_credit=0.5) == [pytest.approx(leaning), pytest.approx([-1 / 3] * 3)]


def test_a_word_matches_as_often_as_the_reference_has_it_junk_costs_and_a_short_one_is_neutral():
    scores = RougeInstructor().score_words(["cats dogs"], ["cats and cats seen Paris"], summary=["cat seen and"])
    assert scores == [[0.25, None, 0, 0.25, -0.25]]


def test_without_any_word_score_the_advantages_stay():
    advantages = torch.tensor([[1.0, -2.0]])
    assert torch.equal(lean_toward_words(advantages, torch.zeros(1, 2), torch.ones(1, 2), 0.5), advantages)


def test_it_warns_where_no_reward_scores_words(tmp_path):
    with pytest.warns(UserWarning, match="word_credit: no effect"):
        tiny.trainer(tmp_path, word_credit=0.5)


def test_a_value_gains_what_the_critic_missed_on_the_others_of_its_group():
    rewards, values = torch.tensor([[0, 1.0], [0, 3.0], [0, 9.0], [0, 0]]), torch.tensor([[0.5, 0.75]]).repeat(4, 1)
    mask = torch.tensor([[1, 1]] * 3 + [[0, 0]])
    found = values_in_group(AdvantageInputs(rewards=rewards, mask=mask, values=values, group_size=2))
    assert found[:3].tolist() == [[3, 3.25], [1, 1.25], [0.5, 0.75]]  # the third is alone, and keeps its own


@given(st.integers(0, 10**6))
def test_with_a_critic_that_knows_nothing_gae_is_sentence_rloo(seed):
    generator = torch.Generator().manual_seed(seed)
    mask = torch.arange(6) < torch.randint(1, 7, (8, 1), generator=generator)
    ends = (torch.rand(8, 6, generator=generator) < 0.4) & mask
    shared = {"rewards": torch.rand(8, 6, generator=generator) * ends, "mask": mask, "sentence_ends": ends}
    shared |= {"group_size": 4, "lam": 1.0, "sentence_gamma": 0.5}
    values = values_in_group(AdvantageInputs(**shared, values=torch.zeros(8, 6)))
    wanted = masked_whiten(estimate_advantages("sentence_rloo", AdvantageInputs(**shared)), mask) * mask
    torch.testing.assert_close(
        estimate_advantages("gae", AdvantageInputs(**shared, values=values)), wanted, atol=1e-4, rtol=0
    )


def test_in_a_run_the_group_removes_what_a_prompt_explains(tmp_path):
    def by_prompt(prompts, **_):
        return [float(len(prompt) + prompt.count("a")) for prompt in prompts]

    def explained(name, uses_group):
        options = {"num_generations": 2, "lam": 1.0, "max_steps": 1, "critic_uses_group": uses_group}
        return tiny.logged(tiny.trained(tmp_path / name, "llama", by_prompt, **options), "explained_variance")[0]

    assert (explained("alone", False), explained("group", True)) == pytest.approx((0, 1), abs=1e-4)
