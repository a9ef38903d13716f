#!/usr/bin/env bash
# Train on this machine through `accelerate launch`, on GPUs or CPUs.
#   launch/local.sh RANKS CONFIG... [--set key=value]...
set -euo pipefail
ranks=${1:?usage: launch/local.sh RANKS CONFIG... [--set key=value]...}
shift

export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-1800} # or a save is killed after 30 s
flags=(--quiet --num_processes "$ranks" --num_machines 1 --mixed_precision no --dynamo_backend no)
if ((ranks > 1)); then
  # --multi_gpu is what starts several ranks, on CPUs too. With --cpu, Accelerate starts one.
  flags+=(--multi_gpu --main_process_port "${PORT:-29500}" --max_restarts "${MAX_RESTARTS:-0}")
fi
exec accelerate launch "${flags[@]}" -m scaletrain train "$@"
