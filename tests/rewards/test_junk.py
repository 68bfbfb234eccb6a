"""What counts as junk, and that no reward of ours pays for it."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from trl_ext.evaluation.examiner import Examiner
from trl_ext.generation.rollout import RewardInputs
from trl_ext.rewards import RougeInstructor
from trl_ext.rewards.combined import RewardSet
from trl_ext.rewards.inventions import invented_terms
from trl_ext.rewards.junk import filler_marks, junk_spans, looping_words, run_on_words
from trl_ext.rewards.managers import Manager
from trl_ext.rewards.probe import probe_rewards
from trl_ext.rewards.reference_free import ModelInstructor
from trl_ext.rewards.rouge import rouge_f1

DOCUMENT = "Ada met the U.S. engineers. She is twenty six, was born in nineteen ninety five, and paid 1,200 for GPUs."
LONG = " ".join(f"w{chr(97 + number // 26)}{chr(97 + number % 26)}" for number in range(52))
HARRY = "Harry wants to go to Egypt and wants to go to Egypt."
SAMPLES = list(map(json.loads, Path(__file__).with_name("languages.jsonl").read_text("utf-8").splitlines()))
"""Model-written, in German, Chinese and Japanese."""
VARIANTS = ["rouge1", "rouge2", "rougeL", "rougeLsum"]


def found(finder, text, *more):
    return " ".join(text[start:end] for start, end in finder(text, *more))


@pytest.mark.parametrize(
    ("finder", "text", "junk"),
    [
        (looping_words, "I was pleased and pleased and pleased and pleased.", "pleased and pleased and pleased"),
        (looping_words, "no no no no no", "no no no no"),
        (looping_words, HARRY, "to go to Egypt"),  # a tenth of its 12 words may be repeats
        (looping_words, f"{LONG} waa wab wac wad", ""),
        (looping_words, "很好很好很好很好", "很 好 很 好 很 好"),
        (looping_words, "No, no, no. He has a cough, and he has a cold.", ""),
        (looping_words, "It is 1,000,000,000,000,000 or [[0, 0, 0], [0, 0, 0], [0, 0, 0]].", ""),
        (looping_words, "0 " * 13, " ".join("0" * 11)),
        (looping_words, "コミュニケーションは大切です。良いコミュニケーションを学ぶ。", ""),
        (filler_marks, "So \\(x^{2^{3}}\\).\n#### 18\n| a | b |\n|-------|:------|\nf(g(h(i(1))))", ""),
        (filler_marks, "Part    Qty\n------  --------\nnut     4", ""),
        (filler_marks, "Done\n- - - -", "- - - -"),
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
        ("She paid 1.200, or １２００.", ""),
    ],
)
def test_inventions_are_the_names_and_numbers_that_the_document_lacks(text, invented):
    assert found(invented_terms, text, [DOCUMENT]) == invented


def paid(text, reference="Ada met engineers in Paris.", **settings):
    return RougeInstructor(**settings)(prompts=[DOCUMENT], completions=[text], summary=[reference])[0]


def test_rouge_charges_for_junk_and_is_plain_without_it():
    assert paid("Ada met engineers.") == pytest.approx(0.75)
    assert paid("Ada met engineers....") == pytest.approx(0.75 - 4 * 0.03)
    assert paid("Ada met engineers" + "." * 99) == pytest.approx(0.75 - 10 * 0.03)
    assert paid("Ada met engineers in Ada met engineers in.") == pytest.approx(8 / 13 - 4 * 0.03)
    assert rouge_f1("Ada met engineers....", ["Ada met engineers in Paris."], "rouge1") == pytest.approx(0.75)


def test_a_name_is_charged_if_the_text_has_more_new_ones_than_the_reference():
    assert paid("Ada met engineers in Rome.", "Ada met engineers in town.") == pytest.approx(0.8 - 0.03)
    assert paid("Ada met engineers in Rome.", "Ada met engineers in town.", allow_new_names=True) == pytest.approx(0.8)
    assert paid("Ada met engineers in Rome.") == pytest.approx(0.8)
    assert paid("Ada met engineers in Rome, Paris.") == pytest.approx(10 / 11 - 0.03)
    assert paid("Ada met engineers in Paris, Paris.") == pytest.approx(10 / 11)


def test_a_name_from_any_turn_of_a_chat_or_another_column_is_no_invention():
    row = {"completions": ["In Paris."], "summary": ["In town."]}
    chat = [{"role": "system", "content": "We are in Paris."}, {"role": "user", "content": "Where?"}]
    assert RougeInstructor()([chat], **row) == RougeInstructor()(["Where?"], **row, input=["In Paris."]) == [0.5]
    assert RougeInstructor()(["Where?"], **row) == [pytest.approx(0.5 - 0.03)]


def test_a_text_may_repeat_as_much_as_its_reference_and_a_phrase_as_often_as_one_document():
    def loop(documents, reference):
        return found(looping_words, HARRY, documents, [reference])

    assert loop([], "Harry plans a trip.") == "wants to go to Egypt"
    assert loop([], "He has a bad cough, and he has a bad leg.") == "Egypt"
    assert loop(["Ron wants to go to Egypt. Harry wants to go to Egypt too."], "A trip.") == ""
    assert loop(["Ron wants to go to Egypt.", "Harry wants to go to Egypt."], "A trip.") == "wants to go to Egypt"
    assert found(looping_words, f"{HARRY} He wants to go to Egypt.", [], [HARRY]) == "wants to go to Egypt"


PARTS = [
    *("Der Rat ", "die Steuern ", "Costly Bridge Repairs ", "and so on and so on ", "It rains. ", "NASA ", "31 "),
    *("1,000,000,000,000 ", "0.0.0.0 ", "| 0 | 0 |\n", "|---|---|\n", "[[0, 0], [0, 0]] ", "...... ", "\n\n\n\n"),
    *("会议于3月举行。", "很好很好", "２００人が参加した。", "แมวนั่ง", "Кошка сидит. ", f"{LONG} "),
]
texts = st.lists(st.sampled_from(PARTS), min_size=1, max_size=12).map("".join)


def examined(document, text, reference=None, **options):
    inputs = RewardInputs.of([{"prompt": document, "summary": reference}], [text], [text])
    return Examiner(reference and "summary", **options).score_rows(inputs)[0]["scores"]


@given(texts, texts.map("We saw {}".format), texts, st.sampled_from(VARIANTS), st.sampled_from(["sentence", "line"]))
def test_the_reference_earns_the_most_that_there_is(document, reference, other, variant, unit):
    reward = RougeInstructor(variant=variant).split_by(unit)
    rivals = [other, reference + other, other + reference, reference * 2, reference[: len(reference) // 2], document]
    own, *others = reward([document] * 7, [reference, *rivals], summary=[["Not this one.", reference]] * 7)
    assert own == pytest.approx(1) and max(others) <= own + 1e-9
    scores = examined(document, reference, reference, document_column="prompt")
    assert scores["loops"] == scores["filler"] == scores["invented"] == 0


@given(texts, texts, texts)
def test_what_the_document_holds_is_no_junk(before, copied, after):
    documents = [f"{before}\n\n{copied}\n\n{after}"]
    assert junk_spans(copied, documents, ["Nothing like it."]) == invented_terms(copied, documents) == []


@pytest.mark.parametrize("row", SAMPLES, ids=lambda row: row["language"])
def test_in_other_languages_a_reference_earns_one_a_paraphrase_plain_rouge_and_a_loop_less(row):
    written = [row["summary"], row["paraphrase"], row["paraphrase"] + row["paraphrase"][-24:] * 2]
    own, paraphrase, loop = RougeInstructor()([row["document"]] * 3, written, summary=[row["summary"]] * 3)
    plain = [rouge_f1(text, [row["summary"]], "rouge1") for text in written]
    assert [own, paraphrase] == pytest.approx([1, plain[1]]) and loop < plain[2] - 0.03


def test_inventions_are_reported_only_where_there_is_a_document():
    text = "She met Babbage."
    assert examined(DOCUMENT, text, "Ada met engineers.")["invented"] == 1
    assert examined(DOCUMENT, text, document_column="prompt")["invented"] == 1
    assert "invented" not in examined("Once upon a time", text)
    assert "invented" not in examined("Whom did she meet?", text, "She met a man who built engines.")
    assert "invented" not in examined("Whom did she meet?", text, "Faraday.")


@pytest.mark.parametrize("allowed", [False, True])
def test_evaluation_counts_inventions_unless_a_reward_allows_them(tmp_path, allowed):
    given = {"eval_dataset": tiny.prompts(2), "examiner": Examiner(document_column="prompt")}
    run = tiny.trainer(tmp_path, rewards=RougeInstructor(allow_new_names=allowed), given=given)
    assert ("eval_invented" in run.evaluate()) != allowed


@given(
    st.lists(st.sampled_from(["Ada", "met", "engineers", "in", "she", "paid."]), min_size=1, max_size=8).map(" ".join),
    st.sampled_from([" Rome", " 32", "......", " - - - - - -"]),
    st.sampled_from(VARIANTS),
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


def test_a_models_score_is_not_lowered_for_what_the_row_holds():
    paid = AlwaysPleased()([HARRY, "?", "?"], [HARRY] * 3, summary=["", HARRY, ""])
    assert paid[0] == paid[1] == 0.8 > paid[2]


@pytest.mark.parametrize(("sentence_gamma", "each"), [(1.0, 0.4), (0.0, 0.8)])
def test_a_sentence_that_answers_for_itself_earns_as_much_among_many(tmp_path, sentence_gamma, each):
    def two_sentences(prompts, trainer):
        rows = [[tiny.ids(text)] * len(prompts) for text in ("a", "cat sat. dog ran. </s>")]
        return {"prompt_ids": rows[0], "completion_ids": rows[1], "logprobs": None}

    options = {"sentence_gamma": sentence_gamma, "max_completion_length": 5, "max_steps": 1}
    run = tiny.trained(tmp_path, rewards=AlwaysPleased(), given={"rollout_func": two_sentences}, **options)
    assert run.batches[0]["token_rewards"][0].tolist() == pytest.approx([0, each, 0, each, 0])


OUTPUTS = ["It was a fine day at sea. We left early.", "Nobody came to the party. They all stayed home."]


def warnings_of(rewards, weights=None, references=None, outputs=OUTPUTS):
    rows = [{"prompt": "a", "summary": text} for text in OUTPUTS]
    return probe_rewards(RewardSet(rewards, weights, Manager()), rows, references, outputs, tiny.tokenizer()).warnings


def test_the_probe_catches_a_bare_mean_and_not_the_guarded_one():
    def bare_mean(completions, **_):
        return [0.8 * bool(text) for text in completions]

    for kind in ('"filler"', '"loop"', '"run-on sentence"'):
        assert kind in "".join(warnings_of([bare_mean])) and kind not in "".join(warnings_of([AlwaysPleased()]))


def test_the_probe_judges_the_weighted_total():
    def length(completions, **_):
        return [len(text.split()) for text in completions]

    given = {"references": OUTPUTS, "outputs": ["A day.", "A party."]}
    assert warnings_of([RougeInstructor(), length], [1, -0.01], **given) == []
    assert 'weighted total gives "empty" 0' in "".join(warnings_of([RougeInstructor(), length], [1, -0.2], **given))
    assert 'weighted total gives "empty"' in "".join(warnings_of([RougeInstructor()], [-1], **given))


def test_the_probe_warns_where_the_reference_is_not_at_the_top():
    def likes_cats(completions, **_):
        return [1.5 * ("Cats" in text) for text in completions]

    (warning,) = warnings_of([RougeInstructor(), likes_cats], references=OUTPUTS, outputs=["Cats.", "Dogs."])
    assert 'top score in 1 of 2 rows. Most often "model\'s output"' in warning
