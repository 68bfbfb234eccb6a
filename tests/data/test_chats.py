"""Chats as people log them, and templates that name columns."""

import json
from pathlib import Path

import pytest
import transformers as hf
import trl
from datasets import Dataset

from tests import tiny
from trl_ext.data.columns import with_prompts
from trl_ext.data.files import read_table
from trl_ext.data.prompts import PromptEncoder
from trl_ext.data.templates import split_template
from trl_ext.errors import UsageError
from trl_ext.rewards import RewardModel

CALL = {"id": "call_1", "type": "function", "function": {"name": "add", "arguments": '{"a": 2, "b": 3}'}}
LOGGED = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Two "}, {"type": "text", "text": "and three?"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call_1", "content": "5"},
]


def by_bytes(template="qwen2_5"):
    tokenizer = hf.ByT5Tokenizer()
    tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates" / f"{template}.jinja").read_text()
    return tokenizer


def read(tokenizer, row, template=None, max_length=None, **options):
    encoder = PromptEncoder(tokenizer, max_length, "right", split_template(template), **options)
    (ids,) = encoder.encode_rows([row])
    return tokenizer.decode(ids).removesuffix("</s>")


def test_an_openai_log_in_a_file_reads_as_the_chat_that_the_template_expects(tmp_path):
    rows = [{"messages": LOGGED}, {"messages": [{"role": "user", "content": "Hello"}]}]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tokenizer = by_bytes()
    table = with_prompts(read_table(tmp_path / "log.jsonl", ["messages"]), "messages", "log", as_chat=True)
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": 3}}}
    expected = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Two and three?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "5"},
    ]
    for row, chat in zip(PromptEncoder(tokenizer).check(table, "log"), (expected, rows[1]["messages"]), strict=True):
        assert read(tokenizer, row) == tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)


def test_a_template_that_knows_no_tools_gets_the_call_as_text():
    tokenizer = hf.ByT5Tokenizer()
    tokenizer.chat_template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    call = '<tool_call>{"name": "add", "arguments": {"a": 2, "b": 3}}</tool_call>'
    assert read(tokenizer, {"prompt": LOGGED}) == f"[system]Be brief.[user]Two and three?[assistant]{call}[tool]5"


def test_a_template_that_takes_arguments_as_json_text_gets_them_so():
    assert 'add\n```json\n{"a": 2, "b": 3}' in read(by_bytes("deepseekv3"), {"prompt": LOGGED})


@pytest.mark.parametrize("template", ["gemma3", "phi3_5", "deepseek_r1_distill"])
def test_a_chat_that_its_template_rejects_or_writes_in_part_gets_a_clear_error(template):
    with pytest.raises(UsageError, match="cannot write a chat with the roles system, user, assistant, tool"):
        read(by_bytes(template), {"prompt": LOGGED})


def test_a_logged_history_trains_with_a_reward_model(tmp_path):
    history = [LOGGED[1] | {"content": "a b"}, *LOGGED[2:]]
    reward = RewardModel(tiny.classifier(), tokenizer=tiny.tokenizer(chat=True))
    data, given = Dataset.from_dict({"prompt": [history] * 8}), {"processing_class": tiny.tokenizer(chat=True)}
    batch = tiny.trained(tmp_path, rewards=reward, data=data, given=given, max_steps=1).batches[0]
    assert tiny.tokenizer().decode(batch["prompt_ids"][0]).startswith("<s> user a b </s> bot <unk>")


@pytest.mark.parametrize(
    ("opening", "options", "ending"),
    [
        ("It is", {}, "<|im_start|>assistant\nIt is"),
        ("It is", {"continue_final_message": True}, "<|im_start|>assistant\nIt is"),
        ("It is", {"continue_final_message": False}, "It is<|im_end|>\n<|im_start|>assistant\n"),
        ("", {}, "Why?<|im_end|>\n<|im_start|>assistant\n"),
    ],
)
def test_the_assistants_opening_words_are_continued(opening, options, ending):
    chat = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": opening}]
    assert read(by_bytes(), {"prompt": chat}, chat_template_kwargs=options).endswith(ending)


def test_opening_words_are_never_cut_and_a_reward_model_reads_them_with_the_completion():
    tokenizer, seen = tiny.tokenizer(chat=True), []
    chat = [{"role": "user", "content": "a b c"}, {"role": "assistant", "content": "yes cat dog cat"}]
    assert read(tokenizer, {"prompt": chat}, max_length=9) == "<s> user a </s> bot yes cat dog cat"
    model = tiny.classifier()
    model.register_forward_pre_hook(lambda _, args, kwargs: seen.extend(kwargs["input_ids"]), with_kwargs=True)
    RewardModel(model, tokenizer=tokenizer)([chat], [[{"role": "assistant", "content": " no"}]])
    assert tokenizer.decode(seen[0]) == "<s> user a b c </s> bot yes cat dog cat no </s>"


ROW = {"prompt": "Add {n}.", "input": "{prompt} 1", "n": 2, "blank": None, "document": "doc", "a b": "c"}


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{prompt} {input}", "Add {n}. {prompt} 1"),
        ("{n}{blank}{a b}: {document}", "2c: Add {n}."),
        ("{document}: {prompt} {prompt}", "doc: Add {n}. Add {n}."),
        ("{input}!", "{prompt} 1!"),
        (
            '{"n": {n}} {other} {{other}} {{n}} \\boxed{n} {prompt}',
            '{"n": 2} {other} {{other}} {n} \\boxed{n} Add {n}.',
        ),
    ],
)
def test_a_template_is_filled_from_the_columns_and_other_braces_stay_text(template, expected):
    assert read(hf.ByT5Tokenizer(), ROW, template) == expected


def test_the_longest_of_prompt_and_columns_is_cut():
    row = {"prompt": "cat dog", "input": "a b c d a b c d"}
    assert read(tiny.tokenizer(), row, "{prompt} yes {input} no", max_length=8) == "cat dog yes a b c d no"


def test_a_name_that_is_no_column_gets_a_warning_and_a_template_that_takes_nothing_is_refused(tmp_path, caplog):
    data = Dataset.from_list([{"prompt": "a", "input": "cat"}] * 8)
    run = tiny.trained(tmp_path, data=data, max_steps=1, prompt_template="{prompt} {input} {inptu}")
    assert run.batches[0]["prompt_ids"][0].tolist() == tiny.ids("a cat <unk>")
    assert 'no column "inptu"' in caplog.text
    with pytest.raises(UsageError, match="or name a column of train_dataset"):
        tiny.trainer(tmp_path, data=data, prompt_template="{text}")
