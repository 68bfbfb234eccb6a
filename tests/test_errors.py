"""An error names the argument in Python, the flag on the command line, and the field in the web form."""

import ast
import logging
import re
import sys
import warnings
from pathlib import Path

import pytest

from tests import tiny
from tests.processes import ROOT
from tests.scripts.recipes import QUICK, inputs
from trl_ext import PPOConfig, cli
from trl_ext.errors import UsageError, declare_flags, in_a_command, worded_for_form
from trl_ext.rewards import RemoteJudgeInstructor
from trl_ext.scripts.parsing import parse_options, run_script
from trl_ext.webui.form.plan import Draft
from trl_ext.webui.form.recipes import get_recipe
from trl_ext.webui.form.service import Service
from trl_ext.webui.monitor.logs import last_error

LIBRARY = "data dialogue evaluation functional generation models ppo reward_training rewards sft slateq training"
OF_COMMANDS_ALONE = ("data/hub.py", "data/output.py")


@pytest.fixture(autouse=True)
def _as_a_fresh_process(tmp_path, monkeypatch):
    """`run_script` takes over the package's logger and the format of warnings."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    logger = logging.getLogger("trl_ext")
    for owner, name in ((logger, "propagate"), (warnings, "formatwarning")):
        monkeypatch.setattr(owner, name, getattr(owner, name))
    monkeypatch.setattr(logger, "handlers", [])
    level = logger.level
    yield
    logger.setLevel(level)


@pytest.fixture
def refusal(tmp_path, monkeypatch):
    def run(*flags):
        monkeypatch.setattr(sys, "argv", ["trl-ext", "summarize", *inputs(tmp_path, rows=12), *QUICK, *flags])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return str(stop.value)

    return run


def form(**values):
    return Draft(get_recipe("summarize"), {name: str(value) for name, value in values.items()}).for_page()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kl_coef": -1.5}, "--kl_coef=-1.5 is out of range"),
        ({"gamma": 2.5}, "--gamma=2.5 is out of range"),
        ({"adv_estimator": "grpo", "num_generations": 1}, "samples. Set --num_generations to 2"),
        ({"eval_num_beams": 2, "eval_temperature": 1}, "--eval_num_beams searches and --eval_temperature samples"),
        ({"num_generations": 3, "generation_batch_size": 8}, "divisible by --num_generations"),  # TRL's own check
    ],
)
def test_one_mistake_in_three_places(refusal, tmp_path, options, message):
    assert message in refusal(*(f"--{name}={value}" for name, value in options.items()))
    with pytest.raises(UsageError, match=re.escape(message.replace("--", ""))):
        PPOConfig("run", **options)
    draft = form(**options)
    (error,) = Service(False, tmp_path).answer({"action": "review", "draft": draft})["review"]["errors"]
    assert message.replace("--", "") in error


def test_an_argument_whose_flag_has_another_name(refusal, tmp_path):
    assert "Pass --judge_base_url, or" in refusal("--reward_funcs", "remote:grader", "--judge_rubric", "Cats.")
    with pytest.raises(UsageError, match="Pass base_url, or"):
        RemoteJudgeInstructor("grader", "Cats.")
    draft = form(reward_funcs="remote:grader", judge_rubric="Cats.", model_name_or_path="t5", max_completion_length=4)
    answer = Service(True, tmp_path).answer({"action": "score", "draft": draft, "texts": ["a", "b", "c"]})
    assert "Set judge_base_url, or" in answer["failure"]


def test_a_command_has_no_train_dataset_and_a_config_file_has_keys(refusal):
    assert re.search("^error: the training data has .* --num_generations", refusal("--generation_batch_size", "256"))
    Path("mine.yaml").write_text("eval_top_k: 5\n")
    assert "error: eval_top_k has no effect without --eval_temperature" in refusal("--config", "mine.yaml")


def test_the_users_paths_and_columns_stay(refusal):
    Path("my max_steps file.csv").write_text("size (cm),kl_coef,--seed\na,b,c\n")
    cited = 'my max_steps file.csv has no column "top_k" (it has: size (cm), kl_coef, --seed).'
    printed = refusal("--train_file", "my max_steps file.csv", "--document_column", "top_k")
    assert printed == f"error: {cited} Pass --document_column."
    assert last_error(printed) == f"{cited} Set document_column."  # as the web UI shows a run that failed


@pytest.mark.parametrize(
    "text",
    [
        "runs/max_steps, max_steps/a, max_steps.csv, C:\\max_steps, pay.py:max_steps, max_steps-2 and my_max_steps",
        "The prompt 'raise max_steps (--max_steps)'… and {max_steps} and `trl-ext ppo --max_steps 1`",
        "The target is missed.",
    ],
)
def test_what_is_cited_stays_everywhere(text):
    with in_a_command():
        declare_flags(["max_steps", "target"], [])
        assert str(UsageError(f"{text} Set max_steps.")) == f"{text} Set --max_steps."
    assert str(UsageError(text)) == worded_for_form(text) == text


def test_what_a_users_reward_raised_stays(tmp_path):
    def compute_score(solution_str):
        raise ValueError("max_steps is odd")

    with in_a_command():
        declare_flags(["max_steps", "reward_on_error"], [])
        with pytest.raises(UsageError, match=r": max_steps is odd\. Mend it, or set --reward_on_error"):
            tiny.trained(tmp_path, rewards=compute_score)


def test_a_commands_warnings_name_flags(capsys):
    def main():
        with pytest.warns(UserWarning, match="no effect") as caught:
            parse_options([PPOConfig], {}, ["--kl_coef", "0.5", "--use_kl_in_reward", "false"])
        print(warnings.formatwarning(caught[0].message, UserWarning, "", 0), file=sys.stderr)
        logging.getLogger("trl_ext.any").warning("%s: raise max_steps.", "top_k")

    run_script(main)
    printed = capsys.readouterr().err
    assert "warning: --kl_coef: no effect without --use_kl_in_reward." in printed
    assert "top_k: raise --max_steps." in printed and "--top_k" not in printed


def test_no_message_of_the_library_gives_a_python_caller_a_flag():
    found = []
    for path in (path for package in LIBRARY.split() for path in (ROOT / "trl_ext" / package).rglob("*.py")):
        nodes = [] if path.as_posix().endswith(OF_COMMANDS_ALONE) else list(ast.walk(ast.parse(path.read_bytes())))
        docstrings = [node.value for node in nodes if isinstance(node, ast.Expr)]
        texts = [node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
        for text in (str(UsageError(text)) for text in texts if isinstance(text, str)):
            found += [f"{path.name}: {text}"] * bool(re.search(r"[ (]--\w", re.sub("`.*?`", "", text)))
    assert not found
