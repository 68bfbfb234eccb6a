"""From a plan to a child process that trains."""

import os
import socket
import sys
import threading
from pathlib import Path

import torch

from trl_ext.errors import UsageError
from trl_ext.runs.checkpoints import resolve_resume
from trl_ext.runs.locks import locked
from trl_ext.runs.output_folder import refuse_used_folder
from trl_ext.webui.form.config_files import read_config, write_config
from trl_ext.webui.form.plan import Draft, Plan
from trl_ext.webui.form.recipes import get_recipe
from trl_ext.webui.monitor.library import Library
from trl_ext.webui.monitor.processes import spawn
from trl_ext.webui.monitor.run import Run

_ONE_AT_A_TIME = threading.Lock()  # else two clicks could take the same folder


def start_run(plan: Plan, library: Library) -> Run:
    """Launch the recipe on the YAML that the page shows, with `output_dir` filled in."""
    plan.require_valid()
    _require_devices(plan)
    config = write_config(plan.changed, plan.recipe.name, plan.launch)
    with _ONE_AT_A_TIME:
        run = Run(_output_dir(plan, library))
        for other in library.all().values():
            if other.is_live and (other.folder.resolve() == run.folder.resolve() or other.record["config"] == config):
                raise UsageError(f"{other.name} is running with this config or in this folder. Stop it, or wait.")
        # The recipe would refuse too, but only after this launch had replaced the earlier run's config and record.
        with locked(run.folder):  # by a run that was not started here
            checkpoint = resolve_resume(plan.chosen.get("resume_from_checkpoint"), run.folder)
            is_in_place = checkpoint is not None and checkpoint.resolve().parent == run.folder.resolve()
            if not (is_in_place or plan.chosen.get("overwrite_output_dir")):
                refuse_used_folder(run.folder)
        launcher = [sys.executable, "-P", "-m", "accelerate.commands.launch", "--config_file", str(plan.launch.path)]
        launcher += [*plan.launch.flags, *(_meeting_point() if plan.launch.num_processes > 1 else [])]
        try:
            run.control.mkdir(parents=True, exist_ok=True)
            options = plan.changed | {"output_dir": str(run.folder)}
            run.config_file.write_text(write_config(options, plan.recipe.name, plan.launch), encoding="utf-8")
            name = library.add(run)
            job = [str(plan.recipe.script), "--config", str(run.config_file.resolve())]
            spawn(run, [*launcher, *job], plan.recipe.name, config)
        except OSError as error:
            raise UsageError(f"{run.folder} cannot be written ({error}). Choose another output_dir.") from error
    return library.get(name)


def resume_run(run: Run, library: Library) -> Run:
    if not run.config_file.is_file():
        raise UsageError(f"{run.name} was not started here. Set resume_from_checkpoint to it under Configure.")
    draft, _ = read_config(run.config_file.read_text(encoding="utf-8"), get_recipe(run.record["recipe"]))
    was_to_replace = draft.texts.get("overwrite_output_dir") == "true" and "resume_from_checkpoint" not in draft.texts
    if was_to_replace and run.checkpoint and not run.progress_file.exists():
        raise UsageError(
            f"{run.name} ended before it trained, and {run.checkpoint} is of the run that it was to overwrite. "
            "Start it again under Configure."
        )
    again = {"output_dir": str(run.folder), "overwrite_output_dir": "false"}
    # A run that began from another's checkpoint, and has none of its own yet, begins there again.
    if run.checkpoint or "resume_from_checkpoint" not in draft.texts:
        again["resume_from_checkpoint"] = "auto"
    return start_run(Plan(Draft(draft.recipe, draft.texts | again), reads_files=True), library)


def _output_dir(plan: Plan, library: Library) -> Path:
    if given := plan.chosen.get("output_dir"):
        return Path(given).expanduser()
    if str(plan.chosen.get("resume_from_checkpoint")).lower() not in ("none", "false"):
        raise UsageError("resume_from_checkpoint needs output_dir here, so that the page knows the run. Set it.")
    return library.unused_folder(plan.recipe.name)


def _require_devices(plan: Plan) -> None:
    launch, gpus = plan.launch, 0 if plan.chosen.get("use_cpu") else torch.accelerator.device_count()
    if launch.num_machines > 1:
        raise UsageError(f"{launch.accelerate_config} spans several machines. Export the command, and run it on each.")
    if launch.num_processes > (gpus or os.cpu_count() or 1):
        has = f"{gpus} GPUs" if gpus else f"no GPU and {os.cpu_count()} cores"
        raise UsageError(
            f"num_processes is {launch.num_processes}, and this machine has {has}. Lower it, or export the command "
            "and run it elsewhere."
        )


def _meeting_point() -> list[str]:
    """accelerate's usual port may be another run's."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return ["--main_process_ip", "127.0.0.1", "--main_process_port", str(probe.getsockname()[1])]
