"""A recipe's model, rewards and metrics, from flags."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar

from peft import PeftConfig
from transformers import PreTrainedConfig, PreTrainedTokenizerBase
from trl import ModelConfig, get_peft_config, get_quantization_config

from trl_ext.errors import UsageError, about_option, warn_once
from trl_ext.evaluation.examiner import Examiner
from trl_ext.models.loading import base_model_name, load_config, load_tokenizer
from trl_ext.options.fields import changed_options, check_options, option
from trl_ext.options.rules import Rule, Rules, refuse_idle, refuse_if_set, warn_of_idle
from trl_ext.rewards.named import FORMS, RewardLoader, is_content, is_reward_model
from trl_ext.rewards.reference_free import NLI_MODEL, EntailmentInstructor
from trl_ext.rewards.rouge import JUNK_PENALTY
from trl_ext.rewards.summaries import SUPPORT_WEIGHT
from trl_ext.rewards.texts import RewardFunction
from trl_ext.scripts.judge_options import REMOTE_OPTIONS, RemoteJudgeOptions
from trl_ext.slateq.model.ranker import holds_ranker
from trl_ext.slateq.replies.reward import RankerReward

_OF_LORA = tuple(spec.name for spec in fields(ModelConfig) if "lora" in spec.name or spec.name == "use_dora")


@dataclass
class ModelOptions(ModelConfig):
    """The model: a Hub id, or a folder. An adapter there goes on training."""

    dtype: str | None = option(
        None,
        "The weights' type. By default float32; under an adapter and bf16, weights stored in bfloat16 stay so.",
        choices=("auto", "bfloat16", "float16", "float32"),
    )

    IDLE_ERRORS: ClassVar[Rules] = [Rule("use_peft", lambda c: c.use_peft, _OF_LORA)]
    IDLE_WARNINGS: ClassVar[Rules] = [
        Rule("load_in_4bit", lambda c: c.load_in_4bit, ("bnb_4bit_", "use_bnb_nested_quant"))
    ]

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse_idle(self)
        warn_of_idle(self)
        if self.use_peft and base_model_name(self.model_name_or_path) != self.model_name_or_path:
            self.use_peft: bool = False  # it has an adapter, which goes on training
            refuse_if_set(self, _OF_LORA, f"on {self.model_name_or_path}, which is an adapter already")

    @about_option("model_name_or_path")
    def tokenizer(self, trust_remote_code: bool) -> PreTrainedTokenizerBase:
        """The model's tokenizer."""
        hub_options = {"revision": self.model_revision, "trust_remote_code": trust_remote_code}
        load_config(self.model_name_or_path, **hub_options)  # it names a wrong path more plainly than the tokenizer
        return load_tokenizer(self.model_name_or_path, **hub_options)

    def apply_to(self, args: Any) -> None:
        """Add these options to `args.model_init_kwargs`, where it lacks them."""
        given = {
            "dtype": self.dtype,
            # TRL's default differs by release, and a resumed run would take that for a change of model.
            "revision": self.model_revision if "model_revision" in changed_options(self) else None,
            "attn_implementation": self.attn_implementation,
            "quantization_config": get_quantization_config(self),
        }
        chosen = {name: value for name, value in given.items() if value is not None}
        args.model_init_kwargs = chosen | (args.model_init_kwargs or {})

    def peft_config(self, trust_remote_code: bool) -> PeftConfig | None:
        """The adapter that `use_peft` asks for, or None."""
        config = get_peft_config(self)
        if config and is_encoder_decoder(vars(self) | {"trust_remote_code": trust_remote_code}):
            config.task_type = "SEQ_2_SEQ_LM"
        return config


@about_option("model_name_or_path")
def model_config(options: dict[str, Any]) -> PreTrainedConfig:
    """Of the model that a recipe's options name."""
    revision, is_trusted = options.get("model_revision"), bool(options.get("trust_remote_code"))
    return load_config(options["model_name_or_path"], revision=revision, trust_remote_code=is_trusted)


def is_encoder_decoder(options: dict[str, Any]) -> bool:
    return bool(model_config(options).is_encoder_decoder)


def trains_adapter(options: dict[str, Any]) -> bool:
    name = options["model_name_or_path"]
    return bool(options.get("use_peft")) or base_model_name(name) != name


class _LoaderWithRankers(RewardLoader):
    def load(self, name: str) -> RewardFunction:
        kind, _, folder = name.partition(":")
        if kind == "ranker" or (("/" in name or Path(name).is_dir()) and holds_ranker(name)):
            if self.max_length or self.dtype not in (None, "float32"):
                warn_once("--reward_max_length and --reward_dtype do not reach a ranker.")
            return RankerReward(folder if kind == "ranker" else name)
        return super().load(name)


def _has_kind(options: "RewardOptions", *kinds: str) -> bool:
    return any(name.partition(":")[0] in kinds for name in options.reward_funcs)


