"""The steps that are paid one by one: sentences, lines, paragraphs, or what a separator ends."""

import re
from dataclasses import dataclass

from trl_ext.errors import UsageError
from trl_ext.rewards.sentences import split_at, split_sentences

UNITS = ("sentence", "line", "paragraph")
_ENDINGS = {"line": r"\n|\r(?!\n)", "paragraph": r"\n\s*\n"}


@dataclass(frozen=True)
class Steps:
    unit: str = "sentence"
    separator: str | None = None

    def __post_init__(self) -> None:
        if self.unit not in UNITS:
            raise UsageError(f"{self.unit!r} is no unit of steps. Choose {', '.join(UNITS)}, or pass a separator.")
        if self.separator is not None and not (isinstance(self.separator, str) and self.separator):
            raise UsageError(
                f"step_separator is {self.separator!r}. Pass the text that ends a step, or unset it.",
                option="step_separator",
            )
        if self.separator and self.unit != "sentence":
            raise UsageError(
                f'step_unit="{self.unit}" and step_separator both say where a step ends. Set one.',
                option="step_separator",
            )

    def split(self, text: str) -> list[str]:
        """Pieces that join to `text`. A separator stays with the step that it ends, and no step is blank."""
        ending = re.escape(self.separator) if self.separator else _ENDINGS.get(self.unit)
        if ending is None:
            return split_sentences(text)
        return split_at(text, {match.end() for match in re.finditer(ending, text)})
