#!/bin/bash
# From the checkout, with --output_dir on a file system that all nodes share:
#   sbatch accelerate_configs/multi_node.slurm recipes/summarize_ppo.py --config my.yaml --output_dir runs/big
#SBATCH --job-name=trl_ext
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=TERM@300
set -euo pipefail

MAIN_ADDRESS=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MAIN_ADDRESS
# On SIGTERM the run saves at the end of its step. The launcher would otherwise kill it after 30 seconds.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=280

# The single quotes leave $SLURM_NODEID to each node. `auto` makes a requeued job go on from its last checkpoint.
srun --kill-on-bad-exit bash -c 'exec accelerate launch --config_file accelerate_configs/multi_node.yaml \
    --num_machines "$SLURM_NNODES" --num_processes "$((SLURM_NNODES * SLURM_GPUS_ON_NODE))" \
    --machine_rank "$SLURM_NODEID" --main_process_ip "$MAIN_ADDRESS" --main_process_port "${MAIN_PORT:-29500}" \
    "$@" --resume_from_checkpoint auto' launch "$@"
