"""Print versions and hardware, for a bug report. It names no path, user or token."""

import argparse
import os
import platform
from importlib.metadata import PackageNotFoundError, version

import psutil

from trl_ext import __version__

_PACKAGES = (
    *("trl", "transformers", "torch", "accelerate", "peft", "datasets", "huggingface_hub", "wandb"),
    *("deepspeed", "vllm", "bitsandbytes", "gradio"),
)
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "HF_HUB_OFFLINE", "WANDB_MODE")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    facts = {"trl_ext": __version__, "Python": platform.python_version(), "platform": platform.platform()}
    facts |= {package: _version(package) for package in _PACKAGES} | _hardware()
    facts |= {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    print("\n".join(f"- {name}: {value}" for name, value in facts.items()))


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def _hardware() -> dict[str, str]:
    facts = {"memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB"}
    try:
        import torch
    except (ImportError, OSError) as error:  # a broken install is what many reports are about
        return facts | {"devices": f"unknown, since torch does not load ({type(error).__name__})"}
    cpu = torch.cpu.get_capabilities()
    features = [name for name in ("avx2", "avx512_f", "avx512_bf16", "amx_bf16", "neon") if cpu.get(name)]
    facts["CPU"] = ", ".join([str(cpu.get("cpu_name") or platform.machine()), f"{os.cpu_count()} threads", *features])
    if not torch.cuda.is_available():
        return facts | {"accelerator": str(torch.accelerator.current_accelerator(check_available=True) or "none")}
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        facts[f"GPU {index}"] = f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, capability {gpu.major}.{gpu.minor}"
    return facts | {"CUDA or ROCm": str(torch.version.cuda or torch.version.hip)}
