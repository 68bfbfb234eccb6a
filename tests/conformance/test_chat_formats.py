"""Every chat template that TRL ships is read rightly, or refused. The template itself says what a model would write.

`python -m tests.conformance.test_chat_formats` counts both kinds.
"""

import json
import os
from collections import Counter

import pytest
from jinja2 import TemplateError

from tests.conformance.chat_models import QUESTION, TEMPLATES, Scripted, call, stop_ids, tokenizer_of
from trl_ext.errors import UsageError

ANSWER, THOUGHT = "It is 42. So there.", "Maybe QQ."
MUST_PASS = ("qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "gptoss", "gemma4", "glm4moe", "deepseekv3", "smollm2")
_cut_already = set()


class Model:
    def __init__(self, name):
        self.calls, self.reply = [], None

        def add(a: int, b: str) -> str:
            """Add.

            Args:
                a: A number.
                b: A number, as text.
            """
            self.calls.append((a, b))
            return self.reply or f"sum {a + int(b)}"

        self.tokenizer, self.tools = tokenizer_of(name), [add]
        self.stops = self.tokenizer.convert_ids_to_tokens(stop_ids(self.tokenizer))

    def collector(self, tools=()):
        collector = Scripted(self.tokenizer, tools, enable_thinking=True)
        self.options = {"enable_thinking": True, "tools": collector.environments.tools_for({}) or None}
        return collector

    def rendered(self, *messages, **options):
        try:
            return self.tokenizer.apply_chat_template([*QUESTION, *messages], tokenize=False, **self.options | options)
        except TypeError:  # it takes arguments as JSON text
            messages = json.loads(json.dumps(messages))
            for each in messages[0]["tool_calls"]:
                each["function"]["arguments"] = json.dumps(each["function"]["arguments"])
            return self.rendered(*messages, **options)

    def turn(self, said, *later):
        """What follows the prompt in the template's own rendering, up to the first stop token."""
        prompt, whole = self.rendered(add_generation_prompt=True), self.rendered(said, *later)
        prompt, whole = (self.tokenizer.encode(text.rpartition("plus 22?")[2]) for text in (prompt, whole))
        text = self.tokenizer.decode(whole[len(os.path.commonprefix([prompt, whole])) :])  # noqa: RUF071
        opened = self.tokenizer.decode(prompt).rstrip()
        if opened.endswith("<think>") and "</think>" not in text:
            text = f"{THOUGHT}</think>{text}"  # the template drops the reasoning that it makes the model write
        if opened.endswith(("</think>", "<channel|>")) and THOUGHT in text:
            return self.turn({"role": "assistant", "content": said["content"]})  # or it makes the model write none
        ends = [text.index(stop) + len(stop) for stop in self.stops if stop in text]
        return text[: min(ends)] if ends else text + "<eos>"

    def calling(self, *pairs):
        """A turn with these calls, and how the template goes on after it."""
        functions = [{"name": "add", "arguments": {"a": a, "b": b}} for a, b in pairs]
        calls = [{"id": f"{i:09}", "type": "function", "function": each} for i, each in enumerate(functions)]
        said = {"role": "assistant", "content": "", "tool_calls": calls}
        if "tool_calls" not in self.tokenizer.chat_template:
            said = {"role": "assistant", "content": "".join(call(each["arguments"]) for each in functions)}
        replies = [
            {"role": "tool", "name": "add", "tool_call_id": f"{i:09}", "content": f"sum {a + int(b)}"}
            for i, (a, b) in enumerate(pairs)
        ]
        return self.turn(said, *replies), self.rendered(said, *replies, add_generation_prompt=True)

    def answering(self, **more):
        return self.turn({"role": "assistant", "content": ANSWER} | more)

    def cuts(self, turn):
        """Many templates differ only in what no turn shows, so each kind of turn is cut once."""
        ids, key = self.tokenizer.encode(turn), (turn, self.rendered(add_generation_prompt=True)[-24:])
        is_new = key not in _cut_already
        _cut_already.add(key)
        return [ids[:count] for count in range(1, len(ids))] if is_new else []


def own_tokens(episode):
    return [episode.completion_ids[position] for position in episode.own_positions]


def check_answers(name):
    model = Model(name)
    try:
        collector = model.collector()
        if collector.generator.format.fault():
            return "refused"
    except UsageError:
        return "refused"
    for turn in (model.answering(), model.answering(reasoning_content=THOUGHT, thinking=THOUGHT)):
        episode = collector.play(turn)
        assert episode.answer.strip() == ANSWER
        first_sentence = len(model.tokenizer.encode(turn.partition(" So there")[0]))
        assert episode.answer_up_to(first_sentence).strip() == "It is 42."
    for ids in model.cuts(turn):
        answer, text = collector.play(ids).answer, model.tokenizer.decode(ids)
        assert "Ma" not in answer and ("It is" in answer) == ("It is" in text), text
    assert collector.play("<eos>").answer == ""
    return "passes"


def check_tools(name):
    model = Model(name)
    decode, encode = model.tokenizer.decode, model.tokenizer.encode
    try:
        collector = model.collector(model.tools)
        collector.generator.format.check_calls()
        if collector.generator.format.fault():
            return "refused"
    except UsageError:
        return "refused"
    last = model.answering(reasoning_content=THOUGHT, thinking=THOUGHT)
    for pairs in ([(20, "22"), (1, "2")], [(20, "22")]):
        try:
            turn, whole = model.calling(*pairs)
        except TemplateError:
            assert len(pairs) > 1  # the format has one call a turn
            continue
        if turn.count("add") < len(pairs):
            continue
        model.calls.clear()
        episode = collector.play(turn, last)
        assert [(a, str(b)) for a, b in model.calls] == pairs
        assert "A number, as text." in decode(episode.prompt_ids)
        assert own_tokens(episode) == encode(turn) + encode(last)
        between = decode(episode.completion_ids[len(encode(turn)) - 1 : -len(encode(last))])
        assert whole.endswith(between) and all(f"sum {a + int(b)}" in between for a, b in pairs)
        assert episode.answer.strip() == ANSWER and not episode.is_cut_off
        assert [each["role"] for each in episode.completion] == ["assistant", *["tool"] * len(pairs), "assistant"]

    added = model.tokenizer.added_tokens_decoder
    controls = [token for token in episode.completion_ids if token in added]
    model.reply = " ".join(each.content for each in added.values() if '"' not in each.content)
    spelled = collector.play(turn, last).completion_ids
    assert [token for token in spelled if token in added] == controls and model.reply in decode(spelled)

    model.calls.clear()
    broken = turn[: turn.index("20")] + decode(encode(turn)[-1:])
    assert collector.play(broken, last).completion_ids[: len(encode(broken))] == encode(broken) and not model.calls
    for ids in model.cuts(turn):
        episode = collector.play(ids, last)
        assert own_tokens(episode) in (ids, ids + encode(last)) and episode.is_cut_off
        assert {(a, str(b)) for a, b in model.calls} <= {(20, "22")}, decode(ids)
    empty = collector.play(stop_ids(model.tokenizer)[:1], last)
    assert len(empty.turns) == 1 and empty.answer == ""
    return "passes"


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in MUST_PASS else pytest.mark.slow) for name in TEMPLATES]
)
def test_a_format_is_read_rightly_or_refused(name):
    outcomes = check_answers(name), check_tools(name)
    assert outcomes == ("passes", "passes") or name not in MUST_PASS


@pytest.mark.parametrize(("name", "check"), [("mistral_large_4", check_answers), ("lfm2", check_tools)])
def test_a_format_that_nobody_parses_is_refused(name, check):
    assert check(name) == "refused"


if __name__ == "__main__":
    outcomes = {name: (check_answers(name), check_tools(name)) for name in TEMPLATES}
    for (answers, tools), count in Counter(outcomes.values()).items():
        names = [name for name in outcomes if outcomes[name] == (answers, tools) and "training" not in name]
        print(f"answers {answers}, tools {tools}: {count} of {len(outcomes)}:", *names)
