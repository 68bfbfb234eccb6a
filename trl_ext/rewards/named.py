"""Rewards and metrics named on a command line."""

import importlib.util
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType

from trl_ext.errors import UsageError, did_you_mean
from trl_ext.rewards.reference_free import NLI_MODEL, ClassifierInstructor, EntailmentInstructor, JudgeInstructor
from trl_ext.rewards.reward_model import RewardModel
from trl_ext.rewards.rouge import RougeInstructor
from trl_ext.rewards.texts import RewardFunction

FORMS = (
    "rouge1, rouge2, rougeL, rougeLsum, entailment[:MODEL], judge:MODEL, classifier:MODEL[:LABEL], "
    "a reward model as MODEL[:LABEL], or file.py:name"
)
_BUILT_IN = ("rouge1", "rouge2", "rougeL", "rougeLsum", "entailment", "judge", "classifier")


@dataclass(frozen=True, kw_only=True)
class RewardLoader:
    reference_column: str
    rubric: str | None = None
    max_length: int | None = None
    dtype: str = "float32"

    def load(self, name: str) -> RewardFunction:
        kind, _, rest = name.partition(":")
        if in_file := re.fullmatch(r"(.+\.py)(?::(\w+))?", name):
            return from_file(Path(in_file[1]), in_file[2] or "compute_score")
        if re.fullmatch(r"rouge(\d|L|Lsum)?", name):
            instructor = RougeInstructor(self.reference_column, "rouge1" if name == "rouge" else name)
            instructor.__name__ = instructor.variant
            return instructor
        if kind == "entailment":
            return EntailmentInstructor(rest or NLI_MODEL, dtype=self.dtype)
        if kind in ("judge", "classifier") and not rest:
            raise UsageError(f'The reward "{kind}" needs a model. Write {kind}:MODEL.')
        if kind == "judge":
            rubric = [self.rubric] if self.rubric else []
            return JudgeInstructor(rest, *rubric, max_length=self.max_length, dtype=self.dtype)
        if kind == "classifier":
            return ClassifierInstructor(*_model_and_label(rest), max_length=self.max_length, dtype=self.dtype)
        model, label = _model_and_label(name)
        if "/" not in model and not Path(model).is_dir() and (hint := did_you_mean(model, _BUILT_IN)):
            raise UsageError(f'"{name}" is not a reward.{hint} Choose from: {FORMS}.')
        return RewardModel(model, label, probability=label is not None, max_length=self.max_length, dtype=self.dtype)


def _model_and_label(name: str) -> tuple[str, str | None]:
    model, colon, label = name.rpartition(":")
    return (model, label) if colon and not Path(name).exists() and len(model) > 1 else (name, None)


def from_file(path: Path, name: str) -> RewardFunction:
    """A function or an instance; a class is built with no arguments."""
    module = import_file(path.expanduser().resolve())
    found: Callable[..., RewardFunction] | None = getattr(module, name, None)
    if not callable(found):
        known = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise UsageError(f'{path} defines no "{name}" (it has: {", ".join(known)}). Write {path}:NAME.')
    if not isinstance(found, type):
        return found
    try:
        return found()
    except TypeError as error:
        raise UsageError(f"{path}:{name} cannot be built without arguments: {error}. Give them defaults.") from error


@cache
def import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"trl_ext_user_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UsageError(f"{path} does not exist. Check the path of the reward or metric.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # so that it can import its neighbours, as a script can
    try:
        spec.loader.exec_module(module)
    except SyntaxError as error:
        raise UsageError(
            f"{error.filename}, line {error.lineno}, is not valid Python: {error.msg}. Mend it."
        ) from error
    return module
