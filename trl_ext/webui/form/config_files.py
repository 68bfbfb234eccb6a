"""A form as a `--config` file, and back. What is no option of the recipe rides in comments at its top."""

import re
from typing import Any

import yaml

from trl_ext.errors import UsageError, check_format_version, did_you_mean
from trl_ext.options.config_file import CONFIG_VERSION, Loader
from trl_ext.options.secrets import secrets_in, without_secrets
from trl_ext.scripts.parsing import Options
from trl_ext.webui.form.launch import Launch
from trl_ext.webui.form.plan import Draft
from trl_ext.webui.form.recipes import SECRETS, Recipe, all_recipes, get_recipe

_HEADER = re.compile(r"^# (recipe|accelerate_config|num_processes): (\S+)\s*$", re.MULTILINE)
_SWITCH_WORDS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1"), "true"),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0"), "false"),
}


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
    options, header, notes = _load(text), dict(_HEADER.findall(text)), []
    check_format_version(options.pop("format_version", 1), CONFIG_VERSION, "The file")
    for name in [name for name in options if name in ("env", *SECRETS) or any(secrets_in(options[name]))]:
        value = options.pop(name)
        if name not in ("env", *SECRETS):
            options[name] = without_secrets(value)
        notes.append(f"{name}: the form holds no secrets or variables. Set them in the shell that starts the run.")
    candidates = [get_recipe(header.pop("recipe"))] if "recipe" in header else [current, *all_recipes().values()]
    recipe = min(candidates, key=lambda each: len(options.keys() - each.fields.keys()))
    for name in [str(name) for name in options if name not in recipe.fields]:
        raise UsageError(
            f'"{name}" is not an option of {recipe.name}.{did_you_mean(name, recipe.fields)} Mend or remove its line.'
        )
    if empty := [name for name, value in options.items() if value is None and not recipe.fields[name].optional]:
        raise UsageError(f"{empty[0]} has no value. Give it one, or remove the line.")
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
        elif field.kind == "switch" and value is not None:
            texts[name] = _SWITCH_WORDS.get(texts[name].lower(), texts[name])
    return Draft(recipe, texts)


def _load(text: str) -> dict[str, Any]:
    """As `--config` reads it, where a plain value means what it would as a flag: `007` and `no` may be text."""
    options: dict[str, Any] = {}
    try:
        loader = Loader(text)
        loader.name = "The file"
        layout = loader.get_single_node()
        if not isinstance(layout, yaml.MappingNode):
            raise UsageError("A config holds lines of `option: value`, and this has none. Is it the right file?")
        for key, node in layout.value:
            if (name := str(key.value)) in options:
                raise UsageError(f'Line {key.start_mark.line + 1} sets "{name}" twice. Keep one of the lines.')
            value = loader.construct_object(node, deep=True)
            options[name] = value if name == "format_version" else _as_typed(node, value)
    except UsageError:
        raise
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        hint = "\nIt has no-break spaces, as text from a web page may. Retype them." * ("\xa0" in text)
        raise UsageError(f"This is not YAML that can be read: {error}{hint}") from error
    return options


def _as_typed(node: yaml.Node, value: Any) -> Any:
    if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [item.value for item in node.value]
    return node.value if isinstance(node, yaml.ScalarNode) and value is not None else value
