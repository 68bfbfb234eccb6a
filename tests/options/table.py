"""The kinds of row in a table of options, and the runs that rows share."""

import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from io import StringIO
from typing import Any

import torch

from tests import tiny


@dataclass
class Effect:
    """`holds` is true of a run of `setup` with the option at `value`, and false of a run of `setup` as it is."""

    setup: dict[str, Any]
    value: Any
    holds: Callable[[Any], object]


@dataclass
class Refused:
    value: Any = True


@dataclass
class CoveredBy:
    """For an option that shows only over several runs or processes."""

    file: str
    test: str


@dataclass
class Fresh:
    """A value that each run builds anew, given a folder."""

    build: Callable[[Any], Any]


class Run:
    """A finished run, with `base`, the one to compare it with. A subclass gives `train`."""

    def __init__(self, folder, settings):
        self.folder, self.base = folder / "run", self
        built = {name: each.build(folder) if isinstance(each, Fresh) else each for name, each in settings.items()}
        with warnings.catch_warnings(record=True) as caught, redirect_stdout(StringIO()) as printed:
            warnings.simplefilter("always")
            self.trainer = self.train(built)
        self.printed, self.model = printed.getvalue(), self.trainer.model
        notices = [str(each.message).partition(": no effect") for each in caught]
        self.idle = {name for names, found, _ in notices if found for name in names.split(", ")}

    def logged(self, name):
        return tiny.logged(self.trainer, name)

    def learned_as(self, other, tolerance=2e-6):
        ours, theirs = tiny.weights(self.model), tiny.weights(other.model)
        return all(close(ours[name], theirs[name], tolerance) for name in ours)


class Runs:
    """Each set-up is trained once."""

    def __init__(self, tmp_path_factory):
        self._folders, self._done = tmp_path_factory, {}

    def of(self, kind, settings):
        key = kind, repr(sorted(settings.items()))
        if key not in self._done:
            self._done[key] = kind(self._folders.mktemp("option"), settings)
        return self._done[key]


def close(found, expected, tolerance=1e-4):
    found, expected = (torch.as_tensor(each, dtype=torch.float64) for each in (found, expected))
    return found.shape == expected.shape and torch.allclose(found, expected, atol=tolerance, rtol=0)
