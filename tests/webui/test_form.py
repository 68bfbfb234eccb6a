import os
from copy import copy
from dataclasses import dataclass

import pytest

from tests import tiny
from tests.webui.forms import plan, review
from trl_ext.commands.table import TRAINING
from trl_ext.options.fields import option
from trl_ext.scripts.parsing import parse_options
from trl_ext.shipped import RECIPE_CONFIGS
from trl_ext.webui.form import editor, probes
from trl_ext.webui.form.commands import launch_lines
from trl_ext.webui.form.fields import fields_of
from trl_ext.webui.form.panels import panels_of
from trl_ext.webui.form.plan import Draft
from trl_ext.webui.form.recipes import all_recipes, get_recipe
from trl_ext.webui.markup import render


@pytest.mark.parametrize("name", TRAINING)
def test_a_recipe_opens_valid_with_each_field_once_and_nothing_to_export(name):
    recipe, opened = get_recipe(name), review(name)
    placed = [field.name for panel in panels_of(recipe) for field in (*panel.common, *panel.folded)]
    assert sorted(placed) == sorted(recipe.fields)
    assert opened["errors"] == opened["warnings"] == []
    assert opened["exports"]["yaml"]["text"] == f"# recipe: {name}\nformat_version: 1\n"


def test_a_new_option_gets_a_folded_field_from_its_dataclass():
    @dataclass
    class Later:
        kl_ceiling: float | None = option(None, "At most 5%% <of> it.")
        mood: str = option("calm", "How it feels.", choices=("calm", "wild"))

    recipe = get_recipe("ppo")
    recipe = copy(recipe)
    recipe.fields = recipe.fields | {field.name: field for field in fields_of(Later)}
    homes = {field.name: panel.title for panel in panels_of(recipe) for field in panel.folded}
    assert (homes["kl_ceiling"], homes["mood"]) == ("Reference", "Trainer")
    html = render("form", **editor.outline(recipe), is_trusted=False)
    assert "At most 5% &lt;of&gt; it." in html and "<option>wild</option>" in html


def test_every_shipped_config_is_a_valid_preset():
    presets = [(recipe, name) for recipe in all_recipes().values() for name in recipe.presets]
    assert {name for _, name in presets} >= {path.stem for path in RECIPE_CONFIGS.glob("*.yaml")}
    for recipe, name in presets:
        opened = editor.review(editor.load_preset(Draft(recipe, {}), name)[0], is_trusted=False)
        assert opened["edited"] and not opened["errors"], name


@pytest.mark.parametrize(
    ("recipe", "field", "hidden_with", "shown_with"),
    [
        ("summarize", "lora_r", {}, {"use_peft": "true"}),
        ("summarize", "target_kl", {}, {"kl_ctrl": "adaptive"}),
        ("summarize", "kl_coef", {"use_kl_in_reward": "false"}, {"use_kl_in_reward": "true"}),
        ("summarize", "critic_warmup", {"adv_estimator": "grpo"}, {"adv_estimator": "gae"}),
        ("ppo", "reward_workers", {}, {"reward_manager": "prime"}),
        ("reward", "lora_r", {}, {"use_peft": "true"}),
        ("dialogue", "num_layers", {"model_name_or_path": "some/model"}, {}),
        ("dialogue", "imitation_patience", {"skip_imitation": "true"}, {}),
        ("slateq", "num_candidates", {"dataset_name": "some/logs"}, {}),
        ("slateq", "id_penalty", {}, {"train_file": "logs.csv"}),
    ],
)
def test_a_field_that_cannot_act_is_hidden_and_left_out_aloud(recipe, field, hidden_with, shown_with):
    hidden, shown = review(recipe, **{field: "7"}, **hidden_with), review(recipe, **{field: "7"}, **shown_with)
    assert field in hidden["hidden"] and field not in hidden["exports"]["yaml"]["text"]
    assert f"{field}: left out" in " ".join(hidden["warnings"])
    assert field not in shown["hidden"] and f"{field}: 7" in shown["exports"]["yaml"]["text"]


@pytest.mark.parametrize(
    ("texts", "field", "message"),
    [
        ({"gamma": "1.5"}, "gamma", "out of range"),
        ({"learning_rate": "0,001"}, "learning_rate", "is not a number"),
        ({"max_steps": "1.5"}, "max_steps", "whole number"),
        ({"num_generations": "5"}, "num_generations", "divisible"),
        ({"adv_estimator": "grpo", "num_generations": "1"}, "num_generations", "2 or more"),
        ({"reward_weights": "1\n2\n3"}, "reward_weights", "3 entries for"),
        ({"generation_kwargs": "{a: 1}"}, "generation_kwargs", "not valid JSON"),
        ({"torch_compile": "true"}, "torch_compile", "not supported"),
        ({"max_turns": "3"}, "max_turns", "has no episodes"),
        ({"accelerate_config": "single_gpu", "num_processes": "2"}, "num_processes", "is one process"),
    ],
)
def test_a_mistake_gets_the_trainers_message_and_marks_its_field(texts, field, message, monkeypatch):
    if message != "divisible":  # that error is TRL's; ours carry their option
        monkeypatch.setattr(editor, "_MOST_TRIES", 0)
    reviewed = review(**texts)
    assert message in reviewed["faults"][field] and field not in reviewed["hidden"]
    assert reviewed["faults"][field] in reviewed["errors"] and not reviewed["exports"]


