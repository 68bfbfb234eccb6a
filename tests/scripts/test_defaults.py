"""The defaults that a recipe takes from its other options, and from the data."""

import logging
from dataclasses import dataclass

import pytest
from datasets import Dataset
from safetensors.torch import load_file
from transformers import LlamaConfig

from tests import tiny
from tests.rewards.test_summaries import NoMoon
from tests.scripts.recipes import QUICK, call, inputs, report
from trl_ext import PPOConfig, PPOTrainer
from trl_ext.errors import UsageError
from trl_ext.ppo.defaults import Job, ppo_defaults
from trl_ext.rewards import RougeInstructor, SupportInstructor
from trl_ext.scripts.estimator_defaults import estimator_defaults, job_defaults, supervision_defaults
from trl_ext.training.summarizing import fit_to_references


@pytest.mark.parametrize(
    ("options", "keeps_mask"),
    [({"top_k": 50}, True), ({"top_k": 50, "use_vllm": True}, False), ({"lam": 0, "num_generations": 1}, False)],
)
def test_no_option_switches_the_estimator(options, keeps_mask):
    assert estimator_defaults(options).items() >= {"adv_estimator": "gae", "keep_sampling_mask": keeps_mask}.items()


@pytest.mark.parametrize(("rewards", "steps"), [(["entailment", "rougeL"], None), (["entailment"], 0)])
def test_a_copied_recipe_leaves_its_supervised_stage_to_the_data_under_rouge(rewards, steps):
    assert supervision_defaults({"reward_funcs": rewards}) == {"sft_steps": steps}


