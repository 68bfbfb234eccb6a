"""The Slurm script and its config, with stand-ins for Slurm that start two "machines" on this one."""

import subprocess

import pytest

from tests import processes
from tests.scripts.recipes import QUICK, inputs, report

STAND_INS = {
    "scontrol": "#!/bin/bash\necho 127.0.0.1\necho 127.0.0.1\n",
    "srun": '#!/bin/bash\nshift\nSLURM_NODEID=1 "$@" &\nSLURM_NODEID=0 "$@" && wait $!\n',
}


@pytest.mark.matrix
def test_two_machines_train_together(tmp_path):
    for name, script in STAND_INS.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    port = processes.free_port()
    slurm = {"SLURM_JOB_NODELIST": "both", "SLURM_NNODES": "2", "SLURM_GPUS_ON_NODE": "1", "MAIN_PORT": str(port)}
    environment = processes.ENVIRONMENT | slurm | {"PATH": f"{tmp_path}:{processes.ENVIRONMENT['PATH']}"}
    job = ["recipes/summarize_ppo.py", *inputs(tmp_path), *QUICK, "--output_dir", tmp_path / "my run"]
    script = "accelerate_configs/multi_node.slurm"
    subprocess.run(["bash", script, *job], cwd=processes.ROOT, env=environment, check=True, timeout=300)
    assert report(tmp_path / "my run")["world_size"] == 2
