"""Probe rewards before paying for training on them.

On a few of your rows, this scores the reference, the model's output, an empty text, a repeated sentence, a copy of the
document's start and another row's summary. It warns when a degenerate text scores as well as the reference.
It takes the flags, the defaults and the --config file of `trl-ext summarize`. For prompts that are no documents, add
--prompt_template '{prompt}'.
"""

import sys
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase, TrainerState

from trl_ext.errors import UsageError
from trl_ext.models.decoding import Decoding
from trl_ext.models.sampling import sample
from trl_ext.ppo import PPOConfig
from trl_ext.ppo.inputs import build_rewards
from trl_ext.rewards.probe import probe_rewards
from trl_ext.rewards.rouge import as_references
from trl_ext.rewards.texts import Answer
from trl_ext.scripts.data_options import ProbeData
from trl_ext.scripts.model_options import MetricOptions, ModelOptions, RewardOptions
from trl_ext.scripts.parsing import parse_options
from trl_ext.scripts.report import print_table
from trl_ext.scripts.text_run import RUN_DEFAULTS, SUMMARY_DEFAULTS, summary_template
from trl_ext.training.options import option
from trl_ext.training.text_inputs import build_prompt_encoder, load_model_and_tokenizer


@dataclass
class CheckOptions:
    """The probe."""

    strict: bool = option(False, "Exit with status 1 if there is a warning.")


def main() -> None:
    check, data, model, rewards, _, args = parse_options(
        (CheckOptions, ProbeData, ModelOptions, RewardOptions, MetricOptions, PPOConfig),
        {"model_name_or_path": RUN_DEFAULTS["model_name_or_path"], **SUMMARY_DEFAULTS},
        description=__doc__,
        adapt_defaults=summary_template,
    )
    model.apply_to(args)
    tokenizer = model.tokenizer(args.trust_remote_code)
    table, reference_column = data.load(has_chat_template=bool(tokenizer.chat_template))
    reward_set = build_rewards(rewards.load(reference_column or data.summary_column), None, args)
    rows = table.to_list()
    outputs = _greedy_outputs(model.model_name_or_path, tokenizer, rows, args)
    references = [as_references(row[reference_column])[0] for row in rows] if reference_column else None
    try:
        probe = probe_rewards(reward_set, rows, references, outputs, tokenizer, trainer_state=TrainerState())
    finally:
        reward_set.close()
    kinds = next(iter(probe.scores.values()))
    lines = [[kind, *(scores[kind] for scores in probe.scores.values())] for kind in kinds]
    print_table(f"Mean reward on {len(rows)} rows", ["text", *probe.scores], lines)
    for warning in probe.warnings:
        print(f"warning: {warning}")
    if not probe.warnings:
        print("Passed: every degenerate text scores below the good one.")
    elif check.strict:
        sys.exit(1)


def _greedy_outputs(
    name: str, tokenizer: PreTrainedTokenizerBase, rows: list[dict[str, Any]], args: PPOConfig
) -> list[str]:
    policy, _ = load_model_and_tokenizer(name, tokenizer, None, args)
    if tokenizer.eos_token_id is None:
        raise UsageError(f"The tokenizer of {name} has no EOS token, so its outputs would never end. Pass another.")
    prompt_ids = build_prompt_encoder(args, policy, tokenizer).encode([row["prompt"] for row in rows])
    declared = policy.generation_config.eos_token_id
    decoding = Decoding(
        max_new_tokens=args.max_completion_length,
        stop_ids=[tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [])],
        pad_id=tokenizer.pad_token_id,
        temperature=0.0,
    )
    no_randomness = torch.zeros(len(rows), decoding.max_new_tokens, device=args.device)
    samples = sample(policy.to(args.device).eval(), prompt_ids, decoding, no_randomness)
    return [Answer(tokenizer, *pair).text for pair in zip(prompt_ids, samples.completion_ids, strict=True)]
