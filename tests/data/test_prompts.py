import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from trl_ext.data.prompts import PromptEncoder
from trl_ext.data.templates import split_template

DOCUMENT = "cat " + "a " * 1998 + "dog"
TOKENIZER = tiny.tokenizer(chat=True, adds_bos=True)


def chat(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize(
    ("side", "first", "last"), [("right", "cat", "a"), ("left", "a", "dog"), ("middle", "cat", "dog")]
)
def test_truncation_keeps_the_instruction_the_markers_and_the_assistant_header(side, first, last):
    encoder = PromptEncoder(TOKENIZER, 128, side, split_template("b c {document} d"), system_prompt="yes")
    (ids,) = encoder.encode([chat(DOCUMENT)])
    assert ids == tiny.ids(f"<s> user yes </s> user b c {first} {'a ' * 116} {last} d </s> bot")


@given(
    st.lists(st.integers(1, 30), min_size=1, max_size=3),
    st.integers(14, 40),
    st.sampled_from(["left", "right", "middle"]),
)
def test_any_chat_fits_and_keeps_its_turns(lengths, limit, side):
    (ids,) = PromptEncoder(TOKENIZER, limit, side).encode([[chat("a " * length)[0] for length in lengths]])
    assert len(ids) == min(limit, sum(lengths) + 2 * len(lengths) + 2)
    assert ids.count(tiny.EOS) == len(lengths)


@pytest.mark.parametrize("prompt", ["a b", "<s> a b", chat("a b")])
def test_every_prompt_gets_exactly_one_bos(prompt):
    (ids,) = PromptEncoder(TOKENIZER).encode([prompt])
    assert ids[0] == tiny.BOS and ids.count(tiny.BOS) == 1


def test_braces_in_a_template_stay_text():
    assert split_template('{"task": 1} {prompt} {0}') == ('{"task": 1} ', " {0}")


def test_an_oversized_row_is_named_dropped_or_counted(tmp_path, caplog):
    data = Dataset.from_dict({"prompt": ["a"] * 900 + [DOCUMENT] + ["b"] * 99})
    with pytest.raises(ValueError, match=r"row 900 .*2000 tokens.*limit is 128.*truncation"):
        tiny.trainer(tmp_path, data=data, max_prompt_length=128)
    assert len(tiny.trainer(tmp_path, data=data, max_prompt_length=128, truncation="drop").train_dataset) == 999
    tiny.trainer(tmp_path, data=data, truncation="left")
    assert "dropped 1 of 1000" in caplog.text and "truncating 1 of 1000 prompts, which are over 188" in caplog.text


def test_a_run_trains_on_the_cut_prompt_and_rewards_see_the_whole(tmp_path):
    def whole(prompts, **_):
        return [float(prompt == DOCUMENT) for prompt in prompts]

    options = {"max_prompt_length": 4, "truncation": "middle", "prompt_template": "b {prompt} c"}
    run = tiny.trained(tmp_path, rewards=whole, data=Dataset.from_dict({"prompt": [DOCUMENT] * 8}), **options)
    assert run.batches[0]["prompt_ids"][0].tolist() == tiny.ids("b cat dog c")
    assert tiny.logged(run, "reward") == [1, 1]


def test_a_role_in_another_case_is_refused():
    chats = Dataset.from_dict({"prompt": [[{"role": "User", "content": "a"}]]})
    with pytest.raises(ValueError, match=r'row 0 has the role "User".*Write "user"'):
        PromptEncoder(tiny.tokenizer(chat=True), None, "error").check(chats, "rows")
