"""Starting `worker.py`, and reading what its ranks leave."""

import json

import peft
import torch

from tests import processes, tiny


def launch(folder, config, jobs, **how):
    for kind in tiny.KINDS:
        if not (folder / kind).exists():
            tiny.saved(folder / kind, tiny.model(kind))
    (folder / "jobs.json").write_text(json.dumps(jobs))
    return processes.run("tests/distributed/worker.py", folder / "jobs.json", config=config, **how)


def launch_then_resume(folder, config, jobs, **how):
    """The jobs that resume get new processes."""
    for is_resumed in (False, True):
        chosen = {name: job for name, job in jobs.items() if name.endswith("-resumed") == is_resumed}
        launch(folder, config, chosen, **how)


def result(folder, name, rank=0):
    return torch.load(folder / f"{name}.{rank}.pt", weights_only=True)


def logged(outcome, metric):
    return [entry[metric] for entry in outcome["logs"] if metric in entry]


def cell_jobs(folder, kind, parts, **options):
    """A run, and its resumption from inside a rollout of a later epoch, with a new rollout still to come."""
    name = f"{kind}-{parts}"
    job = {"kind": kind, "lora": parts == "lora", "use_kl_in_reward": True, "kl_ctrl": "adaptive", "kl_horizon": 16}
    job |= {"per_device_train_batch_size": 4, "steps_per_generation": 2, "max_steps": 7, "standardize_rewards": True}
    job |= {"num_generations": 2}
    job |= {"critic_model_name_or_path": str(folder / kind) if parts == "critic" else None} | options
    resumed = job | {"resume_from_checkpoint": str(folder / name / "checkpoint-5")}
    return {name: job | {"save_strategy": "steps", "save_steps": 5}, f"{name}-resumed": resumed}


def check_cell(folder, kind, parts):
    """Two ranks agree, policy and critic learned, the output loads plainly, and the resumed run is the same."""
    name = f"{kind}-{parts}"
    first, second, resumed = result(folder, name), result(folder, name, 1), result(folder, f"{name}-resumed")
    assert first["world_size"] == 2
    assert not tiny.changed(first["weights"], second["weights"])
    assert not tiny.changed(first["weights"], resumed["weights"])
    assert first["weights"]["critic.head.weight"].any()
    assert logged(first, "kl")[0] == 0 != logged(first, "kl")[-1]
    if parts == "lora":
        loaded = peft.PeftModel.from_pretrained(tiny.model(kind), folder / name)
        assert any(weight.any() for key, weight in loaded.named_parameters() if "lora_B" in key)
    else:
        loaded, report = tiny.auto_class(kind).from_pretrained(folder / name, output_loading_info=True)
        assert not any(report.values())
        assert tiny.changed(tiny.weights(tiny.model(kind)), tiny.weights(loaded))
    assert not tiny.changed(tiny.weights(loaded), first["weights"])  # with LoRA, so the base did not change
