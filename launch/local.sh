#!/usr/bin/env bash
# Train on this machine through `accelerate launch`, on GPUs or CPUs.
#   launch/local.sh RANKS CONFIG... [--set key=value]...
set -euo pipefail
ranks=${1:?usage: launch/local.sh RANKS CONFIG... [--set key=value]...}
shift

flags=(--num_processes "$ranks" --num_machines 1 --mixed_precision no --dynamo_backend no)
if ((ranks > 1)); then
  # --multi_gpu is what starts several ranks, on CPUs too. With --cpu, Accelerate starts one.
  flags+=(--multi_gpu --main_process_port "${PORT:-29500}")
fi
exec accelerate launch "${flags[@]}" -m scaletrain train "$@"
