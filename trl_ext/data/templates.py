"""Prompt templates. No `format` is involved, so braces that name nothing stay text."""

import re
from collections.abc import Collection, Mapping

from trl_ext.errors import UsageError

_PLACEHOLDER = re.compile(r"(?<!\\boxed)(\{?)\{([^{}]+)\}(\}?)")  # LaTeX's \boxed{answer} must not give the answer away


def split_template(template: str | None) -> tuple[str, ...]:
    """The text around each place where the row's prompt goes: {prompt}, or else {document}."""
    if template is None:
        return "", ""
    parts = template.split("{prompt}" if "{prompt}" in template else "{document}")
    if len(parts) == 1 and not names_in(template):
        raise UsageError(
            f"prompt_template={template!r} must hold {{prompt}}, {{document}} or a column's name in braces.",
            option="prompt_template",
        )
    return tuple(parts)


def names_in(text: str) -> list[str]:
    """What stands in single braces."""
    return [name for opening, name, closing in _PLACEHOLDER.findall(text) if not (opening and closing)]


def fill(text: str, values: Mapping[str, str], columns: Collection[str]) -> str:
    """`text` with each {name} of `values` replaced. For any of the `columns`, {{name}} gives {name}."""

    def replacement(match: re.Match[str]) -> str:
        opening, name, closing = match.groups()
        if opening and closing:
            return f"{{{name}}}" if name in columns else match[0]
        return opening + values[name] + closing if name in values else match[0]

    return _PLACEHOLDER.sub(replacement, text)