@pytest.mark.parametrize(("rows", "steps"), [(40, 40), (1600, 100), (40_000, 1000)])
def test_a_summarizers_ppo_writes_a_completion_for_each_row_within_bounds(tmp_path, rows, steps):
    config, data = PPOConfig(str(tmp_path), bf16=False), tiny.prompts(rows)
    PPOTrainer(tiny.model(), RougeInstructor(), config, data, processing_class=tiny.tokenizer())
    assert (config.max_steps, config.generation_batch_size, config.sft_steps) == (steps, 32, min(rows // 4, 2000))


@pytest.mark.filterwarnings("error:.*(no effect|both on)")
@pytest.mark.parametrize(
    ("given", "in_reward", "in_loss"),
    [
        ({}, False, 0.25),
        ({"kl_loss_coef": 0.5}, False, 0.5),
        ({"adv_estimator": "grpo"}, False, 0.25),
        ({"adv_estimator": "grpo", "scale_rewards": "none"}, False, 0.04),
        ({"beta": 0.1}, False, 0.1),
        ({"adv_estimator": "sentence_rloo"}, False, 0.04),
        ({"use_kl_loss": False}, False, False),
        ({"kl_coef": 0.1}, True, False),
    ],
)
def test_support_brings_kl_in_the_loss_unless_the_user_says_otherwise(tmp_path, given, in_reward, in_loss):
    config = PPOConfig(str(tmp_path), bf16=False, **given)
    rewards = [RougeInstructor(), SupportInstructor(NoMoon())]
    PPOTrainer(tiny.model(), rewards, config, tiny.prompts(), processing_class=tiny.tokenizer())
    assert (config.use_kl_in_reward, config.use_kl_loss and config.kl_loss_coef) == (in_reward, in_loss)


def test_scale_rewards_leaves_the_kl_weight_alone_where_it_has_no_effect(tmp_path):
    with pytest.warns(UserWarning, match="scale_rewards: no effect"):
        config = PPOConfig(str(tmp_path), bf16=False, scale_rewards="none")
    rewards = [RougeInstructor(), SupportInstructor(NoMoon())]
    PPOTrainer(tiny.model(), rewards, config, tiny.prompts(), processing_class=tiny.tokenizer())
    assert config.kl_loss_coef == 0.25


def test_a_recipe_anchors_support_alone(tmp_path):
    model = {"model_name_or_path": str(inputs(tmp_path)[1])}
    assert job_defaults(model | {"reward_funcs": ["content", "support:mine"]}, True)["use_kl_loss"]
    assert "use_kl_loss" not in job_defaults(model | {"reward_funcs": ["content"]}, True)


def test_a_wider_model_gets_a_lower_rate_and_an_adapter_ten_times_it():
    jobs = [Job(LlamaConfig(hidden_size=width), adapter) for width in (576, 4096) for adapter in (False, True)]
    assert [ppo_defaults(job, {})["learning_rate"] for job in jobs] == [3e-5, 3e-4, 5.6e-6, 5.6e-5]


def test_documents_alone_train_for_coverage_and_references_under_another_name_are_not_missed(tmp_path):
    flags = [*inputs(tmp_path)[:2], *QUICK, "--reward_funcs", "content", "--train_file", tmp_path / "own.jsonl"]
    rows = tiny.prompts(40).rename_columns({"prompt": "document", "summary": "abstract"}).add_column("id", range(40))
    rows.to_json(tmp_path / "own.jsonl")
    with pytest.raises(UsageError, match=r'no column "summary" .*--summary_column none'):
        call("recipes/summarize_ppo.py", *flags, "--output_dir", tmp_path / "refused")
    call("recipes/summarize_ppo.py", *flags, "--summary_column", "none", "--output_dir", tmp_path / "told")
    rows.remove_columns("abstract").to_json(tmp_path / "own.jsonl")
    call("recipes/summarize_ppo.py", *flags, "--output_dir", tmp_path / "bare")
    told, bare = report(tmp_path / "told"), report(tmp_path / "bare")
    assert bare["config"]["sft_steps"] == 0 and "rouge1" not in bare["after"] and "copied" in bare["after"]
    assert "rewards/coverage/mean" in (tmp_path / "bare" / "metrics.jsonl").read_text()
    assert told["after"]["length"] == bare["after"]["length"]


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
def test_the_limit_fits_nine_references_in_ten(tmp_path, caplog, words, given, limit, share):
    args = tiny.arguments(tmp_path, max_completion_length=given)
    rows = Dataset.from_dict({"notes": [["cat " * count, "dog"] for count in words]})
    with caplog.at_level(logging.INFO, "trl_ext"):
        fit_to_references(args, rows, "notes", tiny.tokenizer())
    assert args.max_completion_length == limit and f"is {limit}; {share} of the references" in caplog.text


@pytest.mark.slow
def test_a_run_stores_the_defaults_that_it_took_and_a_resumed_one_keeps_its_own(tmp_path):
    flags = [*inputs(tmp_path), "--max_steps", 2, "--save_steps", 1, "--bf16", "false", "--report_to", "none"]
    names = ("adv_estimator", "keep_sampling_mask", "max_completion_length", "temperature", "sft_coef")

    def chosen(folder, *more):
        call("recipes/summarize_ppo.py", *flags, "--eval_strategy", "no", "--output_dir", tmp_path / folder, *more)
        return [report(tmp_path / folder)["config"][name] for name in names]

    assert chosen("new") == ["gae", True, 48, 0.7, 0]
    old = ["--adv_estimator", "rloo", "--keep_sampling_mask", "false", "--max_completion_length", 5, "--temperature", 1]
    own = chosen("old", *old, "--sft_coef", 0.1)
    resumed = chosen("rest", "--resume_from_checkpoint", tmp_path / "old" / "checkpoint-1")
    assert resumed == own == ["rloo", False, 5, 1, 0.1]


def python_trainer(folder, rewards, rows, kind="t5", **options):
    config = PPOConfig(str(folder / "python"), bf16=False, **options)
    return PPOTrainer(str(folder / kind), rewards, config, rows.select(range(36)), rows.select(range(36, 40)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "kind", "column", "reward"),
    [
        ("summarize_ppo", "t5", "document", "rouge1"),
        ("summarize_ppo", "llama", "document", "rouge1"),
        ("rlhf_ppo", "t5", "prompt", "rouge1"),
        ("rlhf_ppo", "gpt2", "prompt", "tests.tiny.cat_share"),
    ],
)
def test_python_and_the_recipe_choose_and_print_the_same_and_learn_the_same_weights(
    tmp_path, capsys, recipe, kind, column, reward
):
    model, rows = inputs(tmp_path, kind, chat=kind == "llama")[:2], tiny.prompts(40)
    rows = rows.rename_column("prompt", column) if column != "prompt" else rows
    for name, part in (("train", range(36)), ("eval", range(36, 40))):
        rows.select(part).to_json(tmp_path / f"{name}.jsonl")
    data = ["--train_file", tmp_path / "train.jsonl", "--eval_file", tmp_path / "eval.jsonl", "--reward_funcs", reward]
    quick = ["--max_steps", 5, "--keep_model", "last", "--bf16", "false", "--report_to", "none"]
    call(f"recipes/{recipe}.py", *model, *data, *quick, "--output_dir", tmp_path / "recipe")
    assert "learning_rate=" in capsys.readouterr().out.partition("Chosen for the options that were not set")[2]

    rewards = RougeInstructor() if reward == "rouge1" else tiny.cat_share
    trainer = python_trainer(tmp_path, rewards, rows, kind, max_steps=5, keep_model="last")
    assert f"learning_rate={trainer.args.learning_rate}" in capsys.readouterr().out
    trainer.train()
    found, wanted = trainer.report(), report(tmp_path / "recipe")
    assert (found.verdict, found.before, found.after) == (wanted["verdict"], wanted["before"], wanted["after"])
    config = report(tmp_path / "python")["config"]
    differing = {name for name in config.keys() & wanted["config"].keys() if config[name] != wanted["config"][name]}
    assert differing <= {"output_dir", "model_init_kwargs"}
    ours, theirs, start = (load_file(tmp_path / each / "model.safetensors") for each in ("python", "recipe", kind))
    assert tiny.changed(start, ours) and not tiny.changed(ours, theirs)


def test_an_option_that_is_set_stands_even_at_the_plain_default(tmp_path):
    @dataclass
    class Mine(PPOConfig):
        temperature: float = 1.0

    config = Mine(str(tmp_path), use_kl_in_reward=False, num_train_epochs=3, save_steps=500, bf16=False)
    config.word_credit, config.sft_steps, config.sft_learning_rate = 0.0, 0, 0.5
    config.learning_rate = 0.5
    with pytest.warns(UserWarning, match="sft_learning_rate: no effect") as said:
        PPOTrainer(tiny.model(), RougeInstructor(), config, tiny.prompts(), processing_class=tiny.tokenizer())
    assert (config.temperature, config.use_kl_in_reward, config.learning_rate) == (1, False, 0.5)
    assert (config.max_steps, config.save_total_limit, config.adv_estimator) == (-1, None, "gae")
    assert sum("no effect" in str(each.message) for each in said) == 1


@pytest.mark.filterwarnings("error:.*no effect")
def test_no_warning_names_an_option_that_the_chosen_ones_make_work_or_that_was_not_set(tmp_path):
    inputs(tmp_path)
    assert python_trainer(tmp_path, tiny.cat_share, tiny.prompts(40), kl_coef=0.5).args.use_kl_in_reward
    assert python_trainer(tmp_path, tiny.cat_share, tiny.prompts(40), use_kl_in_reward=False).args.kl_coef == 0.001


def test_in_python_too_a_resumed_run_keeps_what_it_began_with(tmp_path):
    inputs(tmp_path)
    python_trainer(tmp_path, RougeInstructor(), tiny.prompts(40), adv_estimator="rloo", max_steps=1).train()
    resumed = python_trainer(tmp_path, RougeInstructor(), tiny.prompts(40), max_steps=2)
    assert (resumed.train(True).global_step, resumed.args.adv_estimator) == (2, "rloo")


def test_an_assigned_option_is_set_and_a_config_serves_two_trainers(tmp_path):
    config = PPOConfig(str(tmp_path), bf16=False)
    config.temperature, config.save_total_limit = 1.0, None
    first, second = (
        PPOTrainer(tiny.model(kind), reward, config, tiny.prompts(32), processing_class=tiny.tokenizer())
        for kind, reward in (("t5", RougeInstructor()), ("gpt2", tiny.cat_share))
    )
    assert first.args is config and (config.temperature, config.save_total_limit) == (1, None)
    assert [(each.args.top_k, each.args.freeze_encoder) for each in (first, second)] == [
        (50, True),
        (0, False),
    ]
