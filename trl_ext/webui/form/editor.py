"""What the Configure tab asks of the server. Each answer is plain data for `static/editor.js`."""

import re
from collections.abc import Callable
from itertools import islice
from typing import Any

from trl_ext.errors import UsageError, worded_for_form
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

_MOST_TRIES = 6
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
    texts, placeholders = {}, {}
    for name, field in fields.items():
        shown = {kind: field.show(value) for kind, value in plan.values(name).items()}
        if len(set(shown.values())) > 1:
            placeholders[name] = "by the model: " + " or ".join(text.split("\n")[0] for text in shown.values())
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
        "hidden": sorted(plan.idle.keys() | (never_offered(draft.recipe) - draft.texts.keys())),
        **_findings(plan, plan.errors, lambda other: other.errors),
        "has_file": bool(plan.chosen.get("train_file")),
        "warnings": plan.warnings,
        "arithmetic": batch_arithmetic(plan),
        "panel_notes": panel_notes(plan),
        "exports": {} if plan.errors else _exports(plan, is_trusted),
    }


def rehearsed(draft: Draft, is_trusted: bool) -> dict[str, Any]:
    """What the trainer says of a draft in which `review` found no error."""

    def refusals(plan: Plan) -> list[str]:
        return plan.errors or list(filter(None, [rehearse(plan).refusal]))

    plan = Plan(draft, reads_files=is_trusted)
    plan.require_valid()
    result = rehearse(plan) if is_trusted else Rehearsal(None, ["the data", "the model", "the rewards"])
    unchecked = f"Checked only when the run starts: {'; '.join(result.unchecked)}." if result.unchecked else ""
    return _findings(plan, [result.refusal] if result.refusal else [], refusals) | {"unchecked": unchecked}


def _findings(plan: Plan, errors: list[str], errors_of: Callable[[Plan], list[str]]) -> dict[str, Any]:
    """The errors in the form's words, and each beside its fields: those that it names, or else the edit behind it."""
    texts, messages, faults = plan.draft.texts, [], dict[str, str]()
    visible = [name for name in plan.recipe.fields if name not in plan.idle]

    def is_behind(name: str, error: str) -> bool:
        without = Draft(plan.recipe, {other: text for other, text in texts.items() if other != name})
        return error not in errors_of(Plan(without, plan.reads_files))

    for error in errors:
        words = set(re.findall(r"\w+", re.sub(r"(?<==)'.*?'(?= is not)", "", error)))  # not what was typed
        named = [name for name in visible if name in words and ("_" in name or name in texts)]
        latest = [name for name in reversed(texts) if name in plan.edited]
        latest.sort(key=lambda name: plan.recipe.fields[name].kind == "switch")  # without it, its options go too
        quoted = [name for name in latest if any(len(line) > 3 and line in error for line in texts[name].split("\n"))]
        causes = named or quoted[:1] or islice((name for name in latest[:_MOST_TRIES] if is_behind(name, error)), 1)
        messages.append(worded_for_form(error))
        faults = dict.fromkeys([name for name in named if name in texts] or causes, messages[-1]) | faults
    return {"errors": messages, "faults": faults}


def load_preset(recipe: Recipe, name: str) -> tuple[Draft, list[str]]:
    """With the comments at its top as notes. No name is the recipe's defaults."""
    if name not in recipe.presets:
        return Draft(recipe, {}), []
    opening = re.match(r"(# (?!\w+: \S+$).*\n)*", recipe.presets[name], re.MULTILINE)
    comment = " ".join(line.removeprefix("# ") for line in opening[0].splitlines()) if opening else ""
    return read_config(recipe.presets[name], recipe)[0], [comment] if comment else []


def load_verl(command: str) -> tuple[Draft, list[str]]:
    conversion = from_verl(command)
    options = conversion.options | {"num_processes": conversion.num_processes}
    return draft_of(get_recipe("ppo"), options), conversion.not_carried_over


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
