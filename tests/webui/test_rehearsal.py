"""What the form calls valid builds a trainer, and what it shows is in the command."""

import random
import shlex
from unittest.mock import patch

import pytest
from transformers import Trainer

from tests.scripts import recipes
from tests.webui.forms import plan, review
from trl_ext.commands.table import TRAINING
from trl_ext.scripts import parsing
from trl_ext.webui.form import editor
from trl_ext.webui.form.launch import Launch
from trl_ext.webui.form.plan import Draft
from trl_ext.webui.form.recipes import get_recipe
from trl_ext.webui.form.relevance import never_offered

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("rehearsals")]

TEXTS = {
    "integer": ["-1", "0", "1", "2", "3", "8", "300", "x", ""],
    "number": ["-1", "0", "0.1", "0.5", "1", "2", "x", ""],
    "list": ["1", "1\n2", "rouge2", "rougeL\nfinal_answer", "absent", ""],
    "json": ['{"min_new_tokens": 2}', '{"absent": 1}', "{", ""],
    "text": ["summary", "absent", "{document} a", ""],
}
# A test reaches no other machine or tracker, and starts no further process.
NOT_DRAWN = ("report_to", "push_to_hub", "dataset_name", "use_vllm", "output_dir", "dataloader_num_workers")


@pytest.fixture(scope="module")
def starts(tmp_path_factory):
    """For each recipe, a valid form with tiny models."""
    folder = tmp_path_factory.mktemp("inputs")
    _, model, _, rows = recipes.inputs(folder, "gpt2")
    text = {"model_name_or_path": model, "train_file": rows, "max_completion_length": "6"}
    known = {
        "ppo": text | {"prompt_column": "document", "reward_funcs": "rouge1"},
        "reward": {"model_name_or_path": model, "max_train_samples": "40"},
        "dialogue": {"skip_imitation": "true", "max_eval_samples": "2"},
        "slateq": {"num_envs": "4", "eval_episodes": "4"},
    }
    quiet = {"report_to": "", "bf16": "false"}
    return {
        name: {key: value for key, value in known.get(name, text).items() if key in get_recipe(name).fields} | quiet
        for name in TRAINING
    }


def said(recipe, **texts):
    """The form's last word on a draft."""
    reviewed = review(recipe, True, **texts)
    return reviewed if reviewed["errors"] else reviewed | editor.rehearsed(Draft(get_recipe(recipe), texts), True)


def drawn(recipe, start, source):
    """Up to three edits, each to a field that the earlier ones leave visible. Common fields come more often."""
    texts, all_fields = dict(start), get_recipe(recipe).fields
    common = {field.name for panel in editor.panels_of(get_recipe(recipe)) for field in panel.common}
    for _ in range(source.randint(1, 3)):
        left_out = {*plan(recipe, **texts).idle, *never_offered(get_recipe(recipe)), *NOT_DRAWN}
        offered = [field for name, field in all_fields.items() if name not in left_out and field.owner is not Launch]
        (field,) = source.choices(offered, [4 if field.name in common else 1 for field in offered])
        texts[field.name] = source.choice(field.choices or TEXTS[field.kind])
    return texts


class Built(Exception):
    pass


