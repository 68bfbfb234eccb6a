from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st
from yaml import safe_dump

from tests import processes
from trl_ext import PPOConfig
from trl_ext.commands import evaluate, predict
from trl_ext.scripts.data_options import SummaryData
from trl_ext.scripts.model_options import ModelOptions, RewardOptions
from trl_ext.scripts.parsing import parse_options


@dataclass
class Anything:
    text: str = ""
    number: float = 0
    nested: dict | str | None = None


def parse(tmp_path, yaml, *flags, defaults=None, **options):
    (tmp_path / "config.yaml").write_text(yaml)
    return parse_options([PPOConfig], defaults or {}, ["--config", str(tmp_path / "config.yaml"), *flags], **options)[0]


def test_a_flag_beats_the_file_and_the_file_the_defaults(tmp_path):
    config = parse(
        tmp_path, "gamma: 0.2\nlam: 0.2", "--lam", "0.3", defaults={"vf_coef": 0.7, "gamma": 0.1, "lam": 0.1}
    )
    assert (config.vf_coef, config.gamma, config.lam) == (0.7, 0.2, 0.3)


def test_an_optional_boolean_works_bare_and_with_a_value(tmp_path):
    config = parse(tmp_path, "lam: 1", "--hub_private_repo", "--ddp_find_unused_parameters", "--disable_tqdm", "false")
    assert (config.hub_private_repo, config.ddp_find_unused_parameters, config.disable_tqdm) == (True, True, False)


def test_yaml_values_mean_what_they_would_as_flags(tmp_path):
    yaml = "learning_rate: 1e-5\nsave_strategy: no\nreward_weights: [1, 1e-1]\nbf16: no\nrun_name: 2024\nreport_to: []"
    config = parse(tmp_path, yaml)
    assert (config.learning_rate, config.save_strategy, config.reward_weights) == (1e-5, "no", [1, 0.1])
    assert (config.bf16, config.run_name, config.report_to) == (False, "2024", [])


def test_text_stays_as_typed_and_numbers_are_numbers_at_any_depth(tmp_path):
    yaml = "run_name: 007\nsystem_prompt: no\nmax_steps: 1e3\nlr_scheduler_kwargs: {min_lr: 1e-6}\nsentence_credit: off"
    config = parse(tmp_path, yaml)
    assert (config.run_name, config.system_prompt, config.max_steps) == ("007", "no", 1000)
    assert (config.lr_scheduler_kwargs, config.sentence_credit) == ({"min_lr": 1e-6}, False)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_from_a_windows_editor(tmp_path, encoding):
    (tmp_path / "my config.yaml").write_bytes("seed:\xa03\r\nrun_name: café\r\n".encode(encoding))
    (config,) = parse_options([PPOConfig], {}, ["--config", str(tmp_path / "my config.yaml")])
    assert (config.seed, config.run_name) == (3, "café")


@given(st.text(st.characters(codec="utf-8", exclude_categories=["Cc"])), st.floats(1e-12, 1), st.sampled_from("eEgf"))
def test_any_text_and_any_spelling_of_a_number_survive(tmp_path_factory, text, number, style):
    path, written = tmp_path_factory.mktemp("yaml") / "a.yaml", format(number, f".3{style}")
    path.write_text(f"{safe_dump({'text': text})}number: {written}\nnested: {{a: [{written}]}}")
    (options,) = parse_options([Anything], {}, ["--config", str(path)])
    assert options == Anything(text, float(written), {"a": [float(written)]})


def test_a_shipped_config_is_found_by_name():
    classes = [SummaryData, ModelOptions, PPOConfig]
    *_, config = parse_options(classes, {"eval_strategy": "steps"}, ["--config", "summarize_scitldr"])
    assert config.max_prompt_length == 256
    with pytest.raises(ValueError, match='Did you mean "summarize_scitldr"'):
        parse_options(classes, {}, ["--config", "summarize_scitdlr"])


def test_an_option_of_training_is_refused_as_a_flag_and_named_in_a_file(tmp_path, caplog):
    caplog.set_level("INFO", "trl_ext")
    assert parse(tmp_path, "gamma: 0.5\nlora_r: 2", training_only={"gamma", "lora_r"}).gamma == 1
    assert "passed over: gamma, lora_r" in caplog.text
    with pytest.raises(ValueError, match="--gamma is an option of training"):
        parse(tmp_path, "seed: 1", "--gamma", "0.5", training_only={"gamma"})


