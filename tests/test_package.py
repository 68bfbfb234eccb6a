import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest

from tests import processes
from tests.processes import ROOT

PATCHES = """
import gc, importlib, inspect, pkgutil, sys
gc.disable()  # it only slows the imports
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer, Trainer
from trl import GRPOConfig, GRPOTrainer, TrlParser

def attributes():
    modules = [module for name, module in sys.modules.copy().items() if name.split(".")[0] in ("trl", "transformers")]
    classes = [each for module in modules for each in vars(module).values() if inspect.isclass(each)]
    return {(owner, name): value for owner in (*modules, *classes) for name, value in vars(owner).items()}

before = attributes()
import trl_ext
for module in pkgutil.walk_packages(trl_ext.__path__, "trl_ext."):
    importlib.import_module(module.name)
for key, value in attributes().items():
    is_ours = (inspect.isclass(value) or inspect.isfunction(value)) and str(value.__module__).startswith("trl_ext")
    assert before.get(key, value) is value and not is_ours, key
"""


@pytest.mark.slow
def test_importing_patches_nothing_in_trl_or_transformers():
    subprocess.run([sys.executable, "-c", PATCHES], env=processes.ENVIRONMENT, check=True)


@pytest.mark.slow
def test_the_wheel_holds_every_file_and_finds_its_recipes(tmp_path):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", tmp_path, ROOT], check=True)
    with ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        packed = {name.replace("trl_ext/_shipped/", "") for name in wheel.namelist() if ".dist-info/" not in name}
    sources = (path for folder in ("trl_ext", "recipes", "accelerate_configs") for path in (ROOT / folder).rglob("*"))
    files = [path for path in sources if path.is_file() and "__pycache__" not in path.parts]
    assert packed == {path.relative_to(ROOT).as_posix() for path in files}

    # With -S, this environment's own copy of the package is out of sight.
    copy = [sys.executable, "-S", "-m", "trl_ext.cli", "copy", "summarize"]
    subprocess.run(copy, env={"PYTHONPATH": str(tmp_path / "site")}, cwd=tmp_path, check=True)
    recipe = Path("summarize_ppo.py")
    assert (tmp_path / recipe).read_bytes() == (ROOT / "recipes" / recipe).read_bytes()