def built_by(command, folder):
    """Runs the command's recipe with real weights until it would train. Gives the options that it parsed."""
    script, *flags = shlex.split(command.replace("\\\n", ""))[4:]
    parsed, parse_dict = {}, parsing._Parser.parse_dict
    with (
        patch.object(
            parsing._Parser, "parse_dict", lambda parser, given: parsed.update(given) or parse_dict(parser, given)
        ),
        patch.object(Trainer, "_inner_training_loop", side_effect=Built),
        pytest.raises(Built),
        parsing.script_scope(),
    ):
        recipes.call(script, *flags, "--output_dir", folder)
    return parsed


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seeds", [range(5), pytest.param(range(5, 60), marks=pytest.mark.matrix)], ids=["few", "many"])
@pytest.mark.parametrize("recipe", TRAINING)
def test_a_valid_form_builds_a_trainer_with_all_that_it_shows(recipe, seeds, starts, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    valid = 0
    for seed in seeds:
        texts = drawn(recipe, starts[recipe], random.Random(f"{recipe} {seed}"))
        form = said(recipe, **texts)
        print(seed, texts, form["errors"])
        if form["errors"]:
            assert form["faults"].keys() - set(form["hidden"]), "The error stands beside no field."
        elif not form["unchecked"]:
            valid += 1
            (tmp_path / "config.yaml").write_text(form["exports"]["yaml"]["text"], encoding="utf-8")
            parsed = built_by(form["exports"]["bash"]["text"], tmp_path / str(seed))
            for name, text in (form["texts"] | texts).items():
                field = get_recipe(recipe).fields[name]
                if text and name not in (*form["hidden"], "output_dir") and field.owner is not Launch:
                    given = field.show(parsed.get(name, field.default))
                    assert given == text or field.parse(given) == field.parse(text), name
    assert valid


@pytest.mark.parametrize(
    ("recipe", "texts", "field", "message"),
    [
        ("summarize", {"reward_manager": "batch"}, "reward_manager", "none of the rewards has those arguments"),
        ("summarize", {"reward_funcs": "rogue1"}, "reward_funcs", "Did you mean"),
        ("summarize", {"reward_funcs": "absent.py:f"}, "reward_funcs", "does not exist"),
        ("summarize", {"freeze_encoder": "true"}, "freeze_encoder", "has no encoder"),
        ("summarize", {"lora_r": "0", "use_peft": "true", "seed": "1"}, "lora_r", "positive integer"),
        ("summarize", {"num_processes": "64"}, "num_generations", "one rollout needs"),
        ("summarize", {"lr_scheduler_kwargs": '{"a": 1}'}, "lr_scheduler_kwargs", "do not fit"),
        ("summarize", {"model_name_or_path": "./absent"}, "model_name_or_path", "no such folder"),
        (
            "summarize",
            {"model_name_or_path": "not/downloaded", "summary_column": "x"},
            "summary_column",
            "Set summary_",
        ),
        ("dialogue", {"reward_manager": "dapo"}, "reward_manager", "Let the environment charge"),
    ],
)
def test_the_trainers_refusal_stands_beside_its_field(recipe, texts, field, message, starts, monkeypatch):
    if field != "lora_r":  # that error is PEFT's; ours carry their option
        monkeypatch.setattr(editor, "_MOST_TRIES", 0)
    assert message in said(recipe, **starts[recipe] | texts)["faults"][field]


def test_the_form_takes_tools_and_an_environment_and_runs_neither(starts, tmp_path):
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    texts = {"tools": f"{tmp_path}/mine.py:f", "environment": f"{tmp_path}/mine.py:Game", "max_turns": "3"}
    form = said("ppo", **starts["ppo"] | texts | {"reward_funcs": "", "tool_timeout": "5"})
    assert not form["errors"] and not (tmp_path / "ran").exists()
    assert "mine.py:f" in form["unchecked"] and "mine.py:Game" in form["unchecked"]
    assert "without tools or an environment" in said("ppo", **starts["ppo"] | {"max_turns": "3"})["faults"]["max_turns"]
    assert "does not exist" in str(said("ppo", **starts["ppo"] | {"tools": "absent.py:f"})["errors"])


@pytest.mark.parametrize("name", ["rewards.python_code.score", "some/reward.pythia-70m"])
def test_a_reward_with_py_in_its_name_is_not_taken_for_a_missing_file(name, starts):
    form = said("summarize", **starts["summarize"] | {"reward_funcs": name})
    assert not form["errors"] and form["unchecked"]


def test_a_rehearsal_runs_no_code_of_the_users_and_says_what_it_left(starts, tmp_path):
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    texts = {"reward_funcs": f"{tmp_path}/mine.py:f", "metrics": f"{tmp_path}/mine.py:g", "push_to_hub": "true"}
    texts |= {"model_name_or_path": "not/downloaded", "output_dir": str(tmp_path / "out")}
    form = said("summarize", **starts["summarize"] | texts)
    assert not form["errors"] and [path.name for path in tmp_path.iterdir()] == ["mine.py"]
    assert all(each in form["unchecked"] for each in ("mine.py:f", "mine.py:g", "push_to_hub", "not/downloaded"))
