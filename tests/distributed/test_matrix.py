"""What docs/distributed.md says has run, on two CPU ranks: `make test-matrix`."""

import itertools

import pytest
import torch

from tests import tiny
from tests.distributed.jobs import cell_jobs, check_cell, launch, launch_then_resume, logged, result

pytestmark = pytest.mark.matrix

BACKENDS = {
    "multi_gpu": "MULTI_CPU",
    "deepspeed_zero1": "DEEPSPEED",
    "deepspeed_zero2": "DEEPSPEED",
    "deepspeed_zero3": "DEEPSPEED",
    "fsdp2": "FSDP",
}
CELLS = list(itertools.product(["llama", "t5"], ["head", "critic", "lora"]))


@pytest.fixture(scope="module", params=BACKENDS)
def launched(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    jobs = {name: job for cell in CELLS for name, job in cell_jobs(folder, *cell).items()}
    jobs |= {"diverge": {"kind": "gpt2"}, "uneven": {"kind": "llama", "uneven": True, "nlpo_top_p": 0.9}}
    launch_then_resume(folder, request.param, jobs)
    return folder, BACKENDS[request.param]


@pytest.mark.parametrize(("kind", "parts"), CELLS)
def test_cell_trains_saves_and_resumes(launched, kind, parts):
    folder, backend = launched
    assert result(folder, f"{kind}-{parts}")["backend"] == backend
    check_cell(folder, kind, parts)


def test_uneven_ranks_agree_and_a_non_finite_gradient_changes_nothing(launched):
    folder, _ = launched
    assert not tiny.changed(*(result(folder, "uneven", rank)["weights"] for rank in (0, 1)))
    assert result(folder, "diverge")["changed"] == []


@pytest.mark.parametrize(
    "job",
    [
        {"for_deepspeed": {"zero_optimization": {"stage": 0}}},
        {"bf16": True, "for_deepspeed": {"bf16": {"enabled": True, "check_grad_overflow": False}}},
        {"bf16": True},
    ],
    ids=["stage 0", "bf16, unchecked", "bf16"],
)
def test_a_non_finite_gradient_changes_nothing_whatever_deepspeed_checks_itself(tmp_path, job):
    launch(tmp_path, "deepspeed_zero2", {"diverge": {"kind": "gpt2"} | job})
    assert result(tmp_path, "diverge")["changed"] == []


@pytest.mark.parametrize("config", ["multi_gpu", "deepspeed_zero2", "deepspeed_zero3", "fsdp2"])
def test_bfloat16_weights_learn_by_steps_too_small_for_them(tmp_path, config):
    """Near 1, bfloat16 moves by 0.004 or more. Each step here is 0.001 at most."""
    job = {"bf16": True, "model_init_kwargs": {"dtype": "bfloat16"}, "use_kl_in_reward": True}
    whole = {"kind": "llama", "learning_rate": 1e-3, "max_steps": 20, "rewards": ["cat_share"], "entropy_coef": 10.0}
    adapted = {"kind": "t5", "lora": True, "critic_model_name_or_path": str(tmp_path / "t5"), "uneven": True}
    jobs = {"whole": job | whole, "adapted": job | adapted | {"activation_checkpointing": True}}
    launch(tmp_path, config, jobs | {"from float32": job | {"kind": "gpt2", "model_init_kwargs": None}})
    assert (result(tmp_path, "whole")["weights"]["model.norm.weight"] != 1).any()
    for name in ("whole", "adapted", "from float32"):
        first, second = (result(tmp_path, name, rank) for rank in (0, 1))
        assert not tiny.changed(first["weights"], second["weights"])
        assert (
            len({weight.dtype for name, weight in first["weights"].items() if "critic" in name or "lora" in name}) == 1
        )
        for key in ("old_per_token_logps", "ref_per_token_logps", "values"):
            assert (first["batches"][1][key] != first["batches"][1][key].bfloat16()).any(), key
        assert logged(first, "kl")[0] == pytest.approx(0, abs=1e-3) and logged(first, "kl")[-1] != 0


def test_fsdp_shards_bfloat16_weights_before_it_upcasts_them_and_samples_from_one_gather(tmp_path):
    tiny.saved(tmp_path / "llama", tiny.model("llama").bfloat16())
    job = {"kind": "llama", "bf16": True, "use_kl_in_reward": True, "sync_ref_model": True, "ref_model_sync_steps": 1}
    job |= {"max_steps": 3, "learning_rate": 1e-3, "generation_kwargs": {"min_new_tokens": 4}}
    jobs = {"late": job | {"run_name": "counts gathers", "save_strategy": "steps", "save_steps": 2}}
    jobs["early"] = job | {"model_init_kwargs": {"dtype": "float32"}}
    jobs["resumed"] = job | {"resume_from_checkpoint": str(tmp_path / "late" / "checkpoint-2")}
    launch(tmp_path, "fsdp2", jobs)
    late, early, resumed = (result(tmp_path, name) for name in jobs)
    assert (late["loaded_as"], early["loaded_as"]) == ("torch.bfloat16", "torch.float32")
    assert {weight.dtype for weight in late["weights"].values()} == {torch.float32} and logged(late, "kl")[-1] != 0
    assert not tiny.changed(late["weights"], early["weights"]) and not tiny.changed(late["weights"], resumed["weights"])
    assert set(late["gathers"]) == {1}


@pytest.mark.parametrize("config", ["multi_gpu", "deepspeed_zero3", "fsdp2"])
def test_a_supervised_loss_and_dynamic_sampling_keep_the_ranks_in_step(tmp_path, config):
    job = {
        "sft_coef": 1.0,
        "dynamic_sampling_rounds": 2,
        "num_generations": 2,
        "rewards": ["cat_share"],
        "max_steps": 4,
    }
    launch(tmp_path, config, {"causal": job | {"kind": "llama"}, "seq2seq": job | {"kind": "t5"}})
    for name in ("causal", "seq2seq"):
        first, second = (result(tmp_path, name, rank) for rank in (0, 1))
        assert not tiny.changed(first["weights"], second["weights"])
        assert logged(first, "sft_loss")[-1] < logged(first, "sft_loss")[0] and any(logged(first, "replaced_groups"))
