"""An option as a field of the form. Every field holds text; this turns values into it and back."""

import dataclasses
import json
import math
import re
from dataclasses import dataclass
from enum import Enum, EnumType
from functools import partial
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from trl_ext.errors import UsageError
from trl_ext.functional.estimators import ESTIMATORS
from trl_ext.options.fields import check_choice, default_of, help_of
from trl_ext.options.secrets import secrets_in
from trl_ext.ppo.option_checks import TRL_CHOICES
from trl_ext.webui.form import as_path

Kind = Literal["switch", "integer", "number", "text", "list", "json"]

# Where a dataclass checks its choices in code.
_CHOICES = {"adv_estimator": ESTIMATORS, **TRL_CHOICES}
_PATHS = (
    "_file",
    "_dir",
    "_path",
    "_url",
    "_checkpoint",
    "_model",
    "dataset_name",
    "reward_funcs",
    "metrics",
    "user",
    "tracker",
)
_KINDS: dict[Any, Kind] = {bool: "switch", int: "integer", float: "number"}


@dataclass(frozen=True)
class Field:
    name: str
    owner: type
    kind: Kind
    default: Any
    help: str
    optional: bool
    choices: tuple[str, ...] = ()
    item_type: type = str
    """Of a list's items; for JSON, `dict` or `list`."""
    has_flag: bool = True

    def show(self, value: Any) -> str:
        if value is None:
            return ""
        if isinstance(value, Enum):
            return str(value.value)
        if isinstance(value, bool):
            return "no" if not value and "no" in self.choices else str(value).lower()  # YAML reads `no` as False
        if isinstance(value, list | tuple) and self.kind == "list":
            return "\n".join(map(self.show, value))
        if isinstance(value, dict | list | tuple):
            return json.dumps(value, ensure_ascii=False, default=str)
        return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)

    def parse(self, text: str) -> Any:
        """Texts keep their spaces, unless they name a file. Nothing at all is None, or an empty list."""
        value = self._parse("\n".join(map(as_path, text.strip().split("\n"))) if self.name.endswith(_PATHS) else text)
        if any(secrets_in(value)):
            raise UsageError(
                f"{self.name} holds a token or a password, which a run from this page would store in its config. "
                "Remove it. For the Hub, set HF_TOKEN in the shell that starts the run."
            )
        return value

    def _parse(self, text: str) -> Any:
        if re.search("[\0\ud800-\udfff]", text):
            raise UsageError(f"{self.name} holds a character that no command can carry. Type the value again.")
        if self.kind == "list":
            lines = text.split("\n") if self.item_type is str else re.split(r",?\s+", text.strip())
            read = self._among_choices if self.item_type is str else partial(self._number, is_whole=False)
            items = [read(line) for line in lines if line.strip()]
            return items or (["none"] if self.name == "report_to" else None if self.optional else [])
        if not (text if self.kind == "text" else text.strip()):
            return None
        if self.kind in ("integer", "number"):
            return self._number(text, self.kind == "integer")
        if self.kind == "switch":
            return self._among_choices(text) == "true"
        if self.kind == "json" and (text.lstrip()[0] in "{[" or self.name.endswith("_kwargs")):
            return self._json(text)
        return self._among_choices(text)  # some JSON options take a file's name, or a pattern

    def _among_choices(self, text: str) -> str:
        check_choice(self.name, text, self.choices)
        return text

    def _number(self, text: str, is_whole: bool) -> int | float:
        try:
            number = int(text) if is_whole and not re.fullmatch(r"\s*\d+[eE]\+?\d\s*", text) else float(text)
            if math.isfinite(number):
                return int(number) if number % 1 == 0 and abs(number) < 2**53 else number
        except (ValueError, OverflowError):
            pass
        example = "a whole number, such as 64" if is_whole else "a number, such as 0.5 or 1e-5"
        raise UsageError(f"{self.name}={text!r} is not {example}.")

    def _json(self, text: str) -> Any:
        example = '{"key": 1}' if self.item_type is dict else '["one", "two"]'
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{self.name} is not valid JSON ({error}). Write it like {example}.") from error
        if not isinstance(value, self.item_type):
            raise UsageError(f"{self.name} is JSON of the wrong shape. Write it like {example}.")
        return value


def fields_of(owner: type) -> list[Field]:
    """Without the options that only Python can set, since their values are objects."""
    hints = get_type_hints(owner)
    specs = [spec for spec in dataclasses.fields(owner) if spec.init]
    plain = [spec for spec in specs if not any(map(dataclasses.is_dataclass, get_args(hints[spec.name])))]
    return [_field(owner, spec, hints[spec.name]) for spec in plain]


def _field(owner: type, spec: dataclasses.Field[Any], hint: Any) -> Field:
    members = list(get_args(hint)) if get_origin(hint) in (Union, UnionType) else [hint]
    types = [member for member in members if member is not type(None)]
    main = next((each for each in types if each is not str), str)  # of `int | str`, the parser reads the number
    container, items = get_origin(main) or main, get_args(main)
    kind, item_type = _KINDS.get(main, "text"), float if items == (float,) else str
    choices = spec.metadata.get("choices") or _CHOICES.get(spec.name) or ()
    if enum := next((each for each in (main, *items) if isinstance(each, EnumType)), None):
        kind, choices = "list" if container is list else "text", list(map(str, enum._value2member_map_))
    elif (container is list and str not in types) or spec.name == "report_to":
        kind = "list"
    elif container in (dict, list):
        kind, item_type = "json", container
    elif kind == "switch":
        choices = ("true", "false")
    return Field(
        name=spec.name,
        owner=owner,
        kind=kind,
        default=default_of(spec),
        help=help_of(spec).replace("`", ""),
        optional=len(types) < len(members),
        choices=tuple(str(choice) for choice in choices if choice is not None),
        item_type=item_type,
        has_flag=kind != "json" or str in types,
    )
