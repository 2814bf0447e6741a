#!/usr/bin/env bash
# From a checkout after `./launch.sh install`, or with `distill` on the PATH; and with `output` on a disk that all nodes share:
#   [STRATEGY=fsdp2] sbatch recipes/accelerate/slurm.sh RECIPE [key=value ...]
# Two minutes before the time limit the run gets SIGTERM and saves. Submit it again and it goes on.
#SBATCH --job-name=distill
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
set -euo pipefail
export PATH=$PWD/.venv/bin:$PATH
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# shellcheck disable=SC2016  # each node fills in its own rank
srun --wait=100 bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
  --config_file "$(distill recipes)/accelerate/${STRATEGY:-ddp}.yaml" --quiet \
  --num_machines "$SLURM_NNODES" --num_processes $((SLURM_NNODES * SLURM_GPUS_ON_NODE)) \
  --main_process_ip "$first" --main_process_port $((20000 + SLURM_JOB_ID % 10000)) \
  -m distill run "$@"
