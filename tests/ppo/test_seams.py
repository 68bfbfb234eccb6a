"""The private methods of TRL and Trainer that this package overrides or calls. A failure names the one that moved."""

import inspect

import pytest
from trl import GRPOTrainer
from trl.generation.vllm_generation import VLLMGeneration

from trl_ext import PPOTrainer

SEAMS = {
    "_tokenize_prompts": "prompts",
    "_generate_single_turn": "prompt_ids",
    "_generate": "prompts",
    "_calculate_rewards": "inputs prompts completions completion_ids_list",
    "_generate_and_score_completions": "inputs",
    "_prepare_inputs": "generation_batch",
    "_get_per_token_logps_and_entropies": "model input_ids attention_mask logits_to_keep",
    "_compute_loss": "model inputs",
    "_get_train_sampler": "dataset",
    "_run_epoch": "model epoch",
    "_clip_grad_norm": "model",
    "_get_grad_norm": "model grad_norm",
    "_prepare_for_training": "max_steps train_dataloader resume_from_checkpoint",
    "_save": "output_dir state_dict",
    "_save_checkpoint": "model trial",
    "_push_from_checkpoint": "checkpoint_folder",
    "_load_from_checkpoint": "resume_from_checkpoint model",
    "_load_best_model": "",
    "_load_optimizer_and_scheduler": "checkpoint",
}


@pytest.mark.parametrize("name", SEAMS)
def test_seam_is_where_we_left_it(name):
    expected = ["self", *SEAMS[name].split()]
    assert list(inspect.signature(getattr(GRPOTrainer, name)).parameters)[: len(expected)] == expected


def test_every_private_override_is_listed():
    ours = {name for base in PPOTrainer.__mro__ if base.__module__.startswith("trl_ext") for name in vars(base)}
    overrides = {name for name in ours if name[0] == "_" != name[1] and callable(getattr(GRPOTrainer, name, None))}
    assert overrides == SEAMS.keys()


def test_vllm_reads_the_weights_through_one_method():
    assert "self._iter_named_params()" in inspect.getsource(VLLMGeneration.sync_weights)
