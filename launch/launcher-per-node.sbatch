#!/usr/bin/env bash
# One `accelerate launch` on each node. The job saves when it is pre-empted or out of time, and requeues itself.
#   sbatch launch/launcher-per-node.sbatch CONFIG... [--set key=value]...
#SBATCH --job-name=scaletrain
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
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

export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=1800 # the launcher would kill a save after 30 s
ulimit -n hard # the launcher on the first node keeps connections to every rank
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
ranks=$((SLURM_NNODES * ${RANKS_PER_NODE:-${SLURM_GPUS_PER_NODE##*:}}))

# `exec`, because a shell between srun and the launcher would die of SIGTERM and end the step.
# shellcheck disable=SC2016
srun --kill-on-bad-exit=1 bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launcher \
  --multi_gpu --same_network --mixed_precision no --dynamo_backend no --quiet \
  --num_machines "$SLURM_NNODES" --num_processes "$ranks" --max_restarts "${MAX_RESTARTS:-0}" \
  --main_process_ip "$first_node" --main_process_port "$MASTER_PORT" -m scaletrain train "$@"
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
