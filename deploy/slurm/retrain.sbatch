#!/bin/bash
# One date of retraining:  sbatch --nodes=2 --gpus-per-node=8 retrain.sbatch CONFIG [DATE]
# The date is by default the day before the job first starts. xdeepfm's programs must be on the PATH.
# The job is queued again if the day is late or a stage fails, up to RETRIES times, each after
# RETRY_DELAY. Slurm itself does so if it is preempted or loses a node.
#SBATCH --job-name=xdeepfm
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@900
set -euo pipefail

# The job's comment outlives a restart, which may come after midnight.
day=${2:-$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%k | grep -Eo 'day=[0-9-]{10}' | cut -c5- || true)}
if [ -z "$day" ]; then
  day=$(date -u -d yesterday +%F)
  scontrol update JobId="$SLURM_JOB_ID" Comment="day=$day"
fi
retrain=("$1" --date "$day")
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# A refusal (3) is final. A late day (2) is waited for, and any other failure is tried thrice more.
try_again() {
  local status=$? most=3
  [ "$status" != 2 ] || most=${RETRIES:-40}
  if [ "$status" != 3 ] && [ "${SLURM_RESTART_COUNT:-0}" -lt "$most" ]; then
    trap '' TERM
    scontrol requeue "$SLURM_JOB_ID"
    scontrol update JobId="$SLURM_JOB_ID" StartTime="now+${RETRY_DELAY:-30minutes}"
  fi
  exit "$status"
}
trap try_again ERR

xdeepfm retrain "${retrain[@]}" --stage check
xdeepfm retrain "${retrain[@]}" --stage preprocess
# On SIGTERM the ranks save, and the requeued job continues from there. --signal sends it 15 minutes
# before the time limit. On preemption they have the partition's GraceTime, so set that as long.
ranks=${SLURM_GPUS_ON_NODE:-${RANKS_PER_NODE:-1}}
if [ "$SLURM_JOB_NUM_NODES" = 1 ]; then
  # torchrun's store listens on every interface, so one node trains without it.
  srun xdeepfm retrain "${retrain[@]}" --stage train "train.nproc=$ranks"
else
  srun --kill-on-bad-exit torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$ranks" \
    --max-restarts=3 --shutdown-timeout=840 \
    --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" --rdzv-endpoint="$first_node:${RDZV_PORT:-29400}" \
    -m xdeepfm.jobs.retrain "${retrain[@]}" --stage train
fi
xdeepfm retrain "${retrain[@]}" --stage gate
