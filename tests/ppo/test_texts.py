"""Stop strings, and the text that rewards see."""

import json

import pytest
import torch
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from tests.conformance.plain import rows_of
from trl_ext.errors import UsageError
from trl_ext.generation import sampling
from trl_ext.generation.decoding import Decoding

TOKENIZER = tiny.tokenizer()
STOPS = ["cat d", "sat."]


def stopping(**settings):
    return Decoding(max_new_tokens=30, constraints={"stop_strings": STOPS}, decode=TOKENIZER.decode, **settings)


def cut_by_hand(ids):
    ends = (end for end in range(1, len(ids)) if any(stop in TOKENIZER.decode(ids[:end]) for stop in STOPS))
    return ids[: next(ends, len(ids))]


@given(st.lists(st.integers(4, 11), min_size=1, max_size=12))
def test_a_completion_ends_with_the_token_that_completes_a_stop_string(ids):
    assert stopping().up_to_stop(ids) == cut_by_hand(ids)


@pytest.mark.parametrize("steps_between_looks", [1, 16])
@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_sampling_writes_what_it_would_have_up_to_the_stop_string_and_ends_early(
    kind, steps_between_looks, monkeypatch
):
    monkeypatch.setattr(sampling, "_STEPS_BETWEEN_LOOKS", {"cpu": steps_between_looks})
    model, prompts, passes = tiny.model(kind), [[4], [5, 6]] * 4, []
    uniforms = torch.rand(8, 150, generator=torch.Generator().manual_seed(0))
    free = sampling.sample(model, prompts, Decoding(max_new_tokens=150), uniforms).completion_ids
    rows = [row for row, ids in enumerate(free) if len(cut_by_hand(ids)) < 100]
    prompts, uniforms, free = [prompts[row] for row in rows], uniforms[rows], [free[row] for row in rows]
    model.register_forward_hook(lambda *_: passes.append(1))
    stopped = sampling.sample(model, prompts, Decoding(**vars(stopping()) | {"max_new_tokens": 150}), uniforms)
    assert stopped.completion_ids == [cut_by_hand(ids) for ids in free]
    assert len(passes) <= max(map(len, stopped.completion_ids)) + steps_between_looks < 150


def test_beam_search_stops_at_one_too():
    model = tiny.model("bart")
    model.final_logits_bias[0, tiny.ids("sat.")] = 9
    written = sampling.beam_search(model, [[4], [5, 6]], stopping(num_beams=2, stop_ids=[tiny.EOS]), "cpu")
    assert written.completion_ids == [tiny.ids("sat.")] * 2


def test_in_training_and_evaluation_a_stop_string_stays_in_the_text_and_is_no_cut_off(tmp_path):
    limits = {"stop_strings": "cat", "suppress_tokens": [tiny.EOS]}
    options = {"max_completion_length": 150, "missing_eos_penalty": 9, "eval_temperature": 1, "learning_rate": 0}
    run = tiny.trained(tmp_path, generation_kwargs=limits, eval_generation_kwargs={"suppress_tokens": [2]}, **options)
    assert all(ids.index(8) == len(ids) - 1 for batch in run.batches for _, ids in rows_of(batch))
    assert tiny.logged(run, "completions/clipped_ratio") == [0, 0] and run.batches[0]["token_rewards"].min() == 0
    assert run.evaluate(tiny.prompts(4))["eval_cut_off"] == 0
    lines = (tmp_path / "predictions" / "eval-step-2.jsonl").read_text().splitlines()
    assert [json.loads(line)["prediction"].split().count("cat") for line in lines] == [1] * 4


@pytest.mark.parametrize("stops", [[""], [3], {"a": 1}])
def test_stop_strings_that_are_no_texts_are_refused(tmp_path, stops):
    with pytest.raises(UsageError, match="stop_strings"):
        tiny.arguments(tmp_path, generation_kwargs={"stop_strings": stops})


@pytest.mark.parametrize("prompt", ["a", [{"role": "user", "content": "a"}]])
def test_rewards_see_special_tags_and_reasoning_in_training_as_in_evaluation(tmp_path, prompt):
    words = [*tiny.WORDS[:14], "</think>", "<ans>"]
    tokenizer, seen = tiny.tokenizer(words, chat=True), []
    tokenizer.add_special_tokens({"additional_special_tokens": words[14:]})
    model, wanted = tiny.model(), torch.tensor([4, 14, 15, tiny.PAD, 8, tiny.EOS])

    def write_wanted(module, args, kwargs, output):
        if kwargs.get("use_cache"):
            step = (kwargs["position_ids"][0, -1] - start).clamp(0, 5)
            output.logits[..., wanted[step]] += 99

    def compute_score(solution_str):
        seen.append(solution_str)
        return 1.0

    data = Dataset.from_dict({"prompt": [prompt] * 8})
    run = tiny.trainer(
        tmp_path, model, compute_score, data, given={"processing_class": tokenizer}, max_completion_length=6
    )
    start = len(run._local.generator.encoder.encode([prompt])[0]) - 1
    model.register_forward_hook(write_wanted, with_kwargs=True)
    tiny.without_self_check(run).train()
    run.evaluate(data)
    assert seen == ["a </think> <ans> cat"] * 24
    first = (tmp_path / "predictions" / "eval-step-2.jsonl").read_text().splitlines()[0]
    assert json.loads(first)["prediction"] == "<ans> cat"
