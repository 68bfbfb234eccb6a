"""A model that writes and is scored just as in training, with nothing to learn."""

from collections.abc import Iterator
from typing import Any

from datasets import Dataset
from transformers import PreTrainedTokenizerBase, PrinterCallback, ProgressCallback
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id

from trl_ext.errors import UsageError
from trl_ext.evaluation.examiner import Examiner
from trl_ext.models.loading import Policy
from trl_ext.training.examined import ExaminedTrainer
from trl_ext.training.text_inputs import build_prompt_encoder, load_model_and_tokenizer

_BATCHES_SORTED_TOGETHER = 16


def stop_ids(policy: Policy, tokenizer: PreTrainedTokenizerBase, is_chat: bool) -> list[int]:
    """The tokens that end an output, as TRL finds them for PPO. The first is the one to learn."""
    if tokenizer.eos_token_id is None:
        raise UsageError("The tokenizer has no EOS token, so an output could never end. Give it one.")
    end_of_turn = get_chat_template_end_of_turn_token_id(tokenizer) if is_chat else None
    declared = policy.generation_config.eos_token_id
    tokens = (end_of_turn, tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared]))
    return [token for token in dict.fromkeys(tokens) if token is not None]


class Writer(ExaminedTrainer):
    """It goes through the trainers' own evaluation, so that its outputs are those of a run's report."""

    def __init__(
        self, model: str, args: Any, rows: Dataset, tokenizer: PreTrainedTokenizerBase, examiner: Examiner | None = None
    ) -> None:
        """`rows` show whether the prompts are chats."""
        policy, tokenizer = load_model_and_tokenizer(model, tokenizer, None, args)
        self.examiner, self._prompt_encoder = examiner or Examiner(), build_prompt_encoder(args, policy, tokenizer)
        is_chat = bool(tokenizer.chat_template) and not isinstance(rows[0]["prompt"], str)
        self._stop_ids = stop_ids(policy, tokenizer, is_chat)
        super().__init__(model=policy, args=args, processing_class=tokenizer)
        for printer in (PrinterCallback, ProgressCallback):
            self.remove_callback(printer)

    def write(self, rows: Dataset, name: str) -> Iterator[str]:
        """The output for each row's "prompt", in order and as it is ready. Messages call the rows `name`."""
        rows, decoding = self._checked(rows, name), self._eval_decoding()
        size = _BATCHES_SORTED_TOGETHER * self.args.per_device_eval_batch_size
        for start in range(0, len(rows), size):
            places = list(range(start, min(start + size, len(rows))))
            for record in self._examine_rows([rows[place] for place in places], places, decoding):
                yield record["prediction"]