@pytest.mark.parametrize("command", [evaluate, predict], ids=["evaluate", "predict"])
@pytest.mark.parametrize("name", ["summarize_scitldr", "summarize_cnn_dailymail"])
def test_a_runs_own_file_serves_the_commands_that_use_its_model(command, name):
    flags = ["--config", name, "--input_file" if command is predict else "--eval_file", "new.csv"]
    _, model, *_ = parse_options(command.OPTIONS, {}, flags, training_only=command.TRAINING_ONLY)
    assert "t5" in model.model_name_or_path


def help_text(capsys, *flags):
    with pytest.raises(SystemExit, match="0"):
        parse_options([SummaryData, PPOConfig], {"max_steps": 160}, ["--help", *flags])
    return capsys.readouterr().out


def test_help_explains_own_options_and_then_names_the_inherited_ones(capsys):
    own, inherited = help_text(capsys).split("Inherited from TRL")
    assert own.index("--document_column") < own.index("--kl_coef  (default: 0.001)")
    assert "--max_steps  (default: 160)" in own and "by up to 20%." in own
    assert "--adam_beta1" in inherited and "--adam_beta1" not in own
    assert "--use_liger_kernel" not in own + inherited  # refused


def test_help_explains_the_options_with_a_word(capsys):
    found = help_text(capsys, "adam")
    assert "--adam_beta1  (default: 0.9)" in found and "kl_coef" not in found


def test_another_way_to_say_a_thing_replaces_the_weaker_one(tmp_path):
    config = parse(
        tmp_path, "generation_batch_size: 64\nmax_steps: 9", "--steps_per_generation", "2", "--num_train_epochs", "1"
    )
    assert (config.generation_batch_size, config.max_steps) == (16, -1)


def test_a_flag_can_unset_an_optional_value(tmp_path):
    config = parse(tmp_path, "missing_eos_penalty: 1\nmax_prompt_length: 9", "--missing_eos_penalty", "none")
    assert (config.missing_eos_penalty, config.max_prompt_length) == (None, 9)


@pytest.mark.parametrize(
    ("yaml", "message"),
    [
        ("seed: 1\nkl_cof: 1", 'line 2: .* Did you mean "kl_coef"'),
        ("gamma: 0,5", "'0,5' is not a valid value for gamma"),
        ("prompt_template: {document}", "in quotes"),
        ("env: 3", "env must hold lines"),
        pytest.param("a: " + "[" * 100, "line 1, nests .* over 32 deep", id="nested"),
        pytest.param("a: &a [1]\nb: [" + "*a, " * 17 + "]", "line 2, passes the limit of 16 aliases", id="aliases"),
        pytest.param("# " + "x" * 2**20, "over 1 MiB", id="large"),
        ("reward_weights:\n\t- 1", "(?s)line 2.*spaces, not tabs"),
        ("max_steps: many", "'many' is not a valid value for max_steps"),
        ("max_steps:", "max_steps has no value"),
        ("gamma: 0.5\ngamma: 0.6", 'sets "gamma" twice'),
        ("- a list", "must hold lines"),
        ("a: [", "cannot be read"),
        ("format_version: 2", "Upgrade trl_ext"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, yaml, message):
    with pytest.raises(ValueError, match=message):
        parse(tmp_path, yaml)


def test_the_default_folder_is_a_new_one_unless_resuming(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs" / "job-1").mkdir(parents=True)
    assert parse(tmp_path, "seed: 1", run_name="job").output_dir == "runs/job-2"
    assert parse(tmp_path, "seed: 1", "--resume_from_checkpoint", run_name="job").output_dir == "runs/job-1"


@pytest.mark.filterwarnings("error")
def test_the_config_of_rl4lms_parses_without_a_warning_and_has_their_hundred_rollouts():
    path = processes.ROOT / "recipes" / "configs" / "summarize_cnn_dailymail.yaml"
    *_, config = parse_options(
        [SummaryData, ModelOptions, RewardOptions, PPOConfig], {"eval_strategy": "steps"}, ["--config", str(path)]
    )
    assert config.max_steps == 100 * config.steps_per_generation * config.num_iterations


def test_report_to_takes_several_trackers_or_none(tmp_path):
    assert parse(tmp_path, "report_to: none").report_to == []
    assert parse(tmp_path, "report_to: none", "--report_to", "wandb", "tensorboard").report_to == [
        "wandb",
        "tensorboard",
    ]
