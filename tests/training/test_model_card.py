"""The card's code writes what evaluation writes, whatever the model inherited."""

import re

import pytest
import torch
from datasets import Dataset

from tests import tiny
from trl_ext.training.evaluator import load_evaluator
from trl_ext.training.model_card import model_card

INHERITED = {
    **{"num_beams": 4, "min_length": 7, "no_repeat_ngram_size": 1, "length_penalty": 3.0, "early_stopping": True},
    **{"do_sample": True, "repetition_penalty": 2.0, "forced_eos_token_id": 2, "suppress_tokens": [8, 9]},
}
DOCUMENTS = ["a", "b c", "cat sat. d", "yes no dog"]


def saved(folder, kind, **tokenizer_options):
    model = tiny.model(kind)
    with torch.no_grad():
        for weight in model.parameters():  # so that it writes more than one word
            if weight.dim() == 2:
                weight.normal_(std=0.5)
    model.generation_config.update(**INHERITED, forced_bos_token_id=tiny.BOS if kind == "bart" else None)
    return tiny.saved(folder, model, **tokenizer_options), model


def printed(card, document, capsys):
    (code,) = re.findall(r"```python\n(.*?)```", card, re.DOTALL)
    capsys.readouterr()
    exec(code.replace("Your text.", document), {})  # noqa: S102
    return capsys.readouterr().out.removesuffix("\n")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bart", "t5", "gpt2"])
@pytest.mark.parametrize(
    "options",
    [
        {"prompt_template": "c {document} d", "system_prompt": "yes"},
        {"eval_num_beams": 3, "eval_generation_kwargs": {"no_repeat_ngram_size": 2}},
        {"eval_temperature": 2, "eval_top_k": 1, "eval_max_completion_length": 3},
        {
            "generation_kwargs": {"eos_token_id": list(range(4, 12))},
            "eval_generation_kwargs": {"min_new_tokens": 2, "begin_suppress_tokens": [0, 3, 12, 13]},
        },
    ],
    ids=["greedy", "beams", "sampled", "limits"],
)
def test_the_example_writes_what_predict_does(tmp_path, capsys, kind, options):
    name, model = saved(tmp_path / "model", kind)
    args = tiny.arguments(tmp_path, max_completion_length=8, per_device_eval_batch_size=1, **options)
    texts = load_evaluator(name, tiny.tokenizer(), args).predict(Dataset.from_dict({"prompt": DOCUMENTS}), "rows")
    expected = [text.strip() for text in texts]
    card = model_card(name, model, tiny.tokenizer(), args.stored_options(), {})
    assert any(expected) and [printed(card, document, capsys) for document in DOCUMENTS] == expected


def test_stop_strings_get_the_tokenizer_and_columns_a_note(tmp_path, capsys):
    name, model = saved(tmp_path, "gpt2", words=[*tiny.WORDS[:-1], "abcdef"])  # StopStringCriteria probes with it
    usage = {"max_completion_length": 8, "prompt_template": "{title} {document}"}
    whole = printed(model_card(name, model, tiny.tokenizer(), usage, {}), "a", capsys).split()
    usage["eval_generation_kwargs"] = {"stop_strings": [whole[0]]}
    card = model_card(name, model, tiny.tokenizer(), usage, {})
    assert len(whole) > 1 and printed(card, "a", capsys) == whole[0]
    assert "Where {title} in the prompt names a column" in card


def test_the_card_says_why_a_gain_is_missing():
    report = {"after": {"reward": 1.0}, "not_compared": "No gain is given."}
    assert "No gain is given." in model_card("me/model", tiny.model(), None, {}, report)
