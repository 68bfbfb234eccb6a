"""Filling the form in, and reading what it exports with a recipe's own parser."""

from unittest.mock import patch

from trl_ext.scripts import parsing
from trl_ext.webui.form import editor
from trl_ext.webui.form.plan import Draft, Plan
from trl_ext.webui.form.recipes import get_recipe

AWKWARD = [
    "two  words ",
    'it\'s "quoted" ‘so’',
    "$(touch pwned) `touch pwned` ${HOME} $env:HOME",
    "a; touch pwned & b | c > d",
    "摘要：第一句。",
    "line one\nline two",
    "C:\\my runs\\",
    "--max_steps",
    "-1",
    "@args #not a comment",
    "~/*",
    "007",
    "1e-5",
    "no",
    "null",
    "{document}: [1, 2]",
    "--%",
    "a,b",
]


def plan(recipe="summarize", reads_files=False, **texts):
    return Plan(Draft(get_recipe(recipe), texts), reads_files)


def review(recipe="summarize", is_trusted=False, **texts):
    return editor.review(Draft(get_recipe(recipe), texts), is_trusted)


def parsed(recipe, argv):
    """What the parser hands to the dataclasses for `argv` alone. They are not built, so the values need not agree."""
    with patch.object(parsing._Parser, "parse_dict", lambda _, options: [options]):
        return parsing.parse_options(get_recipe(recipe).classes, {}, argv)[0]
