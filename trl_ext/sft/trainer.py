"""Supervised training on reference texts, with the prompts that PPO will later use."""

import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from datasets import Dataset
from peft import PeftConfig, get_peft_model
from torch import Tensor, nn
from transformers import DataCollatorForSeq2Seq, PreTrainedTokenizerBase, set_seed

from trl_ext.data.files import with_row_numbers
from trl_ext.errors import as_usage_error
from trl_ext.evaluation.examiner import Examiner
from trl_ext.generation.collector import Collector
from trl_ext.generation.generator import Generator, target_ids
from trl_ext.generation.inputs import build_prompt_encoder, load_model_and_tokenizer
from trl_ext.models.head import selecting_states
from trl_ext.models.loading import Policy, disable_dropout
from trl_ext.models.positions import decoder_start
from trl_ext.models.scoring import causal_mask_and_positions
from trl_ext.options.defaults import intervals
from trl_ext.options.fields import option, overridden
from trl_ext.options.text import TextOptions
from trl_ext.rewards.rouge import as_references
from trl_ext.runs.resuming import keeps_bf16, resolve_defaults
from trl_ext.training.evaluator import Evaluator
from trl_ext.training.summarizing import as_prompts, document_defaults, fit_to_references, holds_documents
from trl_ext.training.text_trainer import TextTrainer

_NOT_LEARNED = -100


@dataclass
class WarmStartConfig(TextOptions):
    """Prompts, decoding and the run."""

    learning_rate: float = option(1e-4, "The initial learning rate.", low=0)
    num_train_epochs: float = option(1, "Passes over the rows.")
    per_device_eval_batch_size: int = option(32, "Rows that are completed at once.", low=1)
    max_completion_length: int | None = option(
        None, "The most tokens of an output; by default, from the references. A longer target is cut, unstopped.", low=1
    )
    disable_dropout: bool = option(False, "Turn dropout off. On a CPU, a step then takes a third less time.")
    model_init_kwargs: dict[str, Any] | str | None = option(None, "For `from_pretrained`, such as `dtype`.")
    chat_template_kwargs: dict[str, Any] | str | None = option(None, "For the tokenizer's chat template.")
    trust_remote_code: bool = option(False, "Run the code that a Hub model brings with it.")


class WarmStartTrainer(TextTrainer):
    """Supervised training, of both kinds of model: TRL's `SFTTrainer` crashes on T5, and mistrains BART.

    It learns the first reference of each row, in the column that `examiner` reads: by default, "summary".
    """

    method, main_metric = "SFT", "rouge1"
    watched = ("loss", "eval_rouge1", "eval_cut_off")

    def __init__(
        self,
        model: str | Policy,
        args: WarmStartConfig,
        train_dataset: Dataset,
        examiner: Examiner | None = None,
        eval_dataset: Dataset | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        peft_config: PeftConfig | None = None,
    ) -> None:
        examiner = examiner or Examiner("summary")
        set_seed(args.seed)
        in_bf16 = keeps_bf16(model, peft_config, args)
        policy, tokenizer = load_model_and_tokenizer(model, processing_class, None, args, in_bf16)
        of_documents = document_defaults(policy.config.is_encoder_decoder) if holds_documents(train_dataset) else {}
        args = resolve_defaults(args, intervals(args.given, eval_dataset is not None) | of_documents)
        train_dataset = as_prompts(train_dataset, "train_dataset", tokenizer)
        examiner.check(train_dataset, "train_dataset")
        fit_to_references(args, train_dataset, examiner.reference_column, tokenizer)
        self._prompt_encoder = build_prompt_encoder(args, policy, tokenizer)
        train_dataset = self._prompt_encoder.check(with_row_numbers(train_dataset), "train_dataset")
        args.note_prompts(train_dataset)
        if args.chat_template_kwargs and isinstance(train_dataset[0]["prompt"], str):
            warnings.warn("chat_template_kwargs: no effect without prompts that are chats.", stacklevel=2)
        if peft_config:
            with as_usage_error():
                policy = get_peft_model(policy, peft_config)
        if args.disable_dropout:
            disable_dropout(policy)
        self._pad = DataCollatorForSeq2Seq(tokenizer, label_pad_token_id=_NOT_LEARNED)
        args.remove_unused_columns = False
        super().__init__(
            model=policy,
            args=args,
            data_collator=self._collate,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=tokenizer,
        )
        self._loaded_from.append(model if isinstance(model, str) else None)
        self._generator = Generator(self.model, self._prompt_encoder, args, self.accelerator, self._placed_model)
        self._use_evaluator(Evaluator(Collector(self._generator), args, examiner), train_dataset, eval_dataset)

    def _collate(self, rows: list[dict[str, Any]]) -> dict[str, Tensor]:
        features = []
        for row, prompt in zip(rows, self._prompt_encoder.encode_rows(rows), strict=True):
            text = as_references(row[self.examiner.reference_column or ""])[0]
            target = target_ids(self._generator, row, text)[: self.args.max_completion_length]
            if self.model.config.is_encoder_decoder:
                features.append({"input_ids": prompt, "labels": target})
            else:
                features.append({"input_ids": prompt + target, "labels": [_NOT_LEARNED] * len(prompt) + target})
        with overridden(self.processing_class, padding_side="right"):  # left padding would shift the positions
            batch = dict(self._pad(features))
        if self.model.config.is_encoder_decoder:  # it learns to go on from the start that it will be given
            labels = batch["labels"]
            start = labels.new_tensor(decoder_start(self.model)).repeat(len(labels), 1)
            read = labels[:, :-1].masked_fill(labels[:, :-1] == _NOT_LEARNED, self.processing_class.pad_token_id)
            batch["decoder_input_ids"] = torch.cat([start, read], dim=1)
            batch["labels"] = nn.functional.pad(labels, (start.shape[1] - 1, 0), value=_NOT_LEARNED)
            return batch
        return batch | causal_mask_and_positions(self.model, batch["attention_mask"])

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        self._learn_on_batch(inputs)
        with ExitStack() as hooks:
            if self.model.config.is_encoder_decoder:  # padding is often most of the targets, and needs no logits
                is_learned = inputs["labels"] != _NOT_LEARNED
                hooks.enter_context(selecting_states(self.model, is_learned, []))
                inputs = inputs | {"labels": inputs["labels"][is_learned][None]}
            return self._require_finite(super().compute_loss(model, inputs, *args, **kwargs))