def test_a_config_for_eight_gpus_is_written_without_any():
    sizes = {"per_device_train_batch_size": "4", "gradient_accumulation_steps": "2", "generation_batch_size": "256"}
    texts = sizes | {"num_generations": "8", "num_iterations": "3", "max_steps": "120", "bf16": "true", "tf32": "true"}
    reviewed = review(num_processes="8", **texts)
    assert reviewed["errors"] == []
    assert dict(reviewed["arithmetic"]) == {
        "Rollout": "4 × 8 processes × 8 micro-batches = 256 completions",
        "Groups": "256 ÷ 8 per prompt = 32 prompts per rollout",
        "Step": "4 × 8 processes × 2 micro-batches = 64 completions",
        "Updates": "256 × 3 passes ÷ 64 = 12 steps per rollout",
        "Run": "120 steps ÷ 12 = 10 rollouts",
    }
    assert "accelerate_configs/multi_gpu.yaml" in reviewed["exports"]["bash"]["text"]
    assert "divisible" in review(num_processes="6", **texts)["errors"][0]


def test_only_what_differs_is_exported_even_where_a_default_matters():
    default = get_recipe("summarize").defaults["max_steps"]
    assert plan(max_steps=str(default), gamma="1.0", seed="7").changed == {"seed": 7}
    assert plan(num_train_epochs="3").changed == {"num_train_epochs": 3}  # Trainer's default, but it unsets max_steps


@pytest.mark.parametrize("kind", ["t5", "gpt2"])
def test_the_defaults_shown_are_those_that_the_recipe_takes_for_the_model(kind, tmp_path):
    model = tiny.saved(tmp_path, tiny.model(kind))
    known, recipe = plan(reads_files=True, model_name_or_path=model, output_dir="out"), get_recipe("summarize")
    flags = [word for line in launch_lines(known, True)[0][2:] for word in line]
    args = parse_options(recipe.classes, recipe.defaults, flags, adapt_defaults=recipe.adapt_defaults)[-1]
    for name in ("learning_rate", "prompt_template", "freeze_encoder", "generation_batch_size", "max_steps"):
        assert getattr(known.config, name) == getattr(args, name)
    # Where the model cannot be looked at, a rate that is only its kind's default has to be said.
    unknown = plan(model_name_or_path=model, learning_rate=str(args.learning_rate))
    assert unknown.changed["learning_rate"] == args.learning_rate


def test_a_dialogue_model_that_cannot_be_looked_at_imitates_at_the_rate_that_was_typed():
    rate = get_recipe("dialogue").fields["imitation_learning_rate"].default  # the recipe lowers it for a Hub model
    unknown = plan("dialogue", model_name_or_path="some/model", imitation_learning_rate=str(rate))
    assert unknown.changed["imitation_learning_rate"] == rate
    assert not plan("dialogue", model_name_or_path="some/model", skip_imitation="true").errors


def test_checking_a_config_leaves_nothing_in_the_environment_that_runs_inherit():
    before = dict(os.environ)
    for texts in ({"bf16": "true"}, {"fp16": "true"}, {"fsdp": "full_shard"}, {"deepspeed": "{}"}, {"bf16": "false"}):
        review(num_processes="2", **texts)
        assert dict(os.environ) == before


@pytest.mark.parametrize(
    "overrides",
    [
        "algorithm.use_kl_in_reward=True algorithm.kl_ctrl.type=adaptive critic.model.path=some/critic",
        "algorithm.adv_estimator=grpo actor_rollout_ref.rollout.n=5 actor_rollout_ref.actor.use_kl_loss=True",
        "algorithm.adv_estimator=remax reward.reward_manager.name=dapo actor_rollout_ref.model.lora_rank=8",
    ],
)
def test_a_converted_verl_command_is_a_valid_form_that_converts_back(overrides):
    inputs = "data.train_files=a.parquet actor_rollout_ref.model.path=some/model custom_reward_function.path=a.py"
    draft, _ = editor.load_verl(f"python3 -m verl.trainer.main_ppo {inputs} {overrides}")
    reviewed = editor.review(draft, is_trusted=False)
    assert reviewed["errors"] == []
    assert set(overrides.split()) <= set(reviewed["exports"]["verl"]["text"].split())


def test_a_converted_verl_command_keeps_every_checkpoint_as_verl_does():
    draft, _ = editor.load_verl("python3 -m verl.trainer.main_ppo trainer.save_freq=5")
    assert plan("ppo", **draft.texts).changed["save_total_limit"] is None


def test_a_model_that_cannot_be_looked_at_goes_to_verl_with_the_defaults_of_a_causal_one():
    exported = review(model_name_or_path="some/model", sentence_gamma="0.5")["exports"]["verl"]
    rate = plan(model_name_or_path="some/model").values("learning_rate")["causal"]
    assert f"actor_rollout_ref.actor.optim.lr={rate}" in exported["text"].split()
    assert "some/model to be causal" in exported["notes"][0]
    assert "sentence_gamma=0.5: it has no equivalent." in exported["notes"]


def test_an_option_at_its_default_is_exported_where_other_defaults_follow_from_it():
    lam = str(get_recipe("summarize").fields["lam"].default)
    reviewed = review(adv_estimator="gae", lam=lam)
    assert "adv_estimator: gae" in reviewed["exports"]["yaml"]["text"] or "lam:" in reviewed["exports"]["yaml"]["text"]


def test_a_tried_text_and_a_check_get_the_length_that_the_references_give(tmp_path):
    (rows := tmp_path / "rows.csv").write_text(
        "document,summary\n" + "".join(f"{each},{'cat ' * 70}\n" for each in "abcd")
    )
    fitted = plan(reads_files=True, model_name_or_path=tiny.saved(tmp_path, tiny.model()), train_file=str(rows))
    assert probes.check_options(fitted)["max_completion_length"] == 80  # 71 tokens, up to a multiple of 16
    assert [probes.score_text(fitted, "a", "cat", "cat " * count)["is_cut_off"] for count in (79, 80)] == [False, True]
