"""Tools, and environments that wait."""

import asyncio
import json
import sqlite3
import sys
import threading

import pytest
import transformers as hf
from datasets import Dataset

from tests import tiny
from tests.conformance.chat_models import TEMPLATES, Scripted, call, tokenizer_of
from tests.conformance.plain import rows_of
from tests.options.ppo_runs import ThreeTurns
from trl_ext.data.prompts import PromptEncoder
from trl_ext.errors import UsageError
from trl_ext.generation.generator import Generator
from trl_ext.generation.sampling import Samples
from trl_ext.generation.tools import ToolLimits, schemas_of
from trl_ext.ppo import Step
from trl_ext.rewards import Instructor
from trl_ext.rewards.texts import get_documents

QUESTION = [{"role": "user", "content": "2+3?"}]
END = "<|im_end|>"
BARE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}{{ '[assistant]' * add_generation_prompt }}"


def add(a: int, b: int) -> int:
    """Add.

    Args:
        a: One number.
        b: Another.
    """
    return a + b


def tokenizer_with(template):
    tokenizer = hf.ByT5Tokenizer()
    tokenizer.chat_template = BARE if template == "bare" else TEMPLATES[template].read_text()
    return tokenizer


def replies_to(text, tools=(add,), row=None, template="qwen3", **settings):
    episode = Scripted(tokenizer_of(template), tools, **settings).play(text + END, "Done." + END, **row or {})
    return [each["content"] for each in episode.completion if each["role"] == "tool"], episode


def as_tool(function):
    """`function`, as the tool "run"."""
    function.__name__, function.__doc__ = "run", "Runs."
    return function


def test_the_policy_reads_its_mistakes_and_a_turn_without_a_call_ends_the_episode():
    replies, episode = replies_to(call({"a": 1, "b": 1}) + call({"a": 1}) + call({}, "sub") + call([1, 1]))
    assert replies[0] == "2" and "TypeError" in replies[1] and "among: add" in replies[2] and "TypeError" in replies[3]
    assert episode.metrics == {"tool_calls": 4, "tool_failures": 3} and episode.tool_replies == "2"
    assert len(replies_to("It is 5.")[1].turns) == 1


@pytest.mark.parametrize("inside", ["{", "3", "null", '{"name": 3}', '{"function": []}', "[" * 5000, "9" * 5000])
def test_a_malformed_call_is_answered_with_an_error(inside):
    (reply,), episode = replies_to(f"<tool_call>{inside}</tool_call>")
    assert "write a whole call" in reply and episode.answer == "Done."


@pytest.mark.parametrize("template", ["qwen3", "smollm2"])
def test_a_call_inside_reasoning_is_not_run(template):
    thought = f"<think>{call({'a': 1, 'b': 1})}</think>"
    assert replies_to(thought + call({"a": 2, "b": 2}), template=template)[0] == ["4"]
    assert replies_to(thought.removesuffix("</think>"), template=template)[0] == []


def hang():
    while True:
        try:
            threading.Event().wait()
        except Exception:
            continue


async def wait():
    await asyncio.Event().wait()


def cancel():
    raise asyncio.CancelledError


async def leave():
    sys.exit(3)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (hang, "TimeoutError: no reply within 0.2 seconds"),
        (wait, "TimeoutError: no reply within 0.2 seconds"),
        (lambda: sys.exit(3), "SystemExit: 3"),
        (leave, "SystemExit: 3"),
        (cancel, "CancelledError"),
        (lambda: 10**5000, "ValueError: Exceeds the limit"),
        (lambda: "half \ud83d", "half ?"),
        (lambda: "".join(map(chr, range(0xFDD0, 0xFDF0))), "\ufdd0"),
        (lambda: "", ""),
        (lambda: None, "None"),
    ],
)
def test_nothing_that_a_tool_does_ends_the_episode(function, expected):
    (reply,), episode = replies_to(call({}, "run"), [as_tool(function)], limits=ToolLimits(seconds=0.2))
    assert reply.startswith(expected) and episode.answer == "Done."
    json.dumps(episode.records, ensure_ascii=False).encode()


def test_a_tool_may_hold_what_works_in_one_thread_alone():
    database = sqlite3.connect(":memory:")
    assert replies_to(call({}, "run"), [as_tool(lambda: database.execute("select 7").fetchone()[0])])[0] == ["7"]
    database.close()


def test_a_huge_reply_is_cut_to_its_limit_or_to_the_room_that_is_left():
    tools = [as_tool(lambda: "ab" * 500_000)]
    (reply,), _ = replies_to(call({}, "run"), tools, limits=ToolLimits(reply_tokens=5))
    assert reply == "ababa\n[999995 more characters are cut]"
    (reply,), episode = replies_to(call({}, "run"), tools, max_length=1200)
    assert reply.startswith("ab" * 50) and reply.endswith("are cut]") and not episode.is_cut_off


def test_calls_beyond_the_rounds_are_not_run():
    asked = call({"a": 2, "b": 3}) + END
    episode = Scripted(tokenizer_of("qwen3"), [add], limits=ToolLimits(rounds=1)).play(asked, asked, asked)
    assert len(episode.turns) == 2 and episode.metrics["tool_calls"] == 1


