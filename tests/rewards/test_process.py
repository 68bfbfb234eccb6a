import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from tests.reward_training.helpers import encoder
from trl_ext.errors import UsageError
from trl_ext.rewards import ProcessRewardInstructor, RewardModel
from trl_ext.rewards.named import RewardLoader
from trl_ext.rewards.step_formats import StepEncoder
from trl_ext.rewards.text_formats import mark

PLAIN, FRAMED = tiny.tokenizer(), tiny.tokenizer()
FRAMED.cls_token, FRAMED.sep_token = "<s>", "</s>"
mark(FRAMED, is_framed=True)


def step_model(**changes):
    torch.manual_seed(0)
    return hf.AutoModelForTokenClassification.from_config(tiny.config("llama", initializer_range=0.5, **changes)).eval()


@torch.no_grad()
def sound(model, text, label=1):
    return model(torch.tensor([tiny.ids(text)])).logits[0, -1].softmax(0)[label].item()


def test_a_model_from_trls_trainer_is_read_on_each_separator_in_one_pass():
    model, passes = step_model(), []
    wanted = [sound(model, text) / 2 for text in ("<s> a b cat sat. yes", "<s> a b cat sat. yes dog ran. yes")]
    alone = sound(model, "<s> c dog yes")
    model.register_forward_hook(lambda *_: passes.append(1))
    instructor = ProcessRewardInstructor(model, step_end="yes", tokenizer=PLAIN)
    scores = instructor.score_sentences(["a b", "c", "d"], [["cat sat. ", "dog ran."], ["dog"], []])
    assert scores == [pytest.approx(wanted, abs=1e-5), pytest.approx([alone], abs=1e-5), []]
    assert len(passes) == 1


def test_a_repeat_and_an_empty_text_earn_nothing():
    model = step_model()
    instructor = ProcessRewardInstructor(model, tokenizer=PLAIN)
    assert instructor(["a"] * 2, ["cat\n\ncat", ""]) == [pytest.approx(sound(model, "<s> a cat") / 2), 0]
    assert instructor(["a"], [""]) == [0]


def test_a_loop_earns_nothing_however_sound_the_model_finds_it():
    assert ProcessRewardInstructor(step_model(), tokenizer=PLAIN)(["a"], ["cat " * 12]) == [0]


def test_labels_with_names_of_their_own_must_be_chosen(tmp_path):
    model, load = step_model(id2label={0: "right", 1: "wrong"}), RewardLoader(reference_column="summary").load
    folder = tiny.saved(tmp_path, model)
    with pytest.raises(UsageError, match="has the labels right, wrong"):
        load(f"process:{folder}")
    assert load(f"process:{folder}:right")(["a"], ["cat"]) == [pytest.approx(sound(model, "<s> a cat", 0))]


def test_a_long_text_is_read_in_windows_and_that_is_said(tmp_path, caplog):
    model, logged = step_model(), {}
    instructor = ProcessRewardInstructor(tiny.saved(tmp_path / "narrow", model), max_length=7)
    steps = [["cat sat. ", "dog ran. ", "a b c d cat"], ["cat"]]
    scores = instructor.score_sentences(["a b c d a b", "a"], steps, log_metric=logged.__setitem__)
    first, second, *parts = (sound(model, f"<s> a b c {text}") for text in ("cat sat.", "dog ran.", "a b c", "d cat"))
    assert scores[0] == pytest.approx([first / 3, second / 3, min(parts) / 3], abs=1e-5)
    assert logged == {"rewards/narrow/too_long": 0.5} and "narrow reads 7 tokens at a time" in caplog.text


@given(st.integers(0, 30), st.lists(st.integers(0, 12), max_size=6), st.integers(5, 40), st.booleans())
def test_every_token_of_every_step_is_read_once_within_the_limit(prompt, lengths, limit, is_framed):
    steps = [f"{('cat', 'dog')[step % 2]} " * length for step, length in enumerate(lengths)]
    windows = StepEncoder(FRAMED if is_framed else PLAIN, limit).encode("a " * prompt, steps)
    read = [token for window in windows for token in window.input_ids if token in tiny.ids("cat dog")]
    assert read == tiny.ids("".join(steps))
    fits = prompt + sum(lengths) + (3 if is_framed else 1) <= limit
    assert all(len(window.input_ids) <= limit and window.is_cut != fits for window in windows)
    for window in windows:
        for step, (start, end) in zip(window.steps, window.spans, strict=True):
            assert set(window.input_ids[start:end]) == set(tiny.ids(steps[step]))


def test_neither_kind_of_head_passes_for_the_other(tmp_path):
    with pytest.raises(UsageError, match=r"scores whole texts.*prefix:MODEL"):
        ProcessRewardInstructor(encoder(tmp_path / "texts", hf.AutoModelForSequenceClassification))
    with pytest.raises(UsageError, match=r"scores steps.*process:MODEL"):
        RewardModel(encoder(tmp_path / "tokens", hf.AutoModelForTokenClassification), 1)
    with pytest.raises(UsageError, match="scores steps"):
        RewardModel(step_model(), 1, tokenizer=PLAIN)
    with pytest.raises(UsageError, match="scores would be random"):
        ProcessRewardInstructor(encoder(tmp_path / "bare"))


def test_ppo_pays_each_probability_on_the_step_that_its_options_choose(tmp_path):
    model = step_model()
    instructor = ProcessRewardInstructor(model, step_end="yes", tokenizer=PLAIN)
    data, given = tiny.prompts(1).select([0] * 8), tiny.scripted("cat yes dog ran. </s>")
    options = {"max_steps": 1, "max_completion_length": 5, "step_separator": "yes"}
    run = tiny.trained(tmp_path, rewards=instructor, data=data, given=given, **options)
    first, second = (sound(model, text) / 2 for text in ("<s> a cat yes", "<s> a cat yes dog ran. yes"))
    assert run.batches[0]["token_rewards"][0].tolist() == pytest.approx([0, first, 0, second, 0], abs=1e-5)
    with pytest.raises(UsageError, match="instructors without a model"):  # a forked worker has no GPU
        tiny.trainer(tmp_path, rewards=instructor, reward_manager="prime")
