"""Form, YAML or flags, the recipe's parser, and the form again."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.webui.forms import AWKWARD, parsed, plan
from trl_ext.commands.table import TRAINING
from trl_ext.errors import UsageError
from trl_ext.webui.form.commands import _flag, launch_lines
from trl_ext.webui.form.config_files import draft_of, read_config, write_config
from trl_ext.webui.form.launch import Launch
from trl_ext.webui.form.recipes import get_recipe

TEXTS = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), min_size=1) | st.sampled_from(
    AWKWARD
)


def another_text(field, place):
    """A valid text that is not the default's."""
    if field.choices:
        others = [choice for choice in field.choices if choice != field.show(field.default)]
        return others[place % len(others)] if others else field.choices[0]
    if field.kind == "list":
        return "-1e-05\n2" if field.item_type is float else "two words\n007\n摘要"
    if field.kind == "json":
        return '{"a b": [1e-05, "007", null]}' if field.item_type is dict else "a.*pattern"
    numbers = {"integer": str(1000 + place), "number": f"{place + 1}.5e-07"}
    return numbers.get(field.kind, AWKWARD[place % len(AWKWARD)])


def every_field(recipe):
    fields = [field for field in recipe.fields.values() if field.owner is not Launch]
    return {field.name: field.parse(another_text(field, place)) for place, field in enumerate(fields)}


def shown(recipe, options):
    return {name: recipe.fields[name].show(value) for name, value in options.items()}


@pytest.mark.parametrize("name", TRAINING)
def test_every_field_survives_yaml(name, tmp_path):
    recipe = get_recipe(name)
    options = every_field(recipe)
    (tmp_path / "config.yaml").write_text(text := write_config(options, name), encoding="utf-8")
    by_the_parser = parsed(name, ["--config", str(tmp_path / "config.yaml")])
    assert len(options) > 150 and shown(recipe, by_the_parser) == shown(recipe, options)
    for draft in (draft_of(recipe, by_the_parser), read_config(text, get_recipe("ppo"))[0]):
        assert draft.recipe is recipe
        assert {name: recipe.fields[name].parse(text) for name, text in draft.texts.items()} == options


@pytest.mark.parametrize("name", TRAINING)
def test_every_field_survives_flags(name):
    recipe = get_recipe(name)
    options = {option: value for option, value in every_field(recipe).items() if recipe.fields[option].has_flag}
    flags = [word for option, value in options.items() for word in _flag(recipe.fields[option], value)]
    assert shown(recipe, parsed(name, flags)) == shown(recipe, options)


@pytest.mark.slow
@settings(max_examples=25)
@given(TEXTS, st.floats(0, 1e3), st.integers(0, 2**62))
def test_any_text_and_number_survive(tmp_path_factory, text, rate, seed):
    first = plan(run_name=text, kl_coef=repr(rate), seed=str(seed))
    wanted = {"run_name": text, "kl_coef": rate, "seed": seed}
    assert all(first.values(name)["causal"] == value for name, value in wanted.items())
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_text(written := write_config(first.changed, "summarize"), encoding="utf-8")
    assert parsed("summarize", ["--config", str(path)]) == first.changed
    assert plan(**read_config(written, first.recipe)[0].texts).changed == first.changed


def test_a_value_that_no_flag_can_carry_goes_by_file():
    lines, notes = launch_lines(plan(max_steps="3", generation_kwargs='{"stop_strings": "12"}'), is_portable=True)
    assert lines[1:] == [["recipes/summarize_ppo.py"], ["--config", "config.yaml"]]
    assert "generation_kwargs" in notes[0]


def test_clearing_a_number_unsets_the_recipes_default():
    cleared = plan(missing_eos_penalty="")
    assert parsed("summarize", launch_lines(cleared, True)[0][-1]) == cleared.changed == {"missing_eos_penalty": None}


def test_the_launch_rides_in_comments():
    first = plan(num_processes="4", accelerate_config="fsdp2")
    draft, _ = read_config(write_config(first.changed, "summarize", first.launch), get_recipe("slateq"))
    assert plan(draft.recipe.name, **draft.texts).launch == Launch("fsdp2", 4)


def test_a_file_typed_by_hand_means_what_it_does_to_the_parser(tmp_path):
    text = (
        "\ufeffrun_name: 007\r\nproject: 1.10\r\noutput_dir: 2024-01-02\r\nsave_strategy: no\r\nuse_peft: Yes\r\n"
        "learning_rate: 1e-5\r\nmax_steps: 1e3\r\nreward_clip: none\r\nreward_funcs: [010, rouge2]\r\nseed: 010\r\n"
        "generation_kwargs: {typical_p: 1e-1}\r\nlam:\xa01\r\nuse_dora: on\r\nuse_rslora: 0\r\n"
        "metrics:\r\n\xa0\xa0-\xa0rouge1\r\n"
    )
    (tmp_path / "typed.yaml").write_bytes(text.encode())
    draft, _ = read_config(text, get_recipe("summarize"))
    values = {name: draft.recipe.fields[name].parse(text) for name, text in draft.texts.items()}
    assert values == parsed("summarize", ["--config", str(tmp_path / "typed.yaml")])
    assert (values["run_name"], values["project"], values["seed"]) == ("007", "1.10", 10)
    assert (values["lam"], values["use_dora"], values["use_rslora"], values["metrics"]) == (1, True, False, ["rouge1"])


def test_a_file_without_a_header_finds_its_recipe_and_keeps_no_secret():
    draft, notes = read_config("slate_size: 2\nhub_token: hf_secret\nenv: {A: b}", get_recipe("summarize"))
    assert (draft.recipe.name, draft.texts) == ("slateq", {"slate_size": "2"})
    assert len(notes) == 2 and "hf_secret" not in str(notes)
    draft, notes = read_config("model_init_kwargs: {token: hf_secret, dtype: auto}", get_recipe("summarize"))
    assert draft.texts == {"model_init_kwargs": '{"dtype": "auto"}'} and "no secrets" in notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must hold lines"),
        ("- a\n- b", "must hold lines"),
        ("a: [", "cannot be read as YAML"),
        ("learning_rat: 1", 'Did you mean "learning_rate"'),
        ("seed: 1\nseed: 2", 'line 2, sets "seed" twice'),
        ("seed:", "seed has no value"),
        ("format_version: 2", "Upgrade"),
        ("# recipe: chess\nseed: 1", "not a recipe"),
        ("run_name: !!python/name:os.getcwd ''", "cannot be read as YAML"),
        ("run_name: &a [*a]", "cannot be read as YAML"),
        ("a: &a [1]\nb: [" + "*a, " * 17 + "]", "The file, line 2, passes the limit of 16 aliases"),
        ("prompt_template: {document}", "in quotes"),
    ],
)
def test_a_bad_file_is_refused_with_the_reason(text, message):
    with pytest.raises(UsageError, match=message):
        read_config(text, get_recipe("summarize"))
