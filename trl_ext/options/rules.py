"""The one way in which the configs and the web form say that some options need something of the others."""

from collections.abc import Callable, Iterable
from typing import Generic, NamedTuple, TypeVar

Config = TypeVar("Config")


class Rule(NamedTuple, Generic[Config]):
    """`options` do nothing unless `holds(config)`, which `needs` puts in words. A name that ends in _ is a prefix."""

    needs: str
    holds: Callable[[Config], object]
    options: tuple[str, ...]

    def idle(self, config: Config, names: Iterable[str]) -> set[str]:
        prefixes = tuple(name for name in self.options if name.endswith("_"))
        covered = {name for name in names if name in self.options or name.startswith(prefixes)}
        return covered if covered and not self.holds(config) else set()


def idle_notices(rules: Iterable[Rule[Config]], config: Config, names: set[str]) -> list[str]:
    """Each idle one of `names` is named once, with the first thing that it needs."""
    waiting: dict[str, set[str]] = {}
    for rule in rules:
        for name in rule.idle(config, names.difference(*waiting.values())):
            waiting.setdefault(rule.needs, set()).add(name)
    return [f"{', '.join(sorted(idle))}: no effect without {needs}." for needs, idle in waiting.items()]
