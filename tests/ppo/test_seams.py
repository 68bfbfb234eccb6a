"""The private names of TRL and transformers that this package overrides still exist."""

import inspect

import pytest
from trl import GRPOTrainer
from trl.generation.vllm_generation import VLLMGeneration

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


def test_vllm_reads_the_weights_through_one_method():
    assert "self._iter_named_params()" in inspect.getsource(VLLMGeneration.sync_weights)
