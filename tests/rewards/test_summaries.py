"""Support and coverage, against values worked by hand."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trl_ext.errors import UsageError
from trl_ext.rewards import CoverageInstructor, SupportInstructor
from trl_ext.rewards.copying import copied_share
from trl_ext.rewards.named import RewardLoader
from trl_ext.rewards.reference_free import ModelInstructor

DOCUMENT = (
    "The board met on Monday in the old hall. After a long talk it chose to sell the farm. Nobody was against it."
)
REFERENCE = "Members agreed on selling their farm. No one objected today."  # ten words, none copied


class NoMoon(ModelInstructor):
    def probabilities(self, documents, sentences):
        return [0.0 if "moon" in sentence else 1.0 for sentence in sentences]


def support(text, reference=REFERENCE):
    instructor = SupportInstructor(NoMoon(), weight=1.0)
    return instructor.score_sentences([DOCUMENT], [instructor.split(text)], summary=[reference])[0]


def test_copied_words_are_those_in_a_run_of_four():
    assert copied_share("Then the board met on Friday in the old", DOCUMENT) == 4 / 9
    assert (copied_share("", DOCUMENT), copied_share(DOCUMENT.upper(), DOCUMENT)) == (0, 1)


def test_each_sentence_gets_its_change_to_the_supported_share_of_words():
    assert support(REFERENCE) == pytest.approx([0.6, 0.4])
    assert support(f"{REFERENCE} They flew to the moon.") == pytest.approx([0.6, 0.4, 10 / 15 - 1])


def test_neither_copying_nor_saying_little_pays():
    copy = "The board met on Monday in the old hall. After a long talk it chose to sell the farm."
    assert sum(support(copy)) == pytest.approx(0.3)
    assert support("They met.") == pytest.approx([0.2])
    assert sum(support(" ".join(["They met."] * 5))) <= 0.2
    assert support("") == []


def test_a_reference_that_copies_may_be_matched():
    copy = "After a long talk it chose to sell the farm."
    assert support(copy, copy) == pytest.approx([1])


@given(st.lists(st.sampled_from([*DOCUMENT.split(), *REFERENCE.split(), "moon", "\n"]), max_size=40).map(" ".join))
def test_no_text_earns_more_than_a_supported_reference(text):
    assert sum(support(text)) <= 1 + 1e-9


def test_coverage_is_the_expected_f1_against_a_draw_from_the_document():
    document = "cat " * 30 + "horse " * 20  # a draw of ten words has six cats and four horses
    drawn, one_cat, two_cats = 6 * 3 + 4 * 4, 1 - math.exp(-6), 1 - 7 * math.exp(-6)  # the stem "hors"
    first, second = 2 * 3 * one_cat / (3 + drawn), 2 * 3 * (one_cat + two_cats) / (9 + drawn)
    scores = CoverageInstructor().score_sentences([document], [["Cat. ", "Cat dog."]])
    assert scores == [pytest.approx([first, second - first])]


def test_coverage_charges_for_junk():
    plain, looping = CoverageInstructor()([DOCUMENT] * 2, ["They sell the farm.", "They sell the farm and " * 4])
    assert looping < 0 < plain


def test_content_is_rouge_with_references_and_coverage_without():
    names = [RewardLoader(reference_column=column).load("content").__name__ for column in ("summary", None)]
    assert names == ["rouge1", "coverage"]
    with pytest.raises(UsageError, match="rouge1 needs references"):
        RewardLoader(reference_column=None).load("rouge1")


def test_a_word_is_paid_for_following_the_same_word_as_in_a_source_and_only_once():
    text = "Moon board met in the board met"
    (scores,) = SupportInstructor(NoMoon(), weight=7.0).score_words([DOCUMENT], [text], summary=[REFERENCE])
    assert scores == [0, 0, 1, None, None, 1, -1]
