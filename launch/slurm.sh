#!/usr/bin/env bash
# Runs biat_tsc on a Slurm cluster's GPU nodes. From the checkout:
#
#   sbatch [SBATCH_OPTION...] launch/slurm.sh ARGUMENT...
#
#SBATCH --job-name=biat_tsc
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --mem-per-cpu=4G
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

exit_with_error() {
  echo "$*" >&2
  exit 2
}

[[ -n ${SLURM_JOB_ID:-} && $# -gt 0 ]] ||
  exit_with_error "usage: sbatch launch/slurm.sh ARGUMENT..."

# Slurm runs a copy of this file, so its own path does not lead to the checkout.
host=${BIAT_TSC_CHECKOUT:-${SLURM_SUBMIT_DIR:-$PWD}}/launch/host.sh
[[ -f $host ]] ||
  exit_with_error "$host is missing. Submit from the checkout, or set BIAT_TSC_CHECKOUT."

[[ -n ${SLURM_NTASKS_PER_NODE:-} && -n ${SLURM_CPUS_PER_TASK:-} ]] ||
  exit_with_error "Submit with sbatch, or allocate with --ntasks-per-node and --cpus-per-task."

# JAX gives a node's nth task its nth GPU: more tasks would crash, fewer would leave GPUs idle.
[[ ${SLURM_GPUS_ON_NODE:-$SLURM_NTASKS_PER_NODE} == "$SLURM_NTASKS_PER_NODE" ]] ||
  exit_with_error "Each GPU needs one task. Submit with --ntasks-per-node=$SLURM_GPUS_ON_NODE."

extra=${BIAT_TSC_CUDA:-cuda}
bash "$host" --install-only "$extra"

# srun reports its tasks' highest status, so a task that aborted after losing a peer (134) must
# not hide the peer's status. Slurm may signal only this shell, and a signal interrupts `wait`.
# shellcheck disable=SC2329 # srun's shells call it.
run_task() {
  local status signaled=true
  trap 'signaled=true; kill -TERM $!' TERM
  bash "$@" &
  while "$signaled"; do
    signaled=false
    wait $!
    status=$?
  done
  exit $((status == 134 ? 1 : status))
}

# --signal reaches the tasks alone. scancel and preemption reach this shell too, which ignores them.
trap : TERM

# The first task to exit must not interrupt another's save. The arguments are passed as one word,
# because srun reads a lone colon as the start of another job component.
for ((retries = ${BIAT_TSC_RETRIES:-3}; ; retries--)); do
  status=0
  BIAT_TSC_DISTRIBUTED=1 srun --export=ALL --kill-on-bad-exit=0 \
    --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    bash -c "$(declare -f run_task); run_task $(printf '%q ' "$host" "$extra" "$@")" || status=$?
  ((status == 75 && retries > 0)) || break
  echo "Restarting after a transient error." >&2
  sleep 30
done
((status == 143)) || exit "$status"

# An array's last task has the array's own id, which would requeue all of it.
job=$SLURM_JOB_ID
[[ -z ${SLURM_ARRAY_JOB_ID:-} ]] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID

if ((${SLURM_RESTART_COUNT:-0} >= ${BIAT_TSC_MAX_REQUEUES:-20})); then
  echo "Stopped at the limit set by BIAT_TSC_MAX_REQUEUES. Submit again to resume." >&2
elif [[ $(squeue --noheader --jobs="$job" --format=%T) == RUNNING ]]; then # Not cancelled.
  scontrol requeue "$job"
fi
exit "$status"
