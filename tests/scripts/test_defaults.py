"""The defaults that a recipe takes from its other options, and from the data."""

import logging
from types import SimpleNamespace

import pytest
from datasets import Dataset

from tests import tiny
from tests.scripts.recipes import call, inputs, report
from trl_ext.scripts.estimator_defaults import estimator_defaults, supervision_defaults
from trl_ext.scripts.lengths import fit_length


@pytest.mark.parametrize(
    ("options", "estimator", "keeps_mask"),
    [
        ({"top_k": 50, "critic_model_name_or_path": None}, "sentence_rloo", True),
        ({"top_k": 50, "use_vllm": True}, "sentence_rloo", False),
        ({"top_k": 0, "num_generations": 1}, "gae", False),
        ({"lam": 0}, "gae", False),
        ({"critic_model_name_or_path": "gpt2"}, "gae", False),
    ],
)
def test_a_group_is_the_baseline_unless_the_options_need_a_critic(options, estimator, keeps_mask):
    assert estimator_defaults(options) == {"adv_estimator": estimator, "keep_sampling_mask": keeps_mask}


@pytest.mark.parametrize(
    ("is_trained", "rewards", "weight"),
    [(False, None, 0.1), (False, ["entailment", "rougeL"], 0.1), (False, ["entailment"], 0), (True, ["rouge1"], 0)],
)
def test_references_are_imitated_under_rouge_unless_the_model_comes_from_a_run(tmp_path, is_trained, rewards, weight):
    (tmp_path / ("training_config.json" if is_trained else "config.json")).write_text("{}")
    assert supervision_defaults({"model_name_or_path": str(tmp_path), "reward_funcs": rewards}) == {"sft_coef": weight}


@pytest.mark.parametrize(
    ("words", "given", "limit", "share"),
    [
        ([3] * 20, None, 48, "0%"),
        ([63] * 19 + [200], None, 64, "5%"),  # 63 words and the stop token
        ([64] * 20, None, 80, "0%"),
        ([10, 400] * 10, None, 256, "50%"),
        ([10, 400] * 10, 8, 8, "100%"),
    ],
)
def test_the_limit_fits_nine_references_in_ten(caplog, words, given, limit, share):
    args = SimpleNamespace(max_completion_length=given)
    rows = Dataset.from_dict({"notes": [["cat " * count, "dog"] for count in words]})
    with caplog.at_level(logging.INFO, "trl_ext"):
        fit_length(args, rows, "notes", tiny.tokenizer())
    assert args.max_completion_length == limit and f"is {limit}; {share} of the references" in caplog.text


@pytest.mark.slow
def test_a_run_stores_the_defaults_that_it_took_and_a_resumed_one_keeps_its_own(tmp_path):
    flags = [*inputs(tmp_path), "--max_steps", 2, "--save_steps", 1, "--bf16", "false", "--report_to", "none"]
    names = ("adv_estimator", "keep_sampling_mask", "max_completion_length", "temperature", "sft_coef")

    def chosen(folder, *more):
        call("recipes/summarize_ppo.py", *flags, "--eval_strategy", "no", "--output_dir", tmp_path / folder, *more)
        return [report(tmp_path / folder)["config"][name] for name in names]

    assert chosen("new") == ["sentence_rloo", True, 48, 0.5, 0.1]
    old = ["--adv_estimator", "gae", "--keep_sampling_mask", "false", "--max_completion_length", 5, "--temperature", 1]
    own = chosen("old", *old, "--sft_coef", 0)
    resumed = chosen("rest", "--resume_from_checkpoint", tmp_path / "old" / "checkpoint-1")
    assert resumed == own == ["gae", False, 5, 1, 0]