def _reads_up_to_a_length(options: "RewardOptions") -> bool:
    has_model = any(is_reward_model(name.rpartition(":")[0] or name) for name in options.reward_funcs)
    return has_model or _has_kind(options, "judge", "classifier", "process", "prefix")


def _loads_a_model(options: "RewardOptions") -> bool:
    return _reads_up_to_a_length(options) or _has_kind(options, "entailment", "support")


@dataclass
class RewardOptions(RemoteJudgeOptions):
    """Rewards."""

    reward_funcs: list[str] = option(["rouge1"], f"One or more of: {FORMS}.")
    support_weight: float = option(SUPPORT_WEIGHT, "The most that the reward support pays for a text.", above=0)
    judge_rubric: str | None = option(
        None, "For judge:MODEL, a yes/no question about each sentence. For remote:MODEL, what makes a high score."
    )
    reward_max_length: int | None = option(
        None, "The most tokens that a reward model, classifier or judge reads.", low=8
    )
    junk_penalty: float = option(
        JUNK_PENALTY, "What a ROUGE reward charges for each word of a loop, mark of filler, or invented term.", low=0
    )
    allow_new_names: bool = option(
        False, "Do not charge for, or report, names and numbers that neither the prompt nor the reference has."
    )
    reward_dtype: str | None = option(
        None,
        "The weights of reward models. By default float32; for support, bfloat16 where the hardware has it.",
        choices=("float32", "bfloat16", "float16"),
    )

    IDLE_ERRORS: ClassVar[Rules] = [
        Rule("a judge:MODEL or remote:MODEL reward", lambda c: _has_kind(c, "judge", "remote"), ("judge_rubric",)),
        Rule("a remote:MODEL reward", lambda c: _has_kind(c, "remote"), REMOTE_OPTIONS),
        Rule(
            "a ROUGE or coverage reward",
            lambda c: any(map(is_content, c.reward_funcs)),
            ("junk_penalty", "allow_new_names"),
        ),
        Rule("a support reward", lambda c: _has_kind(c, "support"), ("support_weight",)),
    ]
    IDLE_WARNINGS: ClassVar[Rules] = [
        Rule("a reward model, classifier or local judge", _reads_up_to_a_length, ("reward_max_length",)),
        Rule("a reward that loads a model", _loads_a_model, ("reward_dtype",)),
    ]

    def __post_init__(self) -> None:
        check_options(self)
        if not (self.reward_funcs or self._has_other_rewards):
            raise UsageError(
                f"There is no reward. Pass --reward_funcs with one or more of: {FORMS}.", option="reward_funcs"
            )
        refuse_idle(self)
        warn_of_idle(self)
        if _has_kind(self, "remote") and not (self.judge_rubric or self.judge_rubric_column):
            raise UsageError(
                "remote:MODEL needs to be told what makes a high score. Pass --judge_rubric, or --judge_rubric_column.",
                option="judge_rubric",
            )

    @property
    def _has_other_rewards(self) -> bool:
        return False

    def loader(self, reference_column: str | None, trust_remote_code: bool = False) -> RewardLoader:
        return _LoaderWithRankers(
            reference_column=reference_column,
            rubric=self.judge_rubric,
            max_length=self.reward_max_length,
            dtype=self.reward_dtype,
            support_weight=self.support_weight,
            junk_penalty=self.junk_penalty,
            allow_new_names=self.allow_new_names,
            remote=self.remote_arguments(),
            trust_remote_code=trust_remote_code,
        )

    @about_option("reward_funcs")
    def load(self, reference_column: str | None, trust_remote_code: bool = False) -> list[RewardFunction]:
        """The functions that `reward_funcs` names."""
        return [self.loader(reference_column, trust_remote_code).load(name) for name in self.reward_funcs]


@dataclass
class ExaminerOptions:
    """Further metrics for evaluation."""

    metrics: list[str] = option([], "Your own, as file.py:name or module.name.")
    faithfulness_model: str | None = option(
        None, f"Report faithfulness, judged by this NLI model; alone, by {NLI_MODEL}.", nargs="?", const=NLI_MODEL
    )

    def examiner(
        self, reference_column: str | None, trust_remote_code: bool = False, document_column: str | None = None
    ) -> Examiner:
        """The `Examiner` with these metrics."""
        loader = _LoaderWithRankers(
            reference_column=reference_column or "summary", junk_penalty=0, trust_remote_code=trust_remote_code
        )
        name = self.faithfulness_model
        with about_option("faithfulness_model"):
            faithfulness = EntailmentInstructor(name, trust_remote_code=trust_remote_code) if name else None
        if any(name.startswith("remote:") for name in self.metrics):
            raise UsageError(
                "--metrics has no rubric for remote:MODEL. Build the judge in a file, and pass file.py:name.",
                option="metrics",
            )
        with about_option("metrics"):
            metrics = [loader.load(name) for name in self.metrics]
        return Examiner(
            reference_column, document_column=document_column, faithfulness_model=faithfulness, metrics=metrics
        )


@dataclass
class MetricOptions(ExaminerOptions):
    """Further metrics for evaluation. `metric_for_best_model` may name one."""
