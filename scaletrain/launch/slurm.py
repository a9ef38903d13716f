"""Writes the batch script of a job that requeues itself until its run is finished."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from scaletrain.errors import UsageError

_PROLOGUE = r"""
# The ranks get SIGTERM, save, and say in this file whether work is left. This shell has to outlive them.
trap : TERM
export SCALETRAIN_OUTCOME_FILE=$folder/.outcome-$SLURM_JOB_ID
rm -f "$SCALETRAIN_OUTCOME_FILE"
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=1800 # the launcher would kill a save after 30 s
ulimit -n hard # the launcher on the first node keeps connections to every rank
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
MASTER_PORT=$("$python" -m scaletrain.cluster.port) || exit
export MASTER_ADDR MASTER_PORT
"""
_ACCELERATE = r"""
# `exec`, because a shell between srun and the launcher would die of SIGTERM and end the step.
# shellcheck disable=SC2016
srun --kill-on-bad-exit=1 bash -c 'exec "$0" -m accelerate.commands.launch --machine_rank "$SLURM_NODEID" "$@"' \
  "$python" --config_file "$folder/accelerate.yaml" --quiet \
  --num_machines "$SLURM_NNODES" --num_processes $((SLURM_NNODES * ranks_per_node)) --max_restarts "$max_restarts" \
  --main_process_ip "$MASTER_ADDR" --main_process_port "$MASTER_PORT" -m scaletrain train "$config"
status=$?
"""
_SRUN = r"""
for ((attempt = 0; attempt <= max_restarts; attempt++)); do
  srun --kill-on-bad-exit=1 "$python" -m scaletrain train "$config"
  status=$?
  [[ $status == 0 || $status == 2 || -e $SCALETRAIN_OUTCOME_FILE ]] && break
done
"""
_EPILOGUE = r"""
outcome=$(cat "$SCALETRAIN_OUTCOME_FILE" 2>/dev/null)
rm -f "$SCALETRAIN_OUTCOME_FILE"
[[ $outcome == finished ]] && exit 0
# A cancelled job is no longer RUNNING, and requeueing would bring it back.
if [[ $outcome == requeue && $(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T) == RUNNING ]]; then
  echo "Requeueing job $SLURM_JOB_ID."
  exec scontrol requeue "$SLURM_JOB_ID"
fi
exit $((status ? status : 1))
"""
ACCELERATE_SETTINGS = "distributed_type: MULTI_GPU\nrdzv_backend: static\nsame_network: true\n"


@dataclass(frozen=True)
class Job:
    """A SLURM job: everything that its sbatch script is written from."""

    options: Sequence[str]  # of sbatch, such as "--nodes=2"
    setup: Sequence[str]  # shell commands
    python: str
    working_folder: Path
    folder: Path  # holds the script and the frozen config
    ranks_per_node: int
    max_restarts: int
    through_accelerate: bool
    config_name: str = "config.json"

    def script(self) -> str:
        """The text of the sbatch script."""
        variables: dict[str, object] = {
            "python": self.python,
            "folder": self.folder,
            "config": self.folder / self.config_name,
        }
        if self.through_accelerate:
            variables["ranks_per_node"] = self.ranks_per_node
            start_ranks = _ACCELERATE
        else:
            start_ranks = _SRUN
        variables["max_restarts"] = self.max_restarts

        lines = ["#!/usr/bin/env bash"]
        lines += [_directive(option) for option in self.options]
        lines += ["", f"cd {_quoted(str(self.working_folder))} || exit"]
        lines += self.setup
        lines += [f"{name}={_quoted(str(value))}" for name, value in variables.items()]
        return "\n".join(lines) + "\n" + _PROLOGUE + start_ranks + _EPILOGUE


def log_pattern(folder: Path) -> str:
    """The value of sbatch's --output that puts each job's log into `folder`."""
    if "\\" in str(folder):
        raise UsageError("SLURM can't write a log under a path with a backslash. Choose another output_dir.")
    escaped = str(folder).replace("%", "%%")
    return f"{escaped}/%j.log"


def fits_a_directive(option: str) -> bool:
    """An #SBATCH line can't hold a line break, so such an option goes on sbatch's command line."""
    return option.isprintable()


def _directive(option: str) -> str:
    if not fits_a_directive(option):
        return f"# Given to sbatch on its command line: {option!a}"
    name, equals, value = option.partition("=")
    if not re.fullmatch(r"[\w@%+=:,./-]*", value):  # sbatch expands nothing, but it splits at spaces and cuts at #
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH {name}{equals}{value}"


def _quoted(text: str) -> str:
    """On one line, so that no part of it can be taken for a directive."""
    if text.isprintable():
        return shlex.quote(text)
    raw = text.encode(errors="surrogateescape")
    return "$'" + "".join(_escaped(byte) for byte in raw) + "'"


def _escaped(byte: int) -> str:
    """As it is written within bash's $'...'."""
    if 32 <= byte < 127 and chr(byte) not in "'\\":
        return chr(byte)
    return f"\\x{byte:02x}"
