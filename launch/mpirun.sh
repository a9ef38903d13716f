#!/usr/bin/env bash
# Train through Open MPI, one process for each rank. Run this on the first host of HOSTS, such as "a:8,b:8".
#   [HOSTS=...] launch/mpirun.sh RANKS CONFIG... [--set key=value]...
set -euo pipefail
ranks=${1:?usage: [HOSTS=a:8,b:8] launch/mpirun.sh RANKS CONFIG... [--set key=value]...}
shift

hosts=${HOSTS:-localhost:$ranks}
export MASTER_ADDR=${hosts%%[:,]*} MASTER_PORT=${PORT:-29500}
# By default a rank is bound to one core, which its loader workers would have to share.
exec mpirun -n "$ranks" --host "$hosts" --bind-to none -x MASTER_ADDR -x MASTER_PORT -x PATH scaletrain train "$@"
