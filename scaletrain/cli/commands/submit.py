"""Queue a run on SLURM. The job saves when it is pre-empted or out of time, and requeues itself."""

import argparse
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

from scaletrain.cli.common import add_config, at_least, check_task
from scaletrain.config.folders import require_password
from scaletrain.config.loading import given_values, load_config
from scaletrain.config.sections.parallel import ParallelConfig
from scaletrain.config.units import parse_duration
from scaletrain.distributed.mesh import Mesh
from scaletrain.errors import ScaletrainError, UsageError, explained
from scaletrain.launch.slurm import ACCELERATE_SETTINGS, Job, fits_a_directive, log_pattern

_PLAIN = ("partition", "account", "qos", "constraint", "mem", "cpus_per_task")  # sbatch's own, passed on as they are
_OURS = ("nodes", "ntasks", "ntasks-per-node", "gpus-per-node", "time", "signal", "no-requeue", "wrap", "array")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--nodes", type=int, default=1, metavar="N")
    parser.add_argument("--gpus-per-node", default="1", metavar="[TYPE:]G", help="0 for CPUs; default: 1")
    parser.add_argument("--ranks-per-node", type=int, metavar="R", help="default: one for each GPU")
    parser.add_argument("--time", required=True, metavar="T", help="the limit of one start, such as 12:00:00")
    parser.add_argument("--job-name", metavar="NAME", help="default: the name of the output folder")
    for name in _PLAIN:
        parser.add_argument(f"--{name.replace('_', '-')}", help="as in sbatch")
    parser.add_argument(
        "--sbatch", action="append", default=[], metavar="OPTION", help="any other: --sbatch=--exclusive"
    )
    parser.add_argument("--setup", action="append", default=[], metavar="COMMAND", help="such as 'module load cuda'")
    parser.add_argument(
        "--launcher", choices=["accelerate", "srun"], default="accelerate", help="srun: a task per rank"
    )
    parser.add_argument("--warn-seconds", type=int, metavar="S", help="time to save in, before the limit; default: 120")
    parser.add_argument("--max-restarts", "--max_restarts", type=int, default=0, metavar="N", help="after failures")
    parser.add_argument("--dry-run", action="store_true", help="print the batch script, and change nothing")


def run(arguments: argparse.Namespace) -> int:
    at_least(1, nodes=arguments.nodes, ranks_per_node=arguments.ranks_per_node, warn_seconds=arguments.warn_seconds)
    at_least(0, max_restarts=arguments.max_restarts)
    gpus = _gpu_count(arguments.gpus_per_node)
    per_node = arguments.ranks_per_node or gpus or 1
    if 0 < gpus < per_node:
        raise UsageError(f"--ranks-per-node is {per_node}, but each rank needs one of the {gpus} GPU(s) to itself.")
    ranks = arguments.nodes * per_node
    config = load_config(arguments.configs, arguments.set, ranks)
    _check_axes(config.parallel, ranks, per_node)

    output = Path(config.output_dir).expanduser().absolute()
    folder = output / "slurm" / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    through_accelerate = arguments.launcher == "accelerate" and ranks > 1
    options = [f"--job-name={arguments.job_name or output.name}"]
    options += _resources(arguments, gpus, per_node, through_accelerate)
    options += _timing(arguments)
    options += ["--requeue", "--open-mode=append", f"--output={log_pattern(folder)}"]
    options += [_passed_on(option) for option in arguments.sbatch]
    require_password(config.checkpoint.mirror or "")
    check_task(config)

    job = Job(
        options=options,
        setup=arguments.setup,
        python=sys.executable,
        working_folder=Path.cwd(),
        folder=folder,
        ranks_per_node=per_node,
        max_restarts=arguments.max_restarts,
        through_accelerate=through_accelerate,
    )
    if arguments.dry_run:
        print(job.script(), end="")
        return 0
    number = _submit(job, json.dumps(given_values(config), indent=2) + "\n")
    print(f"Submitted job {number}. Its script, frozen config and log are in {folder}")
    return 0


