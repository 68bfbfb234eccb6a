"""Probe rewards before paying for training on them.

On a few of your rows, this scores the reference and the model's output beside degenerate texts: filler, loops, run-on
sentences, fragments, stopping at once, and copies. It warns when the weighted total pays one of those as well as the
reference, when the references do not earn the top score, and when most of the text is too long for the model to read.
It takes the model, data and reward flags of `trl-ext summarize`, and its --config file. For prompts that are no
documents, add --prompt_template '{prompt}'.
"""

import sys
from contextlib import closing
from dataclasses import dataclass

from trl_ext.evaluation.report import Table
from trl_ext.options.fields import option, option_names
from trl_ext.ppo import PPOConfig
from trl_ext.ppo.inputs import build_rewards
from trl_ext.rewards.probe import probe_rewards
from trl_ext.rewards.rouge import as_references
from trl_ext.scripts import trained
from trl_ext.scripts.data_options import ProbeData
from trl_ext.scripts.model_options import MetricOptions, ModelOptions, RewardOptions
from trl_ext.scripts.parsing import parse_options
from trl_ext.scripts.text_run import RUN_DEFAULTS, SUMMARY_DEFAULTS, SUMMARY_REWARDS, summary_template
from trl_ext.training.evaluator import load_evaluator

_ROWS = "The probed rows"
_MOST_PERCENT_CUT = 50


@dataclass
class CheckOptions:
    """The probe."""

    strict: bool = option(False, "Exit with status 1 if there is a warning.")


OPTIONS = (CheckOptions, ProbeData, ModelOptions, RewardOptions, MetricOptions, PPOConfig)
DEFAULTS = {"model_name_or_path": RUN_DEFAULTS["model_name_or_path"], **SUMMARY_DEFAULTS, **SUMMARY_REWARDS}
TRAINING_ONLY = (trained.TRAINING_ONLY | option_names(MetricOptions)) - {
    *option_names(RewardOptions),
    *("reward_weights", "reward_manager", "reward_workers", "reward_timeout", "reward_on_error"),
    *("overlong_buffer_length", "overlong_penalty_factor", "step_unit", "step_separator"),
}


def main() -> None:
    check, data, model, rewards, _, args = parse_options(
        OPTIONS, DEFAULTS, description=__doc__, adapt_defaults=summary_template, training_only=TRAINING_ONLY
    )
    model.apply_to(args)
    tokenizer = model.tokenizer(args.trust_remote_code)
    table, reference_column = data.load(has_chat_template=bool(tokenizer.chat_template))
    functions = rewards.load(reference_column, args.trust_remote_code)
    reward_set = build_rewards(functions, None, args, has_environment=False)
    if args.truncation == "drop":  # each row needs its output
        args.truncation = "right"
    evaluator = load_evaluator(model.model_name_or_path, tokenizer, args)
    outputs, encoder = list(evaluator.predict(table, _ROWS)), evaluator.encoder
    rows = table.to_list()
    references = [as_references(row[reference_column])[0] for row in rows] if reference_column else None
    with closing(reward_set):
        probe = probe_rewards(reward_set, rows, references, outputs, tokenizer)
    kinds = next(iter(probe.scores.values()))
    lines = [[kind, *(scores[kind] for scores in probe.scores.values())] for kind in kinds]
    print(Table(f"Mean reward on {len(rows)} rows", ["text", *probe.scores], lines))
    warnings, cut = list(probe.warnings), encoder.percent_cut(encoder.lengths(table, _ROWS))
    unread = f"About {cut}% of these rows' text is cut, to fit in {encoder.max_length} tokens."
    if cut > _MOST_PERCENT_CUT:
        warnings.append(
            f"{unread} The model cannot learn from what it never reads. Raise --max_prompt_length if the model has "
            "room, or split the texts."
        )
    elif cut:
        print(unread)
    for warning in warnings:
        print(f"warning: {warning}")
    if not warnings:
        print("Passed: every degenerate text scores below the good one.")
    elif check.strict:
        sys.exit(1)
