#!/usr/bin/env bash
# Train on several machines. Run this on each, with its own NODE number from 0. HOST is the address of node 0.
#   launch/multi-node.sh HOST NODES NODE RANKS_PER_NODE CONFIG... [--set key=value]...
set -euo pipefail
(($# >= 5)) || { echo "usage: $0 HOST NODES NODE RANKS_PER_NODE CONFIG... [--set key=value]..." >&2; exit 2; }
host=$1 nodes=$2 node=$3 ranks_per_node=$4
shift 4

export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-1800} # or a save is killed after 30 s
ulimit -n hard # the launcher on node 0 keeps connections to every rank
exec accelerate launch --config_file "${ACCELERATE_CONFIG:-$(dirname "$0")/accelerate/plain.yaml}" --quiet \
  --num_machines "$nodes" --machine_rank "$node" --num_processes $((nodes * ranks_per_node)) \
  --main_process_ip "$host" --main_process_port "${PORT:-29500}" --max_restarts "${MAX_RESTARTS:-0}" \
  -m scaletrain train "$@"
