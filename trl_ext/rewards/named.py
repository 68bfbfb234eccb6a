"""Rewards and metrics named on a command line."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trl_ext.errors import UsageError, did_you_mean
from trl_ext.rewards.answers import final_answer
from trl_ext.rewards.instructor import PrefixInstructor
from trl_ext.rewards.process import ProcessRewardInstructor
from trl_ext.rewards.reference_free import NLI_MODEL, ClassifierInstructor, EntailmentInstructor, JudgeInstructor
from trl_ext.rewards.remote_judge import RemoteJudgeInstructor
from trl_ext.rewards.reward_model import RewardModel
from trl_ext.rewards.rouge import JUNK_PENALTY, RougeInstructor
from trl_ext.rewards.summaries import SUPPORT_WEIGHT, CoverageInstructor, SupportInstructor
from trl_ext.rewards.texts import RewardFunction
from trl_ext.rewards.user_code import from_file, from_module

FORMS = (
    "rouge1, rouge2, rougeL, rougeLsum, coverage, content (rouge1 if there are references, else coverage), "
    "support[:MODEL], entailment[:MODEL], judge:MODEL, classifier:MODEL[:LABEL], "
    "process:MODEL[:LABEL], prefix:MODEL[:LABEL], remote:MODEL, ranker:FOLDER, final_answer, "
    "a reward model as MODEL[:LABEL], file.py:name, or package.module.name"
)
_BUILT_IN = (
    *("rouge1", "rouge2", "rougeL", "rougeLsum", "coverage", "content", "support"),
    *("entailment", "judge", "classifier", "process", "prefix", "remote", "ranker", "final_answer"),
)
_IN_FILE = re.compile(r"(.+\.py)(?::(\w+))?")
_DOTTED = re.compile(r"((?!\d)\w+(?:\.(?!\d)\w+)*)\.((?!\d)\w+)")


@dataclass(frozen=True, kw_only=True)
class RewardLoader:
    reference_column: str | None
    """None where the training rows have no references."""
    rubric: str | None = None
    max_length: int | None = None
    dtype: str | None = None
    support_weight: float = SUPPORT_WEIGHT
    junk_penalty: float = JUNK_PENALTY
    allow_new_names: bool = False
    trust_remote_code: bool = False
    remote: dict[str, Any] = field(default_factory=dict, hash=False)
    """Further arguments of a remote judge."""

    @property
    def _loading(self) -> dict[str, Any]:
        return {"trust_remote_code": self.trust_remote_code} | ({"dtype": self.dtype} if self.dtype else {})

    def load(self, name: str) -> RewardFunction:
        kind, _, rest = name.partition(":")
        if (own := load_code(name)) is not None:
            return own
        if name == "final_answer":
            return final_answer
        if kind == "remote":
            if not rest:
                raise UsageError('The reward "remote" needs the name of a model on the server. Write remote:MODEL.')
            return RemoteJudgeInstructor(rest, self.rubric, **self.remote)
        if is_content(name):
            return self._for_content(name)
        if kind == "support":
            checker = EntailmentInstructor.quick(rest, **self._loading)
            support = SupportInstructor(checker, self.reference_column, weight=self.support_weight)
            support.__name__ = "support"
            return support
        if kind == "entailment":
            return EntailmentInstructor(rest or NLI_MODEL, **self._loading)
        if kind in ("judge", "classifier", "process", "prefix") and not rest:
            raise UsageError(f'The reward "{kind}" needs a model. Write {kind}:MODEL.')
        if kind == "process":
            return ProcessRewardInstructor(*_model_and_label(rest), max_length=self.max_length, **self._loading)
        if kind == "prefix":
            return PrefixInstructor(self._reward_model(rest))
        if kind == "judge":
            rubric = [self.rubric] if self.rubric else []
            return JudgeInstructor(rest, *rubric, max_length=self.max_length, **self._loading)
        if kind == "classifier":
            return ClassifierInstructor(*_model_and_label(rest), max_length=self.max_length, **self._loading)
        return self._reward_model(name)

    def _for_content(self, name: str) -> RewardFunction:
        guards: dict[str, Any] = {"junk_penalty": self.junk_penalty, "allow_new_names": self.allow_new_names}
        if name == "coverage" or (name == "content" and not self.reference_column):
            coverage = CoverageInstructor(**guards)
            coverage.__name__ = "coverage"
            return coverage
        if not self.reference_column:
            raise UsageError(
                f"{name} needs references, and the data has none. Name their column, or use the reward coverage.",
                option="reward_funcs",
            )
        rouge = RougeInstructor(self.reference_column, "rouge1" if name in ("rouge", "content") else name, **guards)
        rouge.__name__ = rouge.variant
        return rouge

    def _reward_model(self, name: str) -> RewardModel:
        model, label = _model_and_label(name)
        if hint := _hint_at_built_in(model):
            raise UsageError(f'"{name}" is not a reward.{hint} Choose from: {FORMS}.')
        return RewardModel(model, label, probability=label is not None, max_length=self.max_length, **self._loading)


def load_code(name: str) -> RewardFunction | None:
    """What `file.py:name` or `package.module.name` names; None for a name of another form."""
    if in_file := _IN_FILE.fullmatch(name):
        return from_file(Path(in_file[1]), in_file[2] or "compute_score")
    dotted = dotted_name(name)
    return from_module(*dotted) if dotted else None


def is_reward_model(name: str) -> bool:
    """Whether `RewardLoader.load` takes it for a reward model's Hub id or folder, with no label."""
    is_code = _IN_FILE.fullmatch(name) or dotted_name(name)
    is_built_in = name.partition(":")[0] in _BUILT_IN or is_rouge(name)
    model, label = _model_and_label(name)
    return label is None and not (is_code or is_built_in or _hint_at_built_in(model))


def is_rouge(name: str) -> bool:
    return bool(re.fullmatch(r"rouge(\d|L|Lsum)?", name))


def is_content(name: str) -> bool:
    return is_rouge(name) or name in ("content", "coverage")


def dotted_name(name: str) -> tuple[str, str] | None:
    """The module and the member of `package.module.name`, unless a folder is called that."""
    found = _DOTTED.fullmatch(name)
    return (found[1], found[2]) if found and not Path(name).exists() else None


def _hint_at_built_in(model: str) -> str:
    """Empty, unless it is more likely a misspelt reward than a model."""
    return "" if "/" in model or Path(model).is_dir() else did_you_mean(model, _BUILT_IN)


def _model_and_label(name: str) -> tuple[str, str | None]:
    model, colon, label = name.rpartition(":")
    return (model, label) if colon and not Path(name).exists() and len(model) > 1 else (name, None)
