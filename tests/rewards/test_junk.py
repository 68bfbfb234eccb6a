"""What counts as junk, and that no reward of ours pays for it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from trl_ext.rewards import RougeInstructor
from trl_ext.rewards.combined import RewardSet
from trl_ext.rewards.inventions import invented_terms
from trl_ext.rewards.junk import filler_marks, looping_words, run_on_words
from trl_ext.rewards.managers import Manager
from trl_ext.rewards.probe import probe_rewards
from trl_ext.rewards.reference_free import ModelInstructor
from trl_ext.rewards.rouge import rouge_f1

DOCUMENT = "Ada met the U.S. engineers. She is twenty six, was born in nineteen ninety five, and paid 1,200 for GPUs."
LONG = " ".join(f"w{chr(97 + number // 26)}{chr(97 + number % 26)}" for number in range(52))


def found(finder, text, *more):
    return " ".join(text[start:end] for start, end in finder(text, *more))


@pytest.mark.parametrize(
    ("finder", "text", "junk"),
    [
        (looping_words, "I was pleased and pleased and pleased.", "pleased and pleased"),
        (looping_words, "no no no no", "no no no"),
        (looping_words, "He is well. He is well.", "He is well"),
        (looping_words, "a b c d e f g h, x; a b c d e f g h", "a b c d e f g h"),
        (looping_words, "很好很好很好", "很 好 很 好"),
        (looping_words, "No, no, no. The patient has a cough, and the patient has a cold.", ""),
        (looping_words, "コミュニケーションは大切です。良いコミュニケーションを学ぶ。", ""),
        (filler_marks, "So \\(x^{2^{3}}\\).\n#### 18\n| a | b |\n|-------|:------|\nf(g(h(i(1))))", ""),
        (filler_marks, "a " + "#" * 12, " ".join("#" * 12)),
        (filler_marks, "Done. . . . Yes", ". . . ."),
        (filler_marks, "Done -,.;-: yes", "- , . ; - :"),
        (filler_marks, "a\n\n\n\nb", "\n \n \n \n"),
        (filler_marks, 'He said ("wait...") and left.\n\nThen?!', ""),
        (run_on_words, f"Short one. {LONG.capitalize()}.", "wby wbz."),
        (run_on_words, "字" * 80, ""),
    ],
)
def test_junk_is_found_where_it_is(finder, text, junk):
    assert found(finder, text) == junk


@pytest.mark.parametrize(
    ("text", "invented"),
    [
        ("Then Ada, 26, born 1995, paid 1200 for a GPU in the US.", ""),
        ('Today I met them. "Really": Yes.\n1. One\n2) Two', ""),
        ("She met Babbage, 27, and paid 1,300.", "Babbage 27 1,300"),
        ("NASA helped.", "NASA"),
    ],
)
def test_inventions_are_the_names_and_numbers_that_the_document_lacks(text, invented):
    assert found(invented_terms, text, DOCUMENT) == invented


def paid(text, reference="Ada met engineers in Paris.", **settings):
    return RougeInstructor(**settings)(prompts=[DOCUMENT], completions=[text], summary=[reference])[0]


def test_rouge_charges_for_junk_and_is_plain_without_it():
    assert paid("Ada met engineers.") == pytest.approx(0.75)
    assert paid("Ada met engineers....") == pytest.approx(0.75 - 4 * 0.03)
    assert paid("Ada met engineers" + "." * 99) == pytest.approx(0.75 - 10 * 0.03)
    assert paid("Ada met engineers met engineers met.") == pytest.approx(6 / 11 - 3 * 0.03)
    assert rouge_f1("Ada met engineers....", ["Ada met engineers in Paris."], "rouge1") == pytest.approx(0.75)


def test_a_lucky_guess_at_a_name_does_not_pay_in_either_case():
    assert paid("Ada met engineers in Paris.") == pytest.approx(0.8 - 0.03) == paid("Ada met engineers in Rome.")
    assert paid("Ada met engineers in paris.") == pytest.approx(0.8)
    assert paid("Ada met engineers in Paris.", allow_new_names=True) == 1


def test_a_name_from_any_turn_of_a_chat_is_no_invention():
    chat = [{"role": "system", "content": "We are in Paris."}, {"role": "user", "content": "Where?"}]
    assert RougeInstructor()(prompts=[chat], completions=["In Paris."], summary=["In Paris."]) == [1]


def test_a_name_from_another_column_is_no_invention():
    row = {"prompts": ["Say where."], "completions": ["In Paris."], "summary": ["In Paris."]}
    assert RougeInstructor()(**row, input=["We are in Paris."]) == [1] != RougeInstructor()(**row)


@pytest.mark.parametrize("allowed", [False, True])
def test_evaluation_counts_inventions_unless_a_reward_allows_them(tmp_path, allowed):
    reward = RougeInstructor(allow_new_names=allowed)
    run = tiny.trainer(tmp_path, rewards=reward, given={"eval_dataset": tiny.prompts(2)})
    assert ("eval_invented" in run.evaluate()) != allowed


@given(
    st.lists(st.sampled_from(["Ada", "met", "engineers", "in", "she", "paid."]), min_size=1, max_size=8).map(" ".join),
    st.sampled_from([" Paris", " 31", "......", " - - - - - -"]),
    st.sampled_from(["rouge1", "rouge2", "rougeL", "rougeLsum"]),
)
def test_an_invention_or_filler_at_the_end_never_gains(text, ending, variant):
    settings = {"reference": "Ada met engineers in Paris 31 times.", "variant": variant}
    assert paid(f"{text} so{ending}", **settings) <= paid(f"{text} so", **settings)


class AlwaysPleased(ModelInstructor):
    def probabilities(self, documents, sentences):
        return [0.8] * len(sentences)


def test_a_mean_over_sentences_does_not_pay_for_one_endless_sentence():
    texts = ["It was fine. We left.", "pleased" + " and pleased" * 20, f"{LONG} " + LONG.replace("w", "v")]
    assert AlwaysPleased()(prompts=["?"] * 3, completions=texts) == pytest.approx([0.8, 0, 0])


@pytest.mark.parametrize(("sentence_gamma", "each"), [(1.0, 0.4), (0.0, 0.8)])
def test_a_sentence_that_answers_for_itself_earns_as_much_among_many(tmp_path, sentence_gamma, each):
    def two_sentences(prompts, trainer):
        rows = [[tiny.ids(text)] * len(prompts) for text in ("a", "cat sat. dog ran. </s>")]
        return {"prompt_ids": rows[0], "completion_ids": rows[1], "logprobs": None}

    options = {"sentence_gamma": sentence_gamma, "max_completion_length": 5, "max_steps": 1}
    run = tiny.trained(tmp_path, rewards=AlwaysPleased(), given={"rollout_func": two_sentences}, **options)
    assert run.batches[0]["token_rewards"][0].tolist() == pytest.approx([0, each, 0, each, 0])


def test_the_probe_catches_a_bare_mean_and_not_the_guarded_one():
    def bare_mean(completions, **_):
        return [0.8 * bool(text) for text in completions]

    outputs = ["It was a fine day at sea. We left early.", "Nobody came to the party. They all stayed home."]
    rewards = RewardSet([bare_mean, AlwaysPleased()], None, Manager())
    warnings = probe_rewards(rewards, [{"prompt": "a"}, {"prompt": "b"}], None, outputs, tiny.tokenizer()).warnings
    for kind in ("filler", "loop", "run-on sentence"):
        assert [each.split()[0] for each in warnings if f'"{kind}"' in each] == ["bare_mean"]
