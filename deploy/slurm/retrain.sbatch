#!/bin/bash
# One period of retraining:  sbatch --nodes=2 --gpus-per-node=8 retrain.sbatch CONFIG [PERIOD]
# The period is by default the last one that had ended when the job first started. xdeepfm's
# programs must be on the PATH. The file `crontab`, beside this one, submits it daily or hourly.
#
# The job queues itself again if the data is late, if a stage fails, or if its time runs out, and
# counts the three apart. Slurm itself does so if the job is preempted or loses a node.
#SBATCH --job-name=xdeepfm
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@900
set -euo pipefail

: "${PERIOD_HOURS:=24}"  # the config's retrain.period
: "${RETRY_DELAY:=30minutes}" "${MAX_WAITS:=40}" "${MAX_FAILURES:=3}" "${MAX_TIMEOUTS:=20}"

# Slurm warns this script 15 minutes before the time limit, so give the job well over that. The
# running stage then gets SIGTERM, on which the ranks save. For the same on preemption, the cluster
# needs a GraceTime as long, and to send the warning then too (send_user_signal in slurm.conf).
is_stopping=false
trap 'is_stopping=true; scancel --signal=TERM "$SLURM_JOB_ID" || true' USR1

# The job's comment outlives a restart, which may come in a later period.
comment=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%k)
if [[ $comment =~ ^period=([0-9T-]+),waits=([0-9]+),failures=([0-9]+),timeouts=([0-9]+)$ ]]; then
  read -r period waits failures timeouts <<<"${BASH_REMATCH[*]:1}"
else
  length=$((PERIOD_HOURS * 3600)) format=%FT%H waits=0 failures=0 timeouts=0
  [ "$PERIOD_HOURS" != 24 ] || format=%F
  period=${2:-$(date -u -d "@$((($(date +%s) / length - 1) * length))" "+$format")}
fi

save_state() {
  scontrol update JobId="$SLURM_JOB_ID" \
    Comment="period=$period,waits=$waits,failures=$failures,timeouts=$timeouts"
}

# Ends this attempt with a status, and queues the job again unless it has had its retries.
try_again() {
  local status=$1 delay=$RETRY_DELAY
  if [ "$status" = 3 ]; then  # a refusal is final
    exit 3
  elif $is_stopping; then
    ((++timeouts <= MAX_TIMEOUTS)) || exit "$status"
    delay=10seconds
  elif [ "$status" = 2 ]; then
    ((++waits <= MAX_WAITS)) || exit "$status"
  else
    ((++failures <= MAX_FAILURES)) || exit "$status"
  fi
  save_state
  trap '' TERM
  scontrol requeue "$SLURM_JOB_ID"
  scontrol update JobId="$SLURM_JOB_ID" StartTime="now+$delay"
  exit "$status"
}

# Runs a stage as a job step. It runs in the background, or bash would hold back the warning.
step() {
  local status=0
  ! $is_stopping || try_again 1
  srun "$@" &
  wait $! || status=$?
  if $is_stopping; then  # the warning ended the wait, and the step is still saving
    status=0
    wait $! || status=$?
  fi
  [ "$status" = 0 ] || try_again "$status"
}

save_state
retrain=("$1" --date "$period")
on_one_node=(--nodes=1 --ntasks=1 xdeepfm retrain "${retrain[@]}")
ranks=${SLURM_GPUS_ON_NODE:-${RANKS_PER_NODE:-1}}

step "${on_one_node[@]}" --stage check
step "${on_one_node[@]}" --stage preprocess
if [ "$SLURM_JOB_NUM_NODES" = 1 ]; then
  # torchrun's store listens on every interface, so one node trains without it.
  step "${on_one_node[@]}" --stage train "train.nproc=$ranks"
else
  first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
  step --kill-on-bad-exit python -m xdeepfm.jobs.torchrun --max-restarts=3 \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$ranks" \
    --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" --rdzv-endpoint="$first_node:${RDZV_PORT:-29400}" \
    -m xdeepfm.jobs.retrain "${retrain[@]}" --stage train
fi
step "${on_one_node[@]}" --stage gate
