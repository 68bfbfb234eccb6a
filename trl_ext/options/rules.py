"""Options that cannot act. A dataclass declares them once, and flags, Python and the web form all read that.

It does so in class attributes, which add to those of its bases:

- `UNSUPPORTED`: inherited options that never work, listed under the reason.
- `IDLE_ERRORS`: `Rule`s for options that are refused while the others leave them idle.
- `IDLE_WARNINGS`: the same, with a warning, so that one flag can switch off a feature that a config file tunes.

A rule may name options of the recipe's other dataclasses too. The form then hides those as well.
"""

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from trl_ext.errors import UsageError
from trl_ext.options.fields import changed_options


class Rule(NamedTuple):
    """`options` do nothing unless `holds(config)`, which `needs` puts in words. A name that ends in _ is a prefix."""

    needs: str
    holds: Callable[[Any], object]
    options: tuple[str, ...]
    hides: bool = True
    """Whether the form hides the idle options. If not, it shows them with the warning."""

    def idle(self, config: object, names: Iterable[str]) -> set[str]:
        prefixes = tuple(name for name in self.options if name.endswith("_"))
        covered = {name for name in names if name in self.options or name.startswith(prefixes)} - {self.needs}
        return covered if covered and not self.holds(config) else set()


Rules = Sequence[Rule]
Reasons = Mapping[str, Sequence[str]]


def _declared(options: type, attribute: str) -> list[Any]:
    return [vars(base)[attribute] for base in options.__mro__ if attribute in vars(base)]


def rules_of(options: type, *attributes: str) -> list[Rule]:
    return [rule for attribute in attributes for rules in _declared(options, attribute) for rule in rules]


def unsupported_options(options: type) -> dict[str, str]:
    """Each with its reason."""
    tables = _declared(options, "UNSUPPORTED")
    return {name: reason for table in tables for reason, names in table.items() for name in names}


def idle_options(rules: Rules, config: object, names: Iterable[str]) -> dict[str, str]:
    """The idle ones of `names`, each with the first thing that it needs."""
    idle: dict[str, str] = {}
    for rule in rules:
        idle |= dict.fromkeys(sorted(rule.idle(config, set(names) - idle.keys())), rule.needs)
    return idle


def group_by_need(idle: Mapping[str, str]) -> dict[str, str]:
    """For each need, a list of the options that wait for it."""
    return {needs: ", ".join(sorted(name for name in idle if idle[name] == needs)) for needs in idle.values()}


def _requested(config: Any) -> set[str]:
    """Emptying an option that is off by default asks for nothing, and Trainer does so itself."""

    def is_emptied(name: str) -> bool:
        value = getattr(config, name)
        return getattr(type(config), name, None) in (None, "no") and (value is False or value in ("", [], {}))

    return {name for name in changed_options(config) if not is_emptied(name)}


def not_supported(name: str, reason: str) -> UsageError:
    return UsageError(f"{name} is not supported here: {reason}. Leave it out.", option=name)


def refuse_unsupported(config: Any) -> None:
    reasons = unsupported_options(type(config))
    for name in sorted(_requested(config) & reasons.keys()):
        raise not_supported(name, reasons[name])


def refuse_idle(config: Any, *others: Any) -> None:
    """Hold `config`, and the `others` of its recipe, to its `IDLE_ERRORS`."""
    names = set[str]().union(*map(_requested, (config, *others)))
    for name, needs in idle_options(rules_of(type(config), "IDLE_ERRORS"), config, names).items():
        raise UsageError(f"{name} has no effect without {needs}. Change that, or leave it out.", option=name)


def warn_of_idle(config: Any, names: Collection[str] | None = None) -> None:
    """Of `names`; by default, of all options."""
    idle = idle_warnings(config)
    for needs, waiting in group_by_need({name: idle[name] for name in idle if names is None or name in names}).items():
        warnings.warn(f"{waiting}: no effect without {needs}.", stacklevel=4)


def idle_warnings(config: Any) -> dict[str, str]:
    return idle_options(rules_of(type(config), "IDLE_WARNINGS"), config, _requested(config))


def refuse_if_set(config: Any, names: Iterable[str], situation: str, remedy: str = "Leave it out.") -> None:
    """For options that the model or the data leave idle, which no rule on the options alone can tell."""
    for name in sorted(_requested(config).intersection(names)):
        raise UsageError(f"{name} has no effect {situation}. {remedy}", option=name)


def warn_if_set(config: Any, names: Iterable[str], situation: str) -> None:
    """As `refuse_if_set`, with a warning."""
    for name in sorted(_requested(config).intersection(names)):
        warnings.warn(f"{name}: no effect {situation}.", stacklevel=4)
