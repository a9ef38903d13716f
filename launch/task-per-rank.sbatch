#!/usr/bin/env bash
# One SLURM task for each rank. The job saves when it is pre-empted or out of time, and requeues itself.
#   sbatch launch/task-per-rank.sbatch CONFIG... [--set key=value]...
#SBATCH --job-name=scaletrain
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --gpus-per-node=2
#SBATCH --time=12:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Load modules and activate the environment here.

# The ranks get SIGTERM, save, and say in this file whether work is left. This shell has to outlive them.
trap : TERM
export SCALETRAIN_OUTCOME_FILE=$PWD/.outcome-$SLURM_JOB_ID
rm -f "$SCALETRAIN_OUTCOME_FILE"
export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
MASTER_PORT=$(python -m scaletrain.cluster.port) || exit
export MASTER_PORT

srun --kill-on-bad-exit=1 scaletrain train "$@"
status=$?

outcome=$(cat "$SCALETRAIN_OUTCOME_FILE" 2>/dev/null)
rm -f "$SCALETRAIN_OUTCOME_FILE"
[[ $outcome == finished ]] && exit 0
# A cancelled job is no longer RUNNING, and requeueing would bring it back.
if [[ $outcome == requeue && $(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T) == RUNNING ]]; then
  echo "Requeueing job $SLURM_JOB_ID."
  exec scontrol requeue "$SLURM_JOB_ID"
fi
exit $((status ? status : 1))
