"""Tools, and environments that wait."""

import asyncio
import json
from pathlib import Path

import pytest
import transformers as hf
import trl
from datasets import Dataset

from tests import tiny
from tests.conformance.plain import rows_of
from trl_ext.data.prompts import PromptEncoder
from trl_ext.errors import UsageError
from trl_ext.generation.awaiting import awaited
from trl_ext.generation.generator import Generator
from trl_ext.generation.sampling import Samples
from trl_ext.generation.tools import Toolbox
from trl_ext.ppo import Step

QUESTION = [{"role": "user", "content": "2+3?"}]
BARE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}{{ '[assistant]' * add_generation_prompt }}"


def add(a: int, b: int) -> int:
    """Add.

    Args:
        a: One number.
        b: Another.
    """
    return a + b


def tokenizer_with(template):
    tokenizer, path = hf.ByT5Tokenizer(), Path(trl.__file__).parent / "chat_templates" / f"{template}.jinja"
    tokenizer.chat_template = BARE if template == "bare" else path.read_text()
    return tokenizer


def call(arguments, name="add"):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def replies_to(text, tools=(add,), template="bare"):
    (step,) = awaited([Toolbox(tools, tokenizer_with(template))().step(text)])
    return [message["content"] for message in step.observation], step


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "qwen3_5_nothink", "llama3_1", "glm4moe"])
def test_a_call_as_the_models_own_template_writes_it_is_run_and_its_reply_is_read(template):
    tokenizer = tokenizer_with(template)
    said = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": 3}}}],
    }
    whole = tokenizer.apply_chat_template([*QUESTION, said], tokenize=False)
    text = (
        whole.rpartition("assistant")[2].removeprefix("|>").removeprefix("<|end_header_id|>").rpartition("</think>")[2]
    )
    assert replies_to(text.split("<|im_end|>")[0].split("<|eot_id|>")[0], template=template)[0] == ["5"]
    Toolbox([add], tokenizer).check(PromptEncoder(tokenizer))


def test_the_policy_reads_its_mistakes_and_a_turn_without_a_call_ends_the_episode():
    replies, step = replies_to(call({"a": 1, "b": 1}) + call({"a": 1}) + call({}, "sub") + "<tool_call>{</tool_call>")
    assert replies[0] == "2" and "TypeError" in replies[1] and all("among: add" in each for each in replies[2:])
    assert step.metrics == {"tool_calls": 4, "tool_failures": 3} and not step.done
    assert replies_to("It is 5.")[1].done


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
        ("assistant", asked),
        ("tool", "5"),
        ("assistant", "5."),
    ]
    assert seen[0][0]["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 2, "b": 3}}
    assert tiny.logged(run, "env/tool_calls") == [1] and tiny.logged(run, "completions/clipped_ratio") == [0]
    assert run.evaluate(Dataset.from_dict({"prompt": [QUESTION]}))["eval_tool_calls"] == 1


def test_a_tools_last_reply_never_passes_for_the_policys_answer(tmp_path, monkeypatch):
    seen, asked = [], call({"a": 2, "b": 3})
    run = scripted_trainer(
        tmp_path, monkeypatch, [asked] * 2, lambda solution_str: seen.append(solution_str) or 0.0, max_turns=2
    )
    run.train()
    assert seen == [asked] * 2 and tiny.logged(run, "completions/clipped_ratio") == [1]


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
        ({"environment_factory": object}, {}, "an environment of their own"),
        ({}, {"keep_history": False}, "Leave keep_history on"),
        ({}, {"rewards": None}, "There is no reward"),
        ({}, {"data": tiny.prompts()}, "called in a chat"),
    ],
)
def test_tools_that_cannot_work_are_refused(tmp_path, given, options, message):
    given = {"tools": [add], "processing_class": tokenizer_with("bare")} | given
    options = {"data": Dataset.from_dict({"prompt": [QUESTION] * 8})} | options
    with pytest.raises(UsageError, match=message):
        tiny.trainer(tmp_path, tiny.model("llama", vocab_size=384), given=given, **options)
