"""A sequence classifier as a reward for the whole completion."""

from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl_ext.data.chats import render, with_reply
from trl_ext.data.prompts import Prompt, prompt_text, with_prompt_text
from trl_ext.data.tokens import token_starts
from trl_ext.generation.texts import Completion
from trl_ext.rewards.scoring_models import Classifier
from trl_ext.rewards.texts import completion_text


class RewardModel:
    """Scores a whole completion with a sequence classifier that has its own tokenizer.

    Args:
        model: A model id, a folder, or a loaded sequence classifier.
        label: The output to read, by name or index. A model with one output needs none.
        probability: Give the label's probability instead of its logit.
        with_prompt: Whether the model reads the prompt too. A chat goes through the model's chat template, if it has
            one.
        tokenizer: If None, it is loaded from the model's id or folder.
        max_length: In the model's tokens; if None, its own limit. The prompt loses its end first, and the completion is
            cut only if it is too long alone.
        batch_size: Completions in one forward pass.
        **init_kwargs: For `from_pretrained`, such as `dtype`, when `model` is an id or a folder.
    """

    def __init__(
        self,
        model: str | PreTrainedModel,
        label: str | int | None = None,
        *,
        probability: bool = False,
        with_prompt: bool = True,
        tokenizer: PreTrainedTokenizerBase | None = None,
        max_length: int | None = None,
        batch_size: int = 16,
        **init_kwargs: Any,
    ) -> None:
        self._classifier = Classifier(model, label, tokenizer, max_length, batch_size, **init_kwargs)
        self._probability, self._with_prompt = probability, with_prompt
        self.__name__ = self._classifier.name

    def __call__(self, prompts: list[Prompt], completions: list[Completion], **_: Any) -> list[float]:
        encodings = [
            self._encode(prompt if self._with_prompt else "", completion_text(completion))
            for prompt, completion in zip(prompts, completions, strict=True)
        ]
        return (self._classifier.probabilities if self._probability else self._classifier.logits)(encodings)

    def _encode(self, prompt: Prompt, completion: str) -> dict[str, list[int]]:
        tokenizer, limit = self._classifier.tokenizer, self._classifier.max_length
        as_chat = not isinstance(prompt, str) and bool(tokenizer.chat_template)
        content = prompt_text(prompt)
        while True:
            text = self._render(prompt, content, completion, as_chat)
            excess = len(tokenizer(text, add_special_tokens=not as_chat, verbose=False)["input_ids"]) - limit
            if excess <= 0:
                return self._classifier.encode(text, add_special_tokens=not as_chat)
            if content:
                starts = token_starts(tokenizer, content)
                content = content[: starts[-excess]].rstrip() if excess < len(starts) else ""
            elif not isinstance(prompt, str) and len(prompt) > 1:
                prompt = prompt[1:]  # a long history: its oldest turn goes, and the question gets its room back
                content = prompt_text(prompt)
            else:
                return self._classifier.encode(text, add_special_tokens=not as_chat)

    def _render(self, prompt: Prompt, content: str, completion: str, as_chat: bool) -> str:
        if not isinstance(prompt, str):
            messages = with_reply(with_prompt_text(prompt, content), completion)
            if as_chat:
                return render(self._classifier.tokenizer, messages)
            content = "\n".join(message["content"] for message in messages[:-1] if message["content"])
            completion = messages[-1]["content"]
        is_spaced = not content or not completion or content[-1].isspace() or completion[0].isspace()
        return content + ("" if is_spaced else " ") + completion
