"""The options of `RerankTrainer`."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from trl_ext.errors import UsageError
from trl_ext.generation.decoding import Decoding, check_constraints
from trl_ext.options.fields import option
from trl_ext.options.rules import Reasons, Rule, Rules, refuse_unsupported
from trl_ext.options.text import OF_PROMPTS, TextOptions
from trl_ext.slateq.config import UNSUPPORTED


@dataclass
class RerankConfig(TextOptions):
    """`TrainingArguments` for `RerankTrainer`. A training batch counts rows, each with all its candidates."""

    # Other defaults than Trainer's
    learning_rate: float = option(1e-2, "Peak learning rate of the head.", low=0)
    num_train_epochs: float = option(20, "Passes over the samples, which are drawn once.", above=0)
    per_device_train_batch_size: int = option(64, "Rows in a batch, on each rank.", low=1)
    per_device_eval_batch_size: int = option(32, "Prompts that are sampled from at once.", low=1)
    max_grad_norm: float = option(10.0, "Clip the gradient to this norm; 0 turns clipping off.", low=0)

    # Candidates
    num_generations: int = option(8, "Candidates for each prompt or turn.", low=2)
    max_completion_length: int | None = option(128, "The most tokens of a candidate.", low=1)
    temperature: float = option(0.7, "Sampling temperature of the candidates.", above=0)
    top_k: int = option(50, "Top-k of the candidates; 0 is off.", low=0)
    top_p: float = option(1.0, "Top-p of the candidates.", above=0, high=1)
    generation_kwargs: dict[str, Any] | str | None = option(
        None, "Limits on the candidates' tokens, such as min_new_tokens, no_repeat_ngram_size or stop_strings."
    )
    chat_template_kwargs: dict[str, Any] | str | None = option(None, "For the tokenizer's chat template.")
    model_init_kwargs: dict[str, Any] | str | None = option(None, "For `from_pretrained`, such as `revision`.")
    reward_weights: list[float] | None = option(None, "A weight for each reward. By default, 1.")

    # The head
    hidden_size: int = option(64, "Width of the head.", low=1)
    head_penalty: float = option(20.0, "Pull of the head's weights to zero. More samples outweigh it.", low=0)

    # Episodes
    target: str = option("q_learning", "`myopic` leaves later turns out of Q.", choices=("q_learning", "myopic"))
    gamma: float = option(1.0, "The discount for each turn.", low=0, high=1)
    max_turns: int = option(20, "The most turns of an episode.", low=1)
    keep_history: bool = option(True, "Whether the policy reads the whole episode, or only the latest observation.")

    trust_remote_code: ClassVar[bool] = False  # a saved ranker is rebuilt from transformers' own classes
    UNSUPPORTED: ClassVar[Reasons] = {
        **UNSUPPORTED,
        "the model is frozen": ("activation_checkpointing", "gradient_checkpointing"),
    }
    IDLE_ERRORS: ClassVar[Rules] = [Rule('target="q_learning"', lambda c: c.target == "q_learning", ("gamma",))]
    OF_EPISODES: ClassVar = ("target", "gamma", "max_turns", "keep_history")

    def __post_init__(self) -> None:
        refuse_unsupported(self)
        if self.top_k == 1:
            raise UsageError(
                "top_k=1 makes all candidates the same, so there is nothing to choose. Raise it.", option="top_k"
            )
        self.activation_checkpointing = False
        super().__post_init__()
        check_constraints(self.generation_kwargs, "generation_kwargs")

    @property
    def discount(self) -> float:
        return 0.0 if self.target == "myopic" else self.gamma

    @property
    def sampling(self) -> Decoding:
        limits: Any = self.generation_kwargs or {}
        settings = {"max_new_tokens": self.max_completion_length, "constraints": limits, "num_beams": 1}
        return replace(self.eval_decoding, temperature=self.temperature, top_k=self.top_k, top_p=self.top_p, **settings)

    @property
    def usage(self) -> dict[str, Any]:
        """The options under which prediction gives the candidates of training."""
        of_sampling = ("temperature", "top_k", "top_p", "generation_kwargs")
        own = {name: getattr(self, name) for name in (*OF_PROMPTS, "max_completion_length", "seed")}
        if self.truncation == "drop":  # every prompt gets its output
            own["truncation"] = "right"
        return own | {f"eval_{name}": getattr(self, name) for name in of_sampling}
