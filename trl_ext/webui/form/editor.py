"""What the Configure tab asks of the server. Each answer is plain data for `static/editor.js`."""

import re
from typing import Any

from trl_ext.errors import UsageError
from trl_ext.verl import from_verl, to_verl
from trl_ext.webui.form.commands import launch_lines, write_command
from trl_ext.webui.form.config_files import draft_of, read_config, write_config
from trl_ext.webui.form.defaults import RIVAL_OF
from trl_ext.webui.form.explanations import batch_arithmetic, panel_notes
from trl_ext.webui.form.panels import panels_of
from trl_ext.webui.form.plan import Draft, Plan
from trl_ext.webui.form.recipes import Recipe, all_recipes, get_recipe
from trl_ext.webui.form.relevance import never_offered
from trl_ext.webui.markup import render

_SUGGESTIONS = {
    "report_to": ("wandb", "tensorboard"),
    "reward_funcs": ("rouge1", "rouge2", "rougeL", "rougeLsum", "entailment"),
}


def form_of(recipe: Recipe, is_trusted: bool) -> str:
    return render(
        "form",
        recipe=recipe,
        recipes=all_recipes().values(),
        panels=panels_of(recipe),
        rivals=RIVAL_OF,
        suggestions=_SUGGESTIONS,
        is_trusted=is_trusted,
    )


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
    named = set(re.findall(r"\w+", " ".join(plan.errors)))
    return {
        "texts": {name: text for name, text in texts.items() if text},
        "placeholders": placeholders,
        "edited": list(plan.edited),
        "hidden": sorted(plan.idle.keys() | (never_offered(draft.recipe) - draft.texts.keys())),
        "faulty": [name for name in fields if name in named and ("_" in name or name in draft.texts)],
        "errors": plan.errors,
        "warnings": plan.warnings,
        "arithmetic": batch_arithmetic(plan),
        "panel_notes": panel_notes(plan),
        "exports": _exports(plan, is_trusted),
    }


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
    if plan.errors:
        return {"text": "", "notes": ["Mend the config first."]}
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
