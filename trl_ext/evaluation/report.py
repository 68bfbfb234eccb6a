"""What a run found: for Python, for the terminal, and as `report.json`."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, Self

import rich.table
from rich.console import Console
from rich.text import Text

import trl_ext
from trl_ext.data.stored import read_json, write_json
from trl_ext.evaluation.verdict import Verdict

REPORT_FILE = "report.json"
_REPORT_VERSION = 1
_PACKAGES = ("trl", "transformers", "accelerate", "peft", "datasets", "torch")


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]

    def __str__(self) -> str:
        """Floats get four decimals and None is blank. Text is never read as markup."""

        def cell(value: object) -> Text:
            return Text("" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value))

        table = rich.table.Table(title=Text(self.title))
        for index, name in enumerate(self.header):
            table.add_column(Text(name), justify="right" if index else "left", overflow="fold")
        for row in self.rows:
            table.add_row(*map(cell, row))
        terminal, text = Console(), io.StringIO()
        width = terminal.width if terminal.is_terminal else 160  # a log file has no edge to wrap at
        Console(file=text, width=width, force_jupyter=False).print(table)
        return text.getvalue().rstrip("\n")


@dataclass
class Report:
    """What `trainer.report()` found. Print it for the tables, some outputs and the verdict.

    Args:
        verdict: "better", "worse" or "unclear".
        reasons: The figures behind the verdict, in words.
        advice: What to try next.
        figures: The other entries of `report.json`, such as "gain", "steps" and "best_step".
        shown: The tables and notes that it prints above the verdict.
        test: The report on the test rows, if there are any.
        outputs: For a model that writes text, each row's output before and after, the largest loss first.
    """

    verdict: str
    reasons: list[str]
    advice: list[str]
    figures: dict[str, Any] = field(repr=False)
    shown: list[Table | str] = field(repr=False)
    test: "Report | None" = None
    outputs: list[dict[str, Any]] = field(default_factory=list, repr=False)

    @classmethod
    def of(cls, verdict: Verdict, figures: dict[str, Any], shown: Sequence[Table | str]) -> Self:
        return cls(verdict.word, list(verdict.reasons), list(verdict.advice), figures, list(shown))

    @property
    def before(self) -> dict[str, float]:
        """The metrics of the start."""
        return dict(self.figures.get("before", {}))

    @property
    def supervised(self) -> dict[str, float]:
        """The metrics after the supervised stage. Empty if the run had none."""
        return dict(self.figures.get("supervised") or {})

    @property
    def after(self) -> dict[str, float]:
        """The metrics of the model that was kept."""
        return dict(self.figures["after"])

    def add_test(self, test: "Report | None") -> None:
        self.test = test
        if test:
            self._weigh("the test data", test)

    def add_set(self, name: str, other: "Report") -> None:
        """A further set of validation rows."""
        self.figures.setdefault("sets", {})[name] = other.to_dict()
        self.shown += [part for part in other.shown if isinstance(part, Table)]
        self._weigh(f'the set "{name}"', other)

    def _weigh(self, words: str, other: "Report") -> None:
        """Rows that had no part in the choice can overrule a good verdict."""
        if self.figures.get("gain") != {}:  # else the start is kept, and there is nothing to compare
            self.reasons.append(f"On {words} it is {other.verdict}: {other.reasons[0]}")
            if (self.verdict, other.verdict) == ("better", "worse"):
                self.verdict, self.advice = "unclear", other.advice

    def to_dict(self) -> dict[str, Any]:
        outcome = {"verdict": self.verdict, "reasons": self.reasons, "advice": self.advice}
        return outcome | self.figures | {"test": self.test and self.test.to_dict()}

    def __str__(self) -> str:
        parts = [*map(str, self.shown + (self.test.shown if self.test else [])), f"Verdict: {self.verdict}"]
        parts += [f"  {reason}" for reason in self.reasons] + [f"  Try: {advice}" for advice in self.advice]
        return "\n".join(parts)


def store_report(folder: Path, report: dict[str, Any]) -> None:
    write_json(folder / REPORT_FILE, report, _REPORT_VERSION)


def read_report(path: Path) -> dict[str, Any]:
    return read_json(path, _REPORT_VERSION)


def versions() -> dict[str, str]:
    return {"trl_ext": trl_ext.__version__} | {package: version(package) for package in _PACKAGES}
