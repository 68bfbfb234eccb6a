from trl_ext.data.sample import workshop_notes
from trl_ext.rewards import split_sentences


def test_the_sample_is_repeatable_and_its_summaries_have_several_sentences():
    notes = workshop_notes(50)
    assert notes.to_list() == workshop_notes(50).to_list()
    assert {len(split_sentences(summary)) for summary in notes["summary"]} == {3}
