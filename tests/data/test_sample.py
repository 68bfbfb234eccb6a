import zlib

from trl_ext.data.sample import marked_summaries, review_openings, workshop_notes
from trl_ext.rewards import split_sentences


def test_the_sample_is_repeatable_and_its_summaries_have_several_sentences():
    notes = workshop_notes(50)
    assert notes.to_list() == workshop_notes(50).to_list()
    assert {len(split_sentences(summary)) for summary in notes["summary"]} == {3}


def test_the_samples_have_the_rows_that_released_runs_resume_on():
    samples = (workshop_notes(), marked_summaries(), review_openings())
    assert [zlib.crc32(str(rows.to_list()).encode()) for rows in samples] == [2644672442, 1762359350, 1788404601]
