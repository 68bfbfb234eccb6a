"""An option as a field of the form. Every field holds text; this turns values into it and back."""

import dataclasses
import json
import math
import re
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal, get_args, get_origin, get_type_hints

from trl_ext.errors import UsageError, did_you_mean
from trl_ext.functional.estimators import ESTIMATORS
from trl_ext.ppo.option_checks import _TRL_CHOICES

Kind = Literal["switch", "integer", "number", "text", "list", "json"]

# Where a dataclass checks its choices in code.
_CHOICES = {"adv_estimator": ESTIMATORS, **_TRL_CHOICES}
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
        """Text options keep their spaces. Nothing at all is None, or an empty list."""
        if re.search("[\0\ud800-\udfff]", text):
            raise UsageError(f"{self.name} holds a character that no command can carry. Type the value again.")
        if self.kind == "list":
            lines = text.split("\n") if self.item_type is str else re.split(r",?\s+", text.strip())
            items = [line if self.item_type is str else self._number(line, False) for line in lines if line.strip()]
            return items or (["none"] if self.name == "report_to" else None if self.optional else [])
        if not (text if self.kind == "text" else text.strip()):
            return None
        if self.kind in ("integer", "number"):
            return self._number(text, self.kind == "integer")
        if self.choices and text not in self.choices:
            hint = did_you_mean(text, self.choices)
            raise UsageError(f"{self.name}={text!r} is not one of: {', '.join(self.choices)}.{hint}")
        if self.kind == "switch":
            return text == "true"
        return self._json(text) if self.kind == "json" and text.lstrip()[0] in "{[" else text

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
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise UsageError(f'{self.name} is not valid JSON ({error}). Write it like {{"key": 1}}.') from error


def fields_of(owner: type) -> list[Field]:
    hints = get_type_hints(owner)
    return [_field(owner, spec, hints[spec.name]) for spec in dataclasses.fields(owner) if spec.init]


def _field(owner: type, spec: dataclasses.Field[Any], hint: Any) -> Field:
    members = [hint] if get_origin(hint) is list else list(get_args(hint)) or [hint]
    types = [member for member in members if member is not type(None)]
    first, origins = types[0], [get_origin(member) or member for member in types]
    choices = spec.metadata.get("choices") or _CHOICES.get(spec.name) or ()
    kind = _KINDS.get(first, "text") if len(types) == 1 else "text"
    if origins == [list] or spec.name == "report_to":
        kind = "list"
    elif dict in origins or list in origins:
        kind = "json"
    elif isinstance(first, type) and issubclass(first, Enum):
        choices = [member.value for member in first]
    elif kind == "switch":
        choices = ("true", "false")
    return Field(
        name=spec.name,
        owner=owner,
        kind=kind,
        default=spec.default if spec.default_factory is dataclasses.MISSING else spec.default_factory(),
        help=" ".join(str(spec.metadata.get("help", "")).replace("%%", "%").replace("`", "").split()),
        optional=len(types) < len(members),
        choices=tuple(str(choice) for choice in choices if choice is not None),
        item_type=float if get_args(first) == (float,) else str,
    )
