"""The web UI's forms, which it shows while it imports the trainers."""

import json

from trl_ext.webui.form import editor
from trl_ext.webui.form.plan import Draft
from trl_ext.webui.form.recipes import all_recipes
from trl_ext.webui.questions import OUTLINES as PATH

__all__ = ["PATH", "generate"]


def generate():
    """Without the help of TRL's and transformers' options, which is theirs."""
    fields, recipes = {}, {}
    for name, recipe in all_recipes().items():
        form, review = editor.outline(recipe), editor.review(Draft(recipe, {}), is_trusted=False)
        ours = {base.__name__ for each in recipe.classes for base in each.__mro__ if "trl_ext" in base.__module__}
        for key, field in form.pop("fields").items():
            field["help"] *= key.partition(".")[0] in ours
            fields[key] = {part: value for part, value in field.items() if value}
        recipes[name] = {"form": form, "review": {part: review[part] for part in ("texts", "placeholders", "hidden")}}

    def lines(entries):
        return ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries)

    return f'{{"fields": {{\n{lines(sorted(fields.items()))}\n}}, "recipes": {{\n{lines(recipes.items())}\n}}}}\n'
