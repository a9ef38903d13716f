"""Refuses a launch that would quietly train something other than what was asked for."""

import os
import re

import psutil

from scaletrain.config.schema import Config
from scaletrain.errors import UsageError


def launcher_flag(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("true", "1", "yes")


def check_launcher(config: Config) -> None:
    _check_ranks()
    name = config.backend.name
    for variable, flag, family, example in (
        ("ACCELERATE_USE_FSDP", "FSDP", ("fsdp", "hsdp"), "fsdp"),
        ("ACCELERATE_USE_DEEPSPEED", "DeepSpeed", ("zero",), "zero2"),
    ):
        if launcher_flag(variable) and not name.startswith(family):
            raise UsageError(
                f"The launcher asks for {flag}, but the config's backend is {name}. "
                f"Add --set backend={example}, or launch with --multi_gpu."
            )
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
    if precision not in ("no", config.precision):
        raise UsageError(
            f"The launcher asks for {precision}, but the config's precision is {config.precision}. "
            f"Add --set precision={precision}, or launch with --mixed_precision no."
        )


def _check_ranks() -> None:
    """Some launchers start processes that never join, or fewer than they were asked for."""
    if "WORLD_SIZE" in os.environ:
        if int(os.environ["WORLD_SIZE"]) > 1 and (
            missing := [v for v in ("RANK", "LOCAL_RANK") if v not in os.environ]
        ):
            raise _alone(f"WORLD_SIZE is set but {missing[0]} is not", int(os.environ["WORLD_SIZE"]))
        return
    for variable in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"):
        if (copies := int(os.environ.get(variable, "1"))) > 1:
            raise _alone(f"This is one of {copies} processes ({variable}) that were not told of each other", copies)
    if (wanted := _processes_asked_of_accelerate()) > 1:
        raise _alone(f"`accelerate launch` was asked for {wanted} processes, but started this one alone", wanted)


def _processes_asked_of_accelerate() -> int:
    # With --cpu, or without --multi_gpu on a machine that has no GPU, the number reaches no variable.
    try:
        command = " ".join(psutil.Process(os.getppid()).cmdline())
    except psutil.Error:
        return 1
    if not re.search(r"accelerate(\.commands\.|-|\S* )launch ", command):
        return 1
    return max(map(int, re.findall(r"--num[-_](?:processes|machines)[= ](\d+)", command)), default=1)


def _alone(cause: str, ranks: int) -> UsageError:
    return UsageError(
        f"{cause}, so it would train by itself. On GPUs or CPUs, run:\n"
        f"  accelerate launch --multi_gpu --num_processes {ranks} -m scaletrain train CONFIG...\n"
        f"or, on one machine: scaletrain train CONFIG... --nproc {ranks}"
    )
