"""The card's code writes what evaluation writes, whatever the model inherited."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from datasets import Dataset

from tests import tiny
from tests.scripts.recipes import QUICK, call
from tests.training.test_uploads import PUSH, PUSH_FLAGS, hub  # noqa: F401
from trl_ext.publishing.model_card import model_card
from trl_ext.training.evaluator import load_evaluator

INHERITED = {
    **{"num_beams": 4, "min_length": 7, "no_repeat_ngram_size": 1, "length_penalty": 3.0, "early_stopping": True},
    **{"do_sample": True, "repetition_penalty": 2.0, "forced_eos_token_id": 2, "suppress_tokens": [8, 9]},
}
DOCUMENTS = ["a", "b c", "cat sat. d", "yes no dog"]
LONG = ["a b c d cat dog sat. ran. yes no", "no yes dog dog b a cat c d ran. a", "d d cat b yes sat. c no"]
# StopStringCriteria probes with the last, and would find a "d" in "<pad>".
WITH_A_LONG_WORD = ["<fill>", *tiny.WORDS[1:-1], "abcdef"]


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


def assert_prints_the_predictions(card, run, capsys):
    lines = Path(run, "predictions/eval-step-1.jsonl").read_text().splitlines()
    evaluated = [json.loads(line)["prediction"].strip() for line in lines]
    assert len(set(evaluated)) > 1, "The outputs must depend on the prompt."
    assert [printed(Path(card).read_text(), document, capsys) for document in DOCUMENTS + LONG] == evaluated
    return evaluated


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "tokenizer_options", "flags"),
    [
        ("bart", {}, ["--prompt_template", "c {document} d", "--truncation", "right"]),
        ("llama", {"chat": True}, ["--system_prompt", "yes", "--truncation", "left", "--max_prompt_length", 12]),
        ("gpt2", {"adds_bos": True}, ["--prompt_template", "<s> {document}", "--truncation", "middle", "--use_peft"]),
        (
            "llama",
            {"words": WITH_A_LONG_WORD, "pad": "<fill>"},
            ["--generation_kwargs", '{"stop_strings": ["cat", "d"]}'],
        ),
    ],
    ids=["seq2seq", "chat", "lora", "stop-strings"],
)
def test_a_runs_cards_print_its_predictions(tmp_path, monkeypatch, capsys, hub, kind, tokenizer_options, flags):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    base, _ = saved(tmp_path / "path/to/base_model", kind, **tokenizer_options)
    Dataset.from_dict({"document": DOCUMENTS + LONG, "summary": ["cat sat."] * 7}).to_json("rows.jsonl")
    call(
        *("recipes/summarize_ppo.py", *QUICK, *PUSH_FLAGS, "--model_name_or_path", base, "--output_dir", "run"),
        *("--train_file", "rows.jsonl", "--eval_file", "rows.jsonl", "--prompt_template", "{document} b"),
        *("--max_prompt_length", 7, "--max_steps", 1, "--steps_per_generation", 1, "--learning_rate", 0.05),
        *("--keep_model", "last", "--save_strategy", "no", "--sft_steps", 0, "--reward_funcs", "rouge1", *flags),
    )
    call("trl_ext/commands/export.py", "--model_name_or_path", "run", "--output_dir", "exported")
    shutil.copytree(hub.commits[-1], "me/model")
    for card in ("exported/README.md", "me/model/README.md"):
        evaluated = assert_prints_the_predictions(card, "run", capsys)
    assert "--generation_kwargs" not in flags or any(
        text.endswith(("cat", "abcdef")) and len(text.split()) < 6 for text in evaluated
    )


def test_a_run_from_python_is_prompted_with_plain_text_if_the_run_did(tmp_path, monkeypatch, capsys, hub):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    rows = Dataset.from_dict({"prompt": DOCUMENTS + LONG})
    given = {"processing_class": tiny.tokenizer(chat=True), "eval_dataset": rows}
    trainer = tiny.trained("run", saved(tmp_path / "base", "llama")[1], given=given, max_steps=1, **PUSH)
    trainer.evaluate()
    trainer.save_model()
    shutil.copytree(hub.commits[-1], "me/model")
    call("trl_ext/commands/export.py", "--model_name_or_path", "run", "--output_dir", "exported")
    for card in ("exported/README.md", "me/model/README.md"):
        assert_prints_the_predictions(card, "run", capsys)


@pytest.mark.parametrize(
    ("usage", "arguments"),
    [({"data_dir": None}, ""), ({"data_dir": "/home/me/woz"}, ", 'path/to/data'"), ({}, ", 'path/to/data'")],
    ids=["built-in", "own", "unknown"],
)
def test_a_dialogue_policy_gets_its_data_folder_but_not_the_runs_path(usage, arguments):
    tokenizer = tiny.tokenizer()
    tokenizer.init_kwargs["dialogue_policy"] = True
    card = model_card("me/model", tiny.model(), tokenizer, usage, {})
    assert f"DialoguePolicy.from_pretrained('me/model'{arguments})" in card and "woz" not in card


def test_stop_strings_get_the_tokenizer_and_columns_a_note(tmp_path, capsys):
    name, model = saved(tmp_path, "gpt2", words=WITH_A_LONG_WORD, pad="<fill>")
    usage = {"max_completion_length": 8, "prompt_template": "{title} {document}"}
    whole = printed(model_card(name, model, tiny.tokenizer(), usage, {}), "a", capsys).split()
    usage["eval_generation_kwargs"] = {"stop_strings": [whole[0]]}
    card = model_card(name, model, tiny.tokenizer(), usage, {})
    assert len(whole) > 1 and printed(card, "a", capsys) == whole[0]
    assert "Where {title} in the prompt names a column" in card


def test_the_card_says_why_a_gain_is_missing():
    report = {"after": {"reward": 1.0}, "not_compared": "No gain is given."}
    assert "No gain is given." in model_card("me/model", tiny.model(), None, {}, report)