@pytest.mark.parametrize("cell", [["run"], "run", '["run"]', [{"type": "function", "function": {"name": "run"}}]])
def test_a_row_chooses_its_tools(cell):
    tools = [add, as_tool(lambda: "ran")]
    replies, episode = replies_to(call({}, "run") + call({"a": 1, "b": 1}), tools, {"tools": cell})
    prompt = tokenizer_of("qwen3").decode(episode.prompt_ids)
    assert replies[0] == "ran" and replies[1].endswith("among: run") and '"run"' in prompt and '"add"' not in prompt


def test_a_tools_column_reaches_the_template_as_it_was_written():
    tokenizer, schemas = tokenizer_of("qwen3"), list(schemas_of([add, as_tool(lambda: 1)]).values())
    expected = tokenizer.apply_chat_template(QUESTION, tools=schemas, add_generation_prompt=True, return_dict=False)
    for cell in (schemas, json.dumps(schemas)):
        rows = Dataset.from_dict({"prompt": [QUESTION], "tools": [cell]})
        assert PromptEncoder(tokenizer).encode_rows(list(rows)) == [expected]
        assert PromptEncoder(tokenizer).lengths(rows, "rows") == [len(expected)]
    other = PromptEncoder(tokenizer).encode_rows([{"prompt": QUESTION, "tools": "hammer, saw"}])
    assert other == PromptEncoder(tokenizer).encode([QUESTION])


def test_a_model_that_would_not_stop_after_its_call_is_refused():
    tokenizer, reply = tokenizer_of("gptoss"), [{"role": "tool", "name": "add", "content": "5"}]
    with pytest.raises(UsageError, match="would not stop after a tool call"):
        PromptEncoder(tokenizer).encode_reply(QUESTION, 0, reply, [tokenizer.eos_token_id])


def test_the_answers_opening_words_in_the_prompt_are_not_the_policys():
    prompt = [*QUESTION, {"role": "assistant", "content": "It is"}]
    assert Scripted(tokenizer_of("gemma4")).play(" 5.<turn|>", prompt=prompt).answer.strip() == "5."


def test_rewards_get_reasoning_in_a_channel_apart_from_the_content():
    turn = "<|channel|>analysis<|message|>4?<|end|><|start|>assistant<|channel|>final<|message|>5.<|return|>"
    completion = Scripted(tokenizer_of("gptoss")).play(turn).completion
    assert completion == [{"role": "assistant", "thinking": "4?", "content": "5."}]


class Reader(Instructor):
    def score_sentences(self, prompts, sentences, **columns):
        self.read = sentences[0], get_documents(prompts, columns, None, self)[0]
        return [[1.0, 2.0][: len(row)] for row in sentences]


def test_instructors_score_the_final_answer_against_what_the_tools_returned(tmp_path, monkeypatch):
    reader, asked = Reader(), "Wait. " + call({"a": 2, "b": 3})
    run = scripted_trainer(tmp_path, monkeypatch, [asked, "<think>Hm.</think>It is 5. Yes."], reader)
    run.train()
    assert reader.read == (["It is 5. ", "Yes."], "5")
    paid = run.batches[0]["token_rewards"][0]
    assert paid[-7:].tolist() == [1, 0, 0, 0, 0, 2, 0] and paid.sum() == 3


def test_a_format_that_nobody_parses_is_refused_for_instructors_alone(tmp_path):
    tokenizer = tokenizer_of("mistral_large_4")
    model, data = tiny.model("llama", vocab_size=len(tokenizer)), Dataset.from_dict({"prompt": [QUESTION] * 8})
    with pytest.raises(UsageError, match="response_template"):
        tiny.trainer(tmp_path, model, Reader(), data, given={"processing_class": tokenizer})
    with pytest.warns(UserWarning, match="each whole turn as the answer"):
        tiny.trainer(tmp_path, model, data=data, given={"processing_class": tokenizer})
    fields = {"thinking": {"open": "[THINK]", "close": "[/THINK]"}, "content": {}}
    tokenizer.response_template = {"start_anchor": "[/INST]", "fields": fields}
    assert Scripted(tokenizer).play("[THINK]4?[/THINK]5.<eos>").answer == "5."


def scripted_trainer(folder, monkeypatch, turns, rewards, **options):
    tokenizer = tokenizer_with("bare")

    def complete(self, contexts, decoding, streams, **_):
        return Samples([tokenizer.encode(turns[stream[2]]) for stream in streams])

    monkeypatch.setattr(Generator, "complete", complete)
    given = {"processing_class": tokenizer, "tools": options.pop("tools", [add])}
    model = tiny.model("llama", vocab_size=384, eos_token_id=tokenizer.eos_token_id)
    data, options = (
        Dataset.from_dict({"prompt": [QUESTION] * 2}),
        {"max_steps": 1, "per_device_train_batch_size": 2} | options,
    )
    return tiny.trainer(folder, model, rewards, data, given=given, max_completion_length=99, **options)


