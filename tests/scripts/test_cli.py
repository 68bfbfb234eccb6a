import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

from tests import processes
from trl_ext import __version__, cli
from trl_ext.commands.launch import launch_command
from trl_ext.commands.table import COMMANDS
from trl_ext.errors import UsageError, exit_on_mistake
from trl_ext.scripts.parsing import parse_options
from trl_ext.sft.trainer import WarmStartConfig


@pytest.fixture
def trl_ext(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty folder, and returns its standard output."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["trl-ext", *words])
        cli.main()
        return capsys.readouterr().out

    return run


def test_help_lists_every_command_and_imports_nothing_heavy():
    code = (
        "import sys; from trl_ext.cli import main; main();"
        "assert not {'torch', 'numpy', 'transformers', 'datasets', 'yaml'} & set(sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, "--help"], env=processes.ENVIRONMENT, text=True)
    assert all(f"\n  {name} " in printed for name in COMMANDS)


def test_a_misspelt_command_gets_the_nearest(trl_ext):
    with pytest.raises(SystemExit, match=r'error: "summarise" is not a command\. Did you mean "summarize"'):
        trl_ext("summarise")


def test_env_names_versions_and_hardware_and_no_secret(trl_ext, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    printed = trl_ext("env")
    assert f"- trl_ext: {__version__}\n" in printed and f"- torch: {version('torch')}\n" in printed
    assert "- CPU: " in printed and "hf_secret" not in printed


def test_copy_lists_and_copies_and_replaces_nothing(trl_ext, tmp_path):
    assert {"summarize", "summarize_scitldr", "deepspeed_zero3", "multi_node.slurm"} <= set(trl_ext("copy").split())
    trl_ext("copy", "summarize")
    trl_ext("copy", "fsdp2", "my configs/mine.yaml")
    assert Path("summarize_ppo.py").read_text() == (processes.ROOT / "recipes/summarize_ppo.py").read_text()
    assert "FSDP" in (tmp_path / "my configs/mine.yaml").read_text()
    with pytest.raises(SystemExit, match=r"error: summarize_ppo\.py exists"):
        trl_ext("copy", "summarize")
    with pytest.raises(SystemExit, match=r"error: .*summarize_ppo\.py.* Check that path"):
        trl_ext("copy", "fsdp2", "summarize_ppo.py/below")


@pytest.mark.parametrize(
    ("gpus", "words", "config", "rest"),
    [
        (4, "ppo --seed 1", "multi_gpu", "--num_processes 4 --module trl_ext.cli ppo --seed 1"),
        (0, "ppo", "single_gpu", "--num_processes 1 --module trl_ext.cli ppo"),
        (
            4,
            "--config_file fsdp2 --num_processes 2 --debug mine.py ppo",
            "fsdp2",
            "--num_processes 2 --debug mine.py ppo",
        ),
        (4, "--config_file multi_node slateq", "multi_node", "--module trl_ext.cli slateq"),
        (4, "--config_file mine.yaml slateq", "mine", "--module trl_ext.cli slateq"),
    ],
)
def test_launch_fits_a_shipped_config_to_the_machine(tmp_path, monkeypatch, gpus, words, config, rest):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: gpus)
    (tmp_path / "mine.py").touch()
    (tmp_path / "mine.yaml").write_text("distributed_type: MULTI_GPU\nnum_machines: 1\nnum_processes: 3")
    command = launch_command(words.split())
    assert (Path(command[4]).stem, " ".join(command[5:])) == (config, rest)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("predict", "nothing to launch"),
        ("nowhere.py", "nowhere.py does not exist"),
        ("--config_file deepspeed_zero4 ppo", "Did you mean"),
        ("--config_file single_gpu --num_processes 2 ppo", "runs one process"),
    ],
)
def test_launch_refuses_what_cannot_start(trl_ext, words, message):
    with pytest.raises(SystemExit, match=f"error: .*{message}"):
        trl_ext("launch", *words.split())


def test_a_missing_extra_says_what_to_install(trl_ext, monkeypatch):
    for module in ("gradio", "deepspeed", "tensorboard"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SystemExit, match=r"pip install gradio.*\[webui\]"):
        trl_ext("webui")
    with pytest.raises(UsageError, match="pip install deepspeed"):
        launch_command(["--config_file", "deepspeed_zero2", "ppo"])
    with pytest.raises(UsageError, match="pip install tensorboard"):
        parse_options([WarmStartConfig], {}, ["--report_to", "tensorboard"])
    with pytest.raises(UsageError, match="swanlab needs that tracker's package"):
        parse_options([WarmStartConfig], {}, ["--report_to", "wandb", "swanlab"])


def test_only_a_mistake_loses_its_traceback():
    with pytest.raises(SystemExit, match="error: Run `pip install this`"), exit_on_mistake():
        raise ImportError("Run `pip install this`")
    with pytest.raises(ImportError), exit_on_mistake():
        raise ImportError("cannot import name 'moved'")


def test_a_value_without_its_flag_is_named():
    with pytest.raises(UsageError, match='"notes" follows no flag'):
        parse_options([WarmStartConfig], {}, ["--run_name", "my", "notes"])
