"""What each token is paid, seen through real runs."""

import math

import pytest
import torch

from tests import tiny
from trl_ext.rewards import Instructor

TWO_SENTENCES = "cat sat. dog ran. </s>"


class OneAndMinusTwo(Instructor):
    calls = 0

    def score_sentences(self, prompts, sentences, **columns):
        self.calls += 1
        return [[1.0, -2.0][: len(row)] for row in sentences]


def one(completions, **_):
    return [1.0] * len(completions)


def length(completion_ids, **_):
    return [float(len(ids)) for ids in completion_ids]


def first_batch(tmp_path, rewards, *completions, env_masks=None, **options):
    given = tiny.scripted(*completions, env_masks=env_masks)
    options = {"max_steps": 1, "per_device_train_batch_size": len(completions), "max_completion_length": 5} | options
    return tiny.trained(tmp_path, rewards=rewards, given=given, **options).batches[0]


def test_sentence_scores_land_on_their_last_tokens_and_a_plain_reward_on_the_last(tmp_path):
    instructor = OneAndMinusTwo()
    batch = first_batch(tmp_path, [instructor, one], TWO_SENTENCES, "</s>", "cat dog", reward_weights=[2, 0.5])
    assert tiny.row_of(batch, TWO_SENTENCES, "token_rewards") == [0, 2, 0, -4, 0.5]
    assert tiny.row_of(batch, "</s>", "token_rewards") == [0.5]
    assert tiny.row_of(batch, "cat dog", "token_rewards") == [0, 2.5]
    assert instructor.calls == 1


def test_one_switch_pays_the_same_total_at_the_end(tmp_path):
    batch = first_batch(tmp_path, OneAndMinusTwo(), TWO_SENTENCES, sentence_credit=False)
    assert tiny.row_of(batch, TWO_SENTENCES, "token_rewards") == [0, 0, 0, 0, -1]


def test_returns_with_a_new_critic_are_the_lambda_discounted_score(tmp_path):
    batch = first_batch(tmp_path, one, "a b </s>", "a b c d")
    assert tiny.row_of(batch, "a b </s>", "returns") == pytest.approx([0.9025, 0.95, 1])


def test_an_environments_tokens_are_neither_paid_nor_trained(tmp_path):
    text = "cat sat. user dog ran."
    batch = first_batch(tmp_path, OneAndMinusTwo(), text, env_masks=[[1, 1, 0, 1, 1]], lam=0.5)
    assert tiny.row_of(batch, text, "token_rewards") == [0, 1, 0, 0, -2]
    assert tiny.row_of(batch, text, "returns") == [0.25, 0.5, 0, -1, -2]
    assert tiny.row_of(batch, text, "tool_mask") == [1, 1, 0, 1, 1]


def test_any_stop_token_ends_unpenalised_and_a_cut_off_pays_once(tmp_path):
    stops = {"eos_token_id": tiny.ids("d dog")}
    options = {"generation_kwargs": stops, "missing_eos_penalty": 3, "max_completion_length": 3}
    batch = first_batch(tmp_path, one, "a dog", "a b c", "a b <pad>", **options)
    assert tiny.row_of(batch, "a dog", "token_rewards") == [0, 1]
    assert tiny.row_of(batch, "a b c", "token_rewards") == [0, 0, -2]
    assert tiny.row_of(batch, "a b <pad>", "token_rewards") == [0, 0, -2]


def test_cut_off_completions_can_be_left_out_of_the_loss(tmp_path):
    batch = first_batch(tmp_path, one, "a </s>", "a b <pad>", mask_truncated_completions=True)
    assert tiny.row_of(batch, "a b <pad>", "tool_mask") == [0, 0, 0]
    assert batch["num_items_in_batch"] == 2


def test_standardizing_uses_all_rollouts_so_far(tmp_path):
    def growing(completion_ids, trainer_state, **_):
        return [len(ids) + 4.0 * trainer_state.global_step for ids in completion_ids]

    given = tiny.scripted("</s>", "a b </s>")
    run = tiny.trained(tmp_path, rewards=growing, given=given, per_device_train_batch_size=2, standardize_rewards=True)
    first, second = (sum(tiny.row_of(batch, "a b </s>", "token_rewards")) for batch in run.batches)
    assert first == pytest.approx((3 - 2) / math.sqrt(2))  # of 1 and 3
    assert second == pytest.approx((7 - 4) / math.sqrt(20 / 3))  # of 1, 3, 5 and 7
    assert tiny.logged(run, "reward") == [2, 6]


