"""Who this process is among the ranks, whichever launcher started it."""

import os
import re

import psutil

from scaletrain.errors import UsageError

_MPI = [  # rank, size, local rank, local size
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
]
_TORCH = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


def launcher_flag(name: str) -> bool:
    """Whether the environment variable `name` is switched on."""
    return os.environ.get(name, "").lower() in ("true", "1", "yes")


def launched_ranks() -> int:
    """The world size, before any process group exists."""
    return int(rank_variables().get("WORLD_SIZE", "1"))


def shares_output() -> bool:
    """Whether all hosts print to one log."""
    return any(name in os.environ for name in ("SLURM_STEP_ID", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"))


def rank_variables() -> dict[str, str]:
    """torch's variables for this process, or none if it runs alone. Refuses ranks that would never join."""
    environment = os.environ
    if "WORLD_SIZE" in environment:
        return _from_torch()

    # With --cpu, or without --multi_gpu on a machine that has no GPU, these numbers reach no variable.
    wanted = max(int(accelerate_option(name) or 1) for name in ("num_processes", "num_machines"))
    for names in _MPI:
        size = int(environment.get(names[1], "1"))
        if size > 1 and all(name in environment for name in names):
            return _from_mpi(names)
    if wanted > 1:
        raise _alone(f"`accelerate launch` was asked for {wanted} processes, but started this one alone", wanted)

    # Under `srun --pty`, only the first task gets the shell.
    tasks = int(environment.get("SLURM_STEP_NUM_TASKS", "1"))
    if tasks > 1 and "SLURM_PTY_PORT" not in environment:
        try:
            return _from_slurm()
        except KeyError as error:
            raise _alone(f"This is one of {tasks} SLURM tasks, but {error.args[0]} is not set", tasks) from None

    for _, size_name, *_ in _MPI:
        copies = int(environment.get(size_name, "1"))
        if copies > 1:
            raise _alone(f"This is one of {copies} processes ({size_name}) that were not told of each other", copies)
    return {}


def accelerate_option(name: str) -> str | None:
    """A whole number given to the `accelerate launch` that started this process."""
    try:
        command = " ".join(psutil.Process(os.getppid()).cmdline())
    except psutil.Error:
        return None
    if not re.search(r"accelerate(\.commands\.|-|\S* )launch ", command):
        return None
    option = name.replace("_", "[-_]")
    match = re.search(rf"--{option}[= ](\d+)", command)
    if not match:
        return None
    return match[1]


def first_host(hosts: str) -> str:
    """The first of a SLURM list such as "gpu[03-05,9],cpu1"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def _from_torch() -> dict[str, str]:
    environment = os.environ
    size = int(environment["WORLD_SIZE"])
    if size > 1:
        for name in ("RANK", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"):
            if name not in environment:
                raise _alone(f"WORLD_SIZE is set but {name} is not", size)
    local_size = environment.get("LOCAL_WORLD_SIZE") or environment.get("LOCAL_SIZE")  # deepspeed's name
    return {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": local_size or str(size)}


def _from_slurm() -> dict[str, str]:
    environment = os.environ
    per_node = []
    for count, repeat in re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"]):  # as 4(x2),3
        per_node += [count] * int(repeat or 1)
    # Below the ports that the kernel hands out, and different for neighbouring jobs and steps.
    port = 15000 + (int(environment["SLURM_JOB_ID"]) + 1009 * int(environment["SLURM_STEP_ID"])) % 15000
    return {
        "RANK": environment["SLURM_PROCID"],
        "WORLD_SIZE": environment["SLURM_STEP_NUM_TASKS"],
        "LOCAL_RANK": environment["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": per_node[int(environment["SLURM_NODEID"])],
        "MASTER_ADDR": environment.get("MASTER_ADDR") or first_host(environment["SLURM_STEP_NODELIST"]),
        "MASTER_PORT": environment.get("MASTER_PORT") or str(port),
    }


def _from_mpi(names: tuple[str, ...]) -> dict[str, str]:
    variables = {torch_name: os.environ[mpi_name] for torch_name, mpi_name in zip(_TORCH, names, strict=True)}
    address = os.environ.get("MASTER_ADDR")
    if not address and variables["LOCAL_WORLD_SIZE"] != variables["WORLD_SIZE"]:
        raise UsageError("mpirun started ranks on several hosts. Tell them where rank 0 is: -x MASTER_ADDR=HOST")
    return variables | {"MASTER_ADDR": address or "127.0.0.1", "MASTER_PORT": os.environ.get("MASTER_PORT", "29500")}


def _alone(cause: str, ranks: int) -> UsageError:
    return UsageError(
        f"{cause}, so it would train by itself. On GPUs or CPUs, run:\n"
        f"  accelerate launch --multi_gpu --num_processes {ranks} -m scaletrain train CONFIG...\n"
        f"or, on one machine: scaletrain train CONFIG... --nproc {ranks}"
    )
