"""`recipes/summarize_ppo.py`, with FSDP allowed on CPUs."""

import runpy

from tests.distributed.worker import allow_fsdp_on_cpus

allow_fsdp_on_cpus()
runpy.run_path("recipes/summarize_ppo.py", run_name="__main__")
