"""Using every core when a recipe trains on the CPU."""

import os

import psutil
import torch


def undo_launchers_thread_limit() -> None:
    """`accelerate launch` gives a process one thread, which suits a GPU. A limit that the user set is kept."""
    if torch.accelerator.is_available() or os.environ.get("OMP_NUM_THREADS") != "1" or "WORLD_SIZE" in os.environ:
        return
    try:
        parent = psutil.Process(os.getppid())
        command, environment = " ".join(parent.cmdline()).replace("-", "_"), parent.environ()
    except psutil.Error:
        return
    was_asked_for = "OMP_NUM_THREADS" in environment or "num_cpu_threads_per_process" in command
    if "accelerate" in command and "launch" in command and not was_asked_for:
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        torch.set_num_threads(min(allowed, psutil.cpu_count(logical=False) or allowed))
