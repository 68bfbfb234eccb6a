"""The private names of TRL and transformers that this package uses: where they stand, and that they still exist."""

import ast
import inspect
import re

import pytest
import torch
import transformers as hf
from transformers.integrations import deepspeed
from trl import GRPOConfig, GRPOTrainer
from trl.generation.vllm_generation import VLLMGeneration
from trl.trainer import base_config, base_trainer

from tests.processes import ROOT
from trl_ext import PPOTrainer

SEAMS = {
    "_prepare_inputs": "generation_batch",
    "_get_per_token_logps_and_entropies": "model input_ids attention_mask logits_to_keep",
    "_get_train_sampler": "dataset",
    "_run_epoch": "model epoch",
    "_clip_grad_norm": "model",
    "_get_grad_norm": "model grad_norm",
    "_init_training_state": "max_steps",
    "_prepare_for_training": "max_steps train_dataloader resume_from_checkpoint",
    "_save": "output_dir state_dict",
    "_save_checkpoint": "model trial",
    "_push_from_checkpoint": "checkpoint_folder",
    "_load_from_checkpoint": "resume_from_checkpoint model",
    "_validate_args": "",
    "_determine_best_metric": "metrics trial",
    "_finalize_training": "trial num_train_samples start_time",
    "_load_optimizer_and_scheduler": "checkpoint",
}


@pytest.mark.parametrize("name", SEAMS)
def test_seam_is_where_we_left_it(name):
    expected = ["self", *SEAMS[name].split()]
    assert list(inspect.signature(getattr(GRPOTrainer, name)).parameters)[: len(expected)] == expected


def ours_among_the_bases(trainer):
    return [base for base in trainer.__mro__ if base.__module__.startswith("trl_ext")]


def test_every_private_override_is_listed():
    ours = {name for base in ours_among_the_bases(PPOTrainer) for name in vars(base)}
    overrides = {name for name in ours if name[0] == "_" != name[1] and callable(getattr(GRPOTrainer, name, None))}
    assert overrides == SEAMS.keys()


def private_words(*sources):
    """Those that the sources define: functions, classes, and attributes of a class or of `self`."""
    text = "\n".join(map(inspect.getsource, sources))
    return set(re.findall(r"(?:def |class |self\.|^ {0,4})(_[A-Za-z]\w*)", text, re.MULTILINE))


def names_used(path):
    """Imports, keywords and attributes. Those of `self` count only in a class that extends one of theirs."""
    tree = ast.parse(path.read_text())
    bases = " ".join(
        ast.unparse(base) for node in ast.walk(tree) if isinstance(node, ast.ClassDef) for base in node.bases
    )
    extends_theirs = re.search(r"Trainer\b|Bridge|Config|(Run|Text)Options|PreTrained", bases)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and (extends_theirs or ast.unparse(node.value) != "self"):
            yield node.attr
        elif isinstance(node, ast.alias | ast.keyword):
            yield getattr(node, "name", None) or node.arg
        elif isinstance(node, ast.FunctionDef | ast.Name) and extends_theirs:
            yield getattr(node, "name", None) or node.id
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            yield getattr(node.args[1], "value", None)


def files_that_use(names):
    paths = (ROOT / "trl_ext").rglob("*.py")
    return {str(path.relative_to(ROOT / "trl_ext")): found for path in paths if (found := names & {*names_used(path)})}


def test_private_names_of_the_trainers_stand_in_two_files():
    found = files_that_use(private_words(GRPOTrainer, hf.Trainer, base_trainer, VLLMGeneration) | {"_n_gpu"})
    assert found.keys() == {"ppo/bridge.py", "training/run.py"}, found


def test_those_of_models_and_configs_stand_in_one():
    names = private_words(
        hf.PreTrainedModel, hf.PreTrainedConfig, hf.TrainingArguments, GRPOConfig, base_config, deepspeed
    )
    # A subclass of PreTrainedModel is meant to set `_supports_sdpa`. Trainer has a `_validate_args` of its own.
    found = files_that_use(names - {"_n_gpu", "_supports_sdpa", "_validate_args"} - private_words(torch.nn.Module))
    assert found.keys() == {"models/internals.py"}, found


def test_vllm_reads_the_weights_through_one_method():
    assert "self._iter_named_params()" in inspect.getsource(VLLMGeneration.sync_weights)
