"""What the Configure tab asks of the server. Each answer is plain data for `static/editor.js`."""

import re
from collections.abc import Callable
from typing import Any

from trl_ext.data.files import existing
from trl_ext.errors import UsageError, worded_for_form
from trl_ext.options.secrets import LOGIN_IN_URL, SECRET_IN_JSON
from trl_ext.verl import from_verl, to_verl
from trl_ext.webui.form.commands import launch_lines, write_command
from trl_ext.webui.form.config_files import draft_of, read_config, write_config
from trl_ext.webui.form.defaults import ALTERNATIVE_OF
from trl_ext.webui.form.explanations import batch_arithmetic, panel_notes
from trl_ext.webui.form.fields import Field
from trl_ext.webui.form.panels import panels_of
from trl_ext.webui.form.plan import Draft, Plan
from trl_ext.webui.form.recipes import Recipe, all_recipes, get_recipe
from trl_ext.webui.form.rehearsal import Rehearsal, rehearse
from trl_ext.webui.form.relevance import never_offered
from trl_ext.webui.form.validation import Errors

_MOST_TRIES = 6
_SOURCES = ("train_file", "eval_file", "test_file", "data_dir", "dataset_name")
_OF_DATA = (*_SOURCES, "_file", "_column", "_split", "log_columns", "dataset_config")
_SUGGESTIONS = {
    "report_to": ("wandb", "tensorboard"),
    "reward_funcs": ("rouge1", "rouge2", "rougeL", "rougeLsum", "entailment"),
}


def outline(recipe: Recipe) -> dict[str, Any]:
    """The values of `templates/form.html`. A panel lists keys of "fields", which are the same in every recipe."""

    def keys(fields: list[Field]) -> str:
        return " ".join(map(_key, fields))

    shown = {
        _key(field): {name: getattr(field, name) for name in ("name", "kind", "optional", "choices", "help")}
        | {"rival": ALTERNATIVE_OF.get(field.name, ""), "suggestions": _SUGGESTIONS.get(field.name, ())}
        for field in recipe.fields.values()
    }
    return {
        "recipe": recipe.name,
        "description": recipe.description,
        "titles": {name: each.title for name, each in all_recipes().items()},
        "presets": list(recipe.presets),
        "panels": [{"title": p.title, "common": keys(p.common), "folded": keys(p.folded)} for p in panels_of(recipe)],
        "fields": shown,
    }


def _key(field: Field) -> str:
    definer = next(each for each in field.owner.__mro__ if field.name in vars(each).get("__annotations__", ()))
    return f"{definer.__name__}.{field.name}"


def review(draft: Draft, is_trusted: bool) -> dict[str, Any]:
    """All that the page shows of a draft."""
    plan, fields = Plan(draft, reads_files=is_trusted), draft.recipe.fields
    texts, placeholders, unoffered = {}, {}, never_offered(draft.recipe)
    for name, field in fields.items():
        shown = {kind: field.show(value) for kind, value in plan.values(name).items()}
        if len(set(shown.values())) > 1:
            placeholders[name] = "by the model: " + " or ".join(text.split("\n")[0] for text in shown.values())
        elif name in ("max_steps", "num_train_epochs") and plan.length_follows_data:
            placeholders[name] = "by the data"
        elif name in draft.texts and not field.optional:
            placeholders[name] = shown.popitem()[1]  # what holds while the field is empty
        elif name == "num_train_epochs" and max(plan.values("max_steps").values()) > 0:
            placeholders[name] = "max_steps decides"
        else:
            texts[name] = shown.popitem()[1]
    return {
        "texts": {name: text for name, text in texts.items() if text},
        "placeholders": placeholders,
        "edited": list(plan.edited),
        "hidden": sorted(plan.idle.keys() | (unoffered - draft.texts.keys())),
        "waiting": {
            name: {"needs": needs, "options": [word for word in re.findall(r"\w+", needs) if word in fields]}
            for name, needs in plan.idle.items()
            if name not in unoffered
        },
        # A missing file alone is left to `rehearsed`, so that a config for another machine can be exported.
        **_findings(plan, plan.errors and _missing_files(plan) | plan.errors, lambda other: other.errors),
        "has_file": bool(plan.chosen.get("train_file")),
        "warnings": plan.warnings,
        "arithmetic": batch_arithmetic(plan),
        "panel_notes": panel_notes(plan),
        "exports": {} if plan.errors else _exports(plan, is_trusted),
    }


def rehearsed(draft: Draft, is_trusted: bool) -> dict[str, Any]:
    """What the trainer says of a draft in which `review` found no error."""
    plan = Plan(draft, reads_files=is_trusted)
    plan.require_valid()
    if missing := _missing_files(plan):
        return _findings(plan, missing, _missing_files) | {"unchecked": ""}
    result = rehearse(plan) if is_trusted else Rehearsal({}, ["the data", "the model", "the rewards"])
    unchecked = f"Checked only when the run starts: {'; '.join(result.unchecked)}." if result.unchecked else ""
    findings = _findings(plan, result.errors, lambda other: other.errors or rehearse(other).errors)
    return findings | {"unchecked": unchecked}


