"""A form as a `--config` file, and back. What is no option of the recipe rides in comments at its top."""

import re
from argparse import ArgumentTypeError
from contextlib import suppress

import yaml
from transformers.hf_argparser import string_to_bool

from trl_ext.errors import UsageError
from trl_ext.options.config_file import CONFIG_VERSION, Loader, check_entry, read_entries
from trl_ext.options.secrets import secrets_in, without_secrets
from trl_ext.scripts.parsing import Options
from trl_ext.webui.form.launch import Launch
from trl_ext.webui.form.plan import Draft
from trl_ext.webui.form.recipes import SECRETS, Recipe, all_recipes, get_recipe

_HEADER = re.compile(r"^# (recipe|accelerate_config|num_processes): (\S+)\s*$", re.MULTILINE)
_ON_AND_OFF = {"on": True, "off": False}  # switches to YAML, though not as flags


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        """Line breaks are escaped: YAML folds some kinds of them in its other styles."""
        return self.represent_scalar("tag:yaml.org,2002:str", data, None if data.isprintable() else '"')


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.yaml_implicit_resolvers = Loader.yaml_implicit_resolvers  # so that the text "1e-5" gets its quotes


def write_config(options: Options, recipe: str | None = None, launch: Launch | None = None) -> str:
    header = {"recipe": recipe} if recipe else {}
    header |= vars(launch) if launch and launch != Launch() else {}
    body = {"format_version": CONFIG_VERSION, **options}
    lines = yaml.dump(body, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30)
    return "".join(f"# {name}: {value}\n" for name, value in header.items()) + lines


def read_config(text: str, current: Recipe) -> tuple[Draft, list[str]]:
    """The form that a file describes, and notes on what was left out. Without a header, its options name the recipe."""
    text = re.sub(r"\A\s*```.*\n|\n```\s*\Z", "", text.lstrip("\ufeff"))
    entries, header = read_entries(text, "The file"), dict(_HEADER.findall(text))
    notes = [
        f"{name}: the form holds no secrets or variables. Set them in the shell that starts the run."
        for name, entry in entries.items()
        if name in ("env", *SECRETS) or any(secrets_in(entry.typed))
    ]
    options = {name: without_secrets(entry.typed) for name, entry in entries.items() if name not in ("env", *SECRETS)}
    candidates = [get_recipe(header.pop("recipe"))] if "recipe" in header else [current, *all_recipes().values()]
    recipe = min(candidates, key=lambda each: len(options.keys() - each.fields.keys()))
    optional = [name for name, field in recipe.fields.items() if field.optional]
    for name in options:
        check_entry(name, entries[name], recipe.fields, is_optional=name in optional)
    return draft_of(recipe, header | options), notes


def draft_of(recipe: Recipe, options: Options) -> Draft:
    texts = {}
    for name, value in options.items():
        field = recipe.fields[name]
        if isinstance(value, dict | list) and field.kind not in ("list", "json"):
            raise UsageError(f"{name} takes one value. Put text that starts with a bracket or a brace in quotes.")
        try:
            texts[name] = field.show(value)
        except (ValueError, TypeError, RecursionError) as error:
            raise UsageError(f"{name} holds something other than plain values ({error}). Write it out.") from error
        if field.kind in ("integer", "number") and texts[name].lower() in ("none", "null"):
            texts[name] = ""
        elif name.endswith("_strategy") and texts[name].lower() in ("no", "false", "off"):
            texts[name] = "no"
        elif field.kind == "switch":
            with suppress(ArgumentTypeError):  # the field will say so
                texts[name] = field.show(string_to_bool(_ON_AND_OFF.get(texts[name].lower(), texts[name])))
    return Draft(recipe, texts)