def test_a_tools_reply_is_read_and_not_trained_on_and_rewards_get_the_messages(tmp_path, monkeypatch):
    seen, asked = [], call({"a": 2, "b": 3})

    def reward(completions, **_):
        seen.extend(completions)
        return [1.0] * len(completions)

    run = scripted_trainer(tmp_path, monkeypatch, [asked, "5."], reward)
    run.train()
    batch, decode = run.batches[0], run.processing_class.decode
    prompt, completion = next(rows_of(batch))
    assert '"name": "add"' in decode(prompt) and decode(completion) == f"{asked}</s>[tool]5</s>[assistant]5.</s>"
    assert decode(batch["completion_ids"][0][batch["tool_mask"][0].bool()]) == f"{asked}</s>5.</s>"
    assert [(each["role"], each["content"]) for each in seen[0]] == [
        ("assistant", ""),
        ("tool", "5"),
        ("assistant", "5."),
    ]
    assert seen[0][0]["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 2, "b": 3}}
    assert tiny.logged(run, "env/tool_calls") == [1] and tiny.logged(run, "completions/clipped_ratio") == [0]
    assert run.evaluate(Dataset.from_dict({"prompt": [QUESTION]}))["eval_tool_calls"] == 1


def test_a_tools_last_reply_never_passes_for_the_policys_answer(tmp_path, monkeypatch):
    seen, asked = [], call({"a": 2, "b": 3})
    run = scripted_trainer(
        tmp_path, monkeypatch, ["Wait." + asked] * 2, lambda solution_str: seen.append(solution_str) or 0.0, max_turns=2
    )
    run.train()
    assert seen == ["Wait."] * 2 and tiny.logged(run, "completions/clipped_ratio") == [1]


def test_the_limits_on_tools_reach_a_run(tmp_path, monkeypatch):
    seen, limits = [], {"max_tool_calling_iterations": 1, "tool_timeout": 0.05, "max_tool_reply_length": 34}

    def reward(completions, **_):
        seen.extend(each["content"] for each in completions[0])
        return [0.0] * len(completions)

    scripted_trainer(
        tmp_path, monkeypatch, ["Hm." + call({}, "run")] * 3, reward, tools=[as_tool(hang)], **limits
    ).train()
    assert seen == ["Hm.", "TimeoutError: no reply within 0.05\n[8 more characters are cut]", "Hm."]


def test_async_tools_of_a_batch_wait_side_by_side(tmp_path, monkeypatch):
    both_waiting = asyncio.Barrier(2)

    async def meet() -> str:
        """Wait for the other episode."""
        await asyncio.wait_for(both_waiting.wait(), 5)
        return "met"

    run = scripted_trainer(tmp_path, monkeypatch, [call({}, "meet"), "ok"], tiny.cat_share, tools=[meet])
    run.train()
    assert (tiny.logged(run, "env/tool_calls"), tiny.logged(run, "env/tool_failures")) == ([1], [0])


def test_async_episodes_overlap_and_learn_what_plain_ones_do(tmp_path):
    all_waiting = asyncio.Barrier(8)

    class Plain:
        def reset(self, seed, **row):
            self.turns = 0
            return " a"

        def step(self, text):
            self.turns += 1
            return Step(" b", text.count("cat"), self.turns == 2)

    class Waiting(Plain):
        async def reset(self, seed, **row):
            await asyncio.wait_for(all_waiting.wait(), 5)
            return super().reset(seed)

        async def step(self, text):
            await asyncio.wait_for(all_waiting.wait(), 5)
            return super().step(text)

    runs = [tiny.trained(tmp_path / kind.__name__, given={"environment_factory": kind}) for kind in (Plain, Waiting)]
    assert not tiny.changed(*(tiny.weights(run.model) for run in runs))


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ({"tools": [lambda: 1]}, {}, "type hints, and a docstring"),
        ({"tools": [add, add]}, {}, "same name"),
        ({"processing_class": tiny.tokenizer()}, {}, "no chat template"),
        ({"processing_class": tokenizer_with("gemma3")}, {}, "cannot write a chat with the roles"),
        ({"environment_factory": ThreeTurns}, {}, "an environment of their own"),
        ({}, {"keep_history": False}, "Leave keep_history on"),
        ({}, {"rewards": None}, "There is no reward"),
        ({}, {"data": tiny.prompts()}, "called in a chat"),
        ({}, {"data": Dataset.from_dict({"prompt": [QUESTION] * 8, "tools": [["sub"]] * 8})}, '"sub" among its'),
        ({"processing_class": tokenizer_with("lfm2")}, {}, "can parse this chat template's tool calls"),
        ({}, {"max_turns": 3, "max_tool_calling_iterations": 1}, "Set one of them"),
        ({"tools": None}, {"tool_timeout": 5}, "no effect without tools"),
    ],
)
def test_tools_that_cannot_work_are_refused(tmp_path, given, options, message):
    given = {"tools": [add], "processing_class": tokenizer_with("bare")} | given
    options = {"data": Dataset.from_dict({"prompt": [QUESTION] * 8})} | options
    with pytest.raises(UsageError, match=message):
        tiny.trainer(tmp_path, tiny.model("llama", vocab_size=384), given=given, **options)
