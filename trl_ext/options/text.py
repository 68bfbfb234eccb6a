"""Options of the trainers that write text: how prompts are built, and how evaluation decodes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from datasets import Dataset

from trl_ext.data.templates import split_template
from trl_ext.errors import UsageError
from trl_ext.generation.decoding import STOPS, Decoding, check_constraints
from trl_ext.options.fields import option
from trl_ext.options.rules import Rule, Rules, refuse_idle
from trl_ext.options.run import RunOptions

OF_PROMPTS = ("prompt_template", "system_prompt", "chat_template_kwargs", "max_prompt_length", "truncation")


@dataclass
class TextOptions(RunOptions):
    """Prompts and evaluation."""

    max_prompt_length: int | None = option(
        None, "The most tokens of a prompt, template included. By default, what the model has room for.", low=1
    )
    truncation: str = option(
        "error",
        "What happens to a longer prompt: an error, its content loses its left, right or middle, or its row is "
        "dropped. The template is never cut.",
        choices=("error", "left", "right", "middle", "drop"),
    )
    prompt_template: str | None = option(
        None,
        "Text around each prompt, or around a chat's last user message, with {prompt} or {document} for it. Any other "
        "column's name in braces is filled in too.",
    )
    system_prompt: str | None = option(None, "A system message for chats; for plain prompts, a first paragraph.")

    eval_temperature: float = option(0.0, "Sampling temperature in evaluation; 0 is greedy.", low=0)
    eval_top_k: int = option(0, "Top-k in evaluation; 0 is off.", low=0)
    eval_top_p: float = option(1.0, "Top-p in evaluation.", above=0, high=1)
    eval_num_beams: int = option(1, "Beams in evaluation.", low=1)
    eval_max_completion_length: int | None = option(
        None, "The most new tokens in evaluation. By default, max_completion_length.", low=1
    )
    eval_generation_kwargs: dict[str, Any] | str | None = option(
        None, "Limits on tokens in evaluation, such as min_new_tokens, no_repeat_ngram_size or stop_strings."
    )

    IDLE_ERRORS: ClassVar[Rules] = [
        Rule("eval_temperature above 0", lambda c: c.eval_temperature, ("eval_top_k", "eval_top_p"))
    ]

    def note_prompts(self, rows: Any) -> None:
        """A Python caller has no flag that says whether a model with a chat template is prompted through it."""
        if isinstance(rows, Dataset | list) and len(rows) and (prompt := rows[0].get("prompt")):
            self.of_the_data["use_chat_template"] = not isinstance(prompt, str)

    def __post_init__(self) -> None:
        super().__post_init__()
        split_template(self.prompt_template)
        check_constraints(self.eval_generation_kwargs, "eval_generation_kwargs")
        if self.eval_num_beams > 1 and self.eval_temperature:
            raise UsageError(
                "eval_num_beams searches and eval_temperature samples. Set one of them.", option="eval_num_beams"
            )
        refuse_idle(self)

    @property
    def eval_decoding(self) -> Decoding:
        """It stops where training does, unless it is told otherwise."""
        length, constraints = evaluation_limits(vars(self))
        return Decoding(
            max_new_tokens=length,
            temperature=self.eval_temperature,
            top_k=self.eval_top_k,
            top_p=self.eval_top_p,
            num_beams=self.eval_num_beams,
            constraints=constraints,
        )


def evaluation_limits(options: Mapping[str, Any]) -> tuple[int, dict[str, Any]]:
    """The most new tokens, and the constraints."""
    length = options.get("eval_max_completion_length") or options["max_completion_length"]
    return length, stops_in(options.get("generation_kwargs")) | (options.get("eval_generation_kwargs") or {})


def stops_in(generation_kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    return {name: value for name, value in (generation_kwargs or {}).items() if name in STOPS}