def test_standardizing_puts_no_price_on_stopping_when_sentences_are_discounted(tmp_path):
    options = {"standardize_rewards": True, "sentence_gamma": 0.5}
    batch = first_batch(tmp_path, OneAndMinusTwo(), TWO_SENTENCES, "</s>", **options)
    assert tiny.row_of(batch, TWO_SENTENCES, "token_rewards") == pytest.approx([0, 2**0.5, 0, -(8**0.5), 0])


def test_gae_discounts_at_each_sentences_end(tmp_path):
    batch = first_batch(tmp_path, OneAndMinusTwo(), TWO_SENTENCES, "</s>", sentence_gamma=0.25, lam=1.0)
    assert tiny.row_of(batch, TWO_SENTENCES, "returns") == [0.5, 0.5, -2, -2, 0]


def test_clipping_keeps_the_sentences_in_proportion(tmp_path):
    batch = first_batch(tmp_path, OneAndMinusTwo(), TWO_SENTENCES, "</s>", reward_clip=0.5)
    assert tiny.row_of(batch, TWO_SENTENCES, "token_rewards") == [0, 0.5, 0, -1, 0]
    assert tiny.row_of(batch, "</s>", "token_rewards") == [0]


def test_dapo_charges_for_the_last_tokens_before_the_limit(tmp_path):
    options = {"reward_manager": "dapo", "overlong_buffer_length": 2, "overlong_penalty_factor": 0.5}
    batch = first_batch(tmp_path, one, "a b </s>", "a b c </s>", "a b c d </s>", **options)
    assert sorted(batch["token_rewards"].sum(1).tolist()) == [0.5, 0.75, 1]


def test_a_row_that_no_reward_applies_to_teaches_nothing(tmp_path):
    def only_long(completion_ids, **_):
        return [len(ids) if len(ids) > 1 else None for ids in completion_ids]

    batch = first_batch(tmp_path, only_long, "</s>", "a </s>", "a b c </s>", adv_estimator="rloo", num_generations=3)
    assert tiny.row_of(batch, "</s>", "tool_mask") == [0]
    assert tiny.row_of(batch, "a </s>", "advantages") == [-2, -2]


def test_remax_subtracts_the_reward_of_the_greedy_completion(tmp_path):
    model = tiny.model("bart")
    model.final_logits_bias[0, tiny.WORDS.index("cat")] = 5  # always the likeliest, and not always drawn
    batch = tiny.trained(tmp_path, model, adv_estimator="remax", max_steps=1, temperature=2.0).batches[0]
    totals = batch["token_rewards"].sum(1)
    assert totals.min() < 1
    torch.testing.assert_close(batch["advantages"][:, 0], totals - 1)


@pytest.mark.filterwarnings("ignore:kl_penalty")
@pytest.mark.parametrize(("kind", "estimate"), [("k1", lambda d: d), ("abs", torch.abs), ("mse", lambda d: d * d / 2)])
def test_kl_is_subtracted_from_each_token_and_steers_the_adaptive_coefficient(tmp_path, kind, estimate):
    control = {"kl_ctrl": "adaptive", "target_kl": 0.05, "kl_horizon": 16, "kl_coef": 0.5, "max_steps": 5}
    run = tiny.trained(tmp_path, rewards=length, use_kl_in_reward=True, kl_penalty=kind, learning_rate=3e-3, **control)
    coefficient = 0.5
    for batch, logged in zip(run.batches, tiny.logged(run, "kl_coef"), strict=True):
        mask = batch["completion_mask"]
        kl = estimate(batch["old_per_token_logps"] - batch["ref_per_token_logps"]) * mask
        assert logged == pytest.approx(coefficient)
        torch.testing.assert_close(batch["token_rewards"].sum(1), mask.sum(1) - coefficient * kl.sum(1))
        error = (kl.sum(1) / mask.sum(1)).mean().item() / 0.05 - 1
        coefficient *= 1 + max(min(error, 0.2), -0.2) * 8 / 16
    assert kl.abs().sum() > 0
