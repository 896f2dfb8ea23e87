#!/bin/bash
# One date of retraining:  sbatch --nodes=2 --gpus-per-node=8 retrain.sbatch CONFIG [DATE]
# The date is yesterday by default. xdeepfm's programs must be on the PATH.
#SBATCH --job-name=xdeepfm
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
set -euo pipefail

retrain=("$1" --date "${2:-$(date -u -d yesterday +%F)}" --stage)
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

xdeepfm retrain "${retrain[@]}" check
xdeepfm retrain "${retrain[@]}" preprocess
# On preemption Slurm sends SIGTERM: the ranks save, and the requeued job continues from there.
srun torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${SLURM_GPUS_ON_NODE:-${RANKS_PER_NODE:-1}}" \
  --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" --rdzv-endpoint="$first_node:${RDZV_PORT:-29400}" \
  --max-restarts=3 -m xdeepfm.jobs.retrain "${retrain[@]}" train
xdeepfm retrain "${retrain[@]}" gate