def _missing_files(plan: Plan) -> Errors:
    errors: Errors = {}
    for name, path in plan.changed.items():
        if plan.reads_files and name.endswith("_file") and path:
            try:
                existing(path)
            except UsageError as error:
                errors.setdefault(str(error), name)
    return errors


def _findings(plan: Plan, errors: Errors, find_errors: Callable[[Plan], Errors]) -> dict[str, Any]:
    """The errors in the form's words, each beside the option that it carries.

    One that carries none, as those of TRL and PEFT, stands beside the latest edit without which it goes away.
    """
    texts, fields, faults = plan.draft.texts, plan.recipe.fields, dict[str, str]()
    latest = [name for name in reversed(texts) if name in plan.edited]
    latest.sort(key=lambda name: fields[name].kind == "switch")  # without a switch, its options go too

    def is_behind(name: str, error: str) -> bool:
        without = Draft(plan.recipe, {other: text for other, text in texts.items() if other != name})
        return error not in find_errors(Plan(without, plan.reads_files))

    for error, option in errors.items():
        if option not in fields or option in plan.idle:
            option = next((name for name in latest[:_MOST_TRIES] if is_behind(name, error)), None)
        if option:
            faults.setdefault(option, worded_for_form(error))
    return {"errors": [*map(worded_for_form, errors)], "faults": faults}


def load_preset(current: Draft, name: str) -> tuple[Draft, list[str]]:
    """The preset on the user's own data, with its opening comment and each change as notes. No name is the defaults."""
    recipe = current.recipe
    config = recipe.presets.get(name, "{}")
    opening = re.match(r"(# (?!\w+: \S+$).*\n)*", config, re.MULTILINE)
    comment = " ".join(line.removeprefix("# ") for line in opening[0].splitlines()) if opening else ""
    texts, own = read_config(config, recipe)[0].texts, _own_data(current)
    if own and texts.keys() & _SOURCES:  # the preset's columns and splits are those of its data
        texts = {option: text for option, text in texts.items() if not option.endswith(_OF_DATA)}
    texts |= own

    changes = [
        f"{option}: {_in_a_note(current.texts.get(option))} → {_in_a_note(texts.get(option))}"
        for option in current.texts | texts
        if current.texts.get(option) != texts.get(option)
    ]
    kept = f"Your data stays: {', '.join(own)}." if own else ""
    return Draft(recipe, texts), [note for note in (comment, kept, *(changes or ["Nothing changed."])) if note]


def _in_a_note(text: str | None) -> str:
    if text is None:
        return "default"
    if re.search(f"{SECRET_IN_JSON}|{LOGIN_IN_URL}", text, re.IGNORECASE | re.MULTILINE):  # the browser stores notes
        return "your value"
    return text.replace("\n", ", ") or "empty"


def _own_data(draft: Draft) -> dict[str, str]:
    """The fields that describe the data, unless it is that of an earlier preset."""
    of_presets = [read_config(config, draft.recipe)[0].texts for config in draft.recipe.presets.values()]
    sources = {name: text for name, text in draft.texts.items() if name in _SOURCES and text}
    if all(any(preset.get(name) == text for preset in of_presets) for name, text in sources.items()):
        return {}
    return {name: text for name, text in draft.texts.items() if name.endswith(_OF_DATA)}


def load_verl(command: str) -> tuple[Draft, list[str]]:
    conversion = from_verl(command)
    launch = {"accelerate_config": conversion.accelerate_config, "num_processes": conversion.num_processes}
    return draft_of(get_recipe("ppo"), conversion.options | launch), conversion.not_carried_over


def _exports(plan: Plan, is_trusted: bool) -> dict[str, dict[str, Any]]:
    lines, notes = launch_lines(plan, is_portable=not is_trusted)
    has_quotes = any('"' in word for line in lines for word in line)
    old_shell = ["PowerShell before 7.3 drops the double quotes inside a value. There, pass the YAML as --config."]
    return {
        "yaml": {"text": write_config(plan.changed, plan.recipe.name, plan.launch), "notes": []},
        "bash": {"text": write_command(lines, "bash"), "notes": notes},
        "powershell": {"text": write_command(lines, "powershell"), "notes": notes + old_shell * has_quotes},
        "verl": _verl_export(plan),
    }


def _verl_export(plan: Plan) -> dict[str, Any]:
    if "reward_funcs" not in plan.recipe.fields:
        return {"text": "", "notes": ["verl has no equivalent of this recipe."]}
    options, notes = plan.chosen, []
    if "causal" in plan.variants:  # the model's kind is not known, and only this one can go to verl
        options = plan.without_launch(plan.variants["causal"])
        notes.append(f"verl trains no encoder-decoder models. This takes {options['model_name_or_path']} to be causal.")
    try:
        rewards = {"reward_funcs": plan.recipe.fields["reward_funcs"].default}
        command = to_verl(rewards | options, plan.launch.num_processes, accelerate_config=plan.launch.accelerate_config)
    except UsageError as error:
        return {"text": "", "notes": [str(error)]}
    lines = [command.arguments[:3], *([word] for word in command.arguments[3:])]
    return {"text": write_command(lines, "bash"), "notes": notes + command.not_carried_over}