def _check_axes(parallel: ParallelConfig, ranks: int, per_node: int) -> None:
    """What the job would refuse, after its wait in the queue."""
    mesh = Mesh(0, ranks).divided(parallel.context, parallel.tensor)
    misfit = mesh.node_misfit(per_node)
    if misfit:
        raise UsageError(f"{misfit} Change it, or --gpus-per-node.")


def _gpu_count(gpus_per_node: str) -> int:
    match = re.fullmatch(r"(?:[\w.-]+:)?([0-9]+)", gpus_per_node)
    if not match:
        raise UsageError(f"--gpus-per-node should look like 8 or h100:8, not {gpus_per_node!r}.")
    return int(match[1])


def _resources(arguments: argparse.Namespace, gpus: int, ranks_per_node: int, through_accelerate: bool) -> list[str]:
    """sbatch's options for what the job runs on."""
    if through_accelerate:  # one task on each node starts that node's ranks
        tasks_per_node = 1
        ranks_per_task = ranks_per_node
    else:
        tasks_per_node = ranks_per_node
        ranks_per_task = 1
    options = [f"--nodes={arguments.nodes}", f"--ntasks-per-node={tasks_per_node}"]
    cores_per_rank = 1
    if gpus:
        options.append(f"--gpus-per-node={arguments.gpus_per_node}")
        cores_per_rank = 4
    if arguments.cpus_per_task is None:  # SLURM's default of one core would starve the ranks and their loaders
        arguments.cpus_per_task = cores_per_rank * ranks_per_task
    for name in _PLAIN:
        value = getattr(arguments, name)
        if value:
            options.append(f"--{name.replace('_', '-')}={value}")
    return options


def _timing(arguments: argparse.Namespace) -> list[str]:
    """sbatch's options for the time limit, and for the signal that leaves time to save before it."""
    seconds = parse_duration(arguments.time)
    if not seconds:
        raise UsageError(f"--time should look like 90 (minutes), 12:00:00 or 2-00:00:00, not {arguments.time!r}.")
    warning = arguments.warn_seconds or max(1, min(120, seconds // 4))
    if warning >= min(seconds, 2**16):
        raise UsageError(f"--warn-seconds {warning} leaves no time to train in {arguments.time}. Lower it.")
    return [f"--time={arguments.time}", f"--signal=TERM@{warning}"]


def _passed_on(option: str) -> str:
    """The value of one --sbatch, as an option of sbatch."""
    match = re.fullmatch(r"(?:--)?([a-z][a-z-]+)(=.*)?", option, re.DOTALL)
    if not match:
        raise UsageError(f"--sbatch takes a long option, such as --sbatch=--mail-type=END, not {option!r}.")
    name, value = match.groups(default="")
    if name in _OURS:
        raise UsageError(f"--sbatch can't set --{name}, which the job depends on. See scaletrain submit --help.")
    return f"--{name}{value}"


def _submit(job: Job, config: str) -> str:
    """Write the job's folder, queue the job, and return its number."""
    if not shutil.which("sbatch"):
        raise UsageError("There is no sbatch on this machine. Submit from a login node, or look with --dry-run.")
    with explained(f"write to {job.folder}", UsageError):
        job.folder.mkdir(parents=True)
        # Private, because a mirror's URL may hold a password.
        with open(job.folder / "config.json", "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(config)
        if job.through_accelerate:
            (job.folder / "accelerate.yaml").write_text(ACCELERATE_SETTINGS)
        script = job.folder / "job.sbatch"
        script.write_bytes(os.fsencode(job.script()))
    unwritable = [option for option in job.options if not fits_a_directive(option)]
    result = subprocess.run(["sbatch", "--parsable", *unwritable, script], capture_output=True, text=True)
    if result.returncode:
        raise ScaletrainError(f"SLURM refused {script}: {result.stderr.strip()}")
    print(result.stderr, end="", file=sys.stderr)
    return result.stdout.strip().partition(";")[0]
