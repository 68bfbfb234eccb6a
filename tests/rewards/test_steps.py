import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from trl_ext import PPOConfig, PPOTrainer
from trl_ext.errors import UsageError
from trl_ext.rewards import Instructor, PrefixInstructor
from trl_ext.rewards.steps import Steps

TEXT = "a sat. b yes c ran. </s>"


class Numbered(Instructor):
    def score_sentences(self, prompts, sentences, **columns):
        return [list(range(1, len(row) + 1)) for row in sentences]


def paid(tmp_path, reward, **options):
    options |= {"given": tiny.scripted(TEXT), "max_steps": 1, "max_completion_length": 7}
    return tiny.row_of(tiny.trained(tmp_path, rewards=reward, **options).batches[0], TEXT, "token_rewards")


@pytest.mark.parametrize(
    ("steps", "pieces"),
    [
        (Steps("line"), ["\n\n1+1=2. So\r\n\n", "  2+1=3\r", "3\n "]),
        (Steps("paragraph"), ["\n\nOne.\nTwo.\r\n \r\n\n", "Three"]),
        (Steps(separator="(.)"), ["a.b(.)", " c\n(.) "]),
    ],
)
def test_splits(steps, pieces):
    assert steps.split("".join(pieces)) == pieces


@given(st.text("a.\n\r |", max_size=20), st.sampled_from([Steps("line"), Steps("paragraph"), Steps(separator="|\n")]))
def test_steps_join_to_the_text_and_none_is_blank(text, steps):
    pieces = steps.split(text)
    assert "".join(pieces) == text
    assert all(piece.strip() for piece in pieces) or pieces == [text]


@pytest.mark.parametrize("manager", ["naive", "prime"])
def test_the_option_reaches_an_instructor_and_does_not_stay_on_it(tmp_path, manager):
    instructor = Numbered()
    assert paid(tmp_path, instructor, step_separator="yes", reward_manager=manager) == [0, 0, 0, 1, 0, 2, 0]
    assert instructor.split("Say yes now. Go.") == ["Say yes now. ", "Go."]


def test_an_instructors_own_choice_stands_and_that_is_said(tmp_path):
    with pytest.warns(UserWarning, match="Numbered splits in its own way, not by step_separator"):
        assert paid(tmp_path, Numbered().split_by(separator="b"), step_separator="yes") == [0, 0, 1, 0, 0, 2, 0]
    assert PrefixInstructor(len).split_by("line").split("A. B.\nC") == ["A. B.\n", "C"]


def test_generate_and_step_use_the_same_steps(tmp_path):
    args, recorder = tiny.arguments(tmp_path, step_separator="yes", max_completion_length=7), tiny.Recorder()
    trainer = PPOTrainer(tiny.model(), args=args, processing_class=tiny.tokenizer(), callbacks=[recorder])
    completions = trainer.generate(["a"] * 16)
    assert all(each.sentences == Steps(separator="yes").split(each.text) for each in completions)
    assert any(each.sentences != Steps().split(each.text) for each in completions)
    trainer.step(["a"] * 8, [tiny.ids(TEXT)] * 8, [[1, 2]] * 8)
    assert tiny.row_of(recorder.batches[0], TEXT, "token_rewards") == [0, 0, 0, 1, 0, 2, 0]


@pytest.mark.parametrize(
    "options", [{"step_unit": "lines"}, {"step_separator": ""}, {"step_unit": "line", "step_separator": "|"}]
)
def test_steps_that_make_no_sense_are_refused(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        PPOConfig(bf16=False, **options)


def test_a_typed_line_break_is_pointed_out():
    with pytest.warns(UserWarning, match="no line break"):
        PPOConfig(bf16=False, step_separator=r"\n\n")
