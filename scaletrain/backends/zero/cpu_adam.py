"""DeepSpeed's vectorised Adam for offloaded state, in place of torch's where it computes the same and builds."""

import logging
import os
import sysconfig
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from accelerate.utils import patch_environment
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.ops.op_builder import CPUAdamBuilder
from filelock import FileLock

from scaletrain.backends.optimizers.combined import CombinedOptimizer
from scaletrain.backends.optimizers.step_hooks import has_step_hooks
from scaletrain.distributed.world import World
from scaletrain.torch_internals import extension_build_folder

STACK_ACTIVITY = "compiling"  # for hang reports

log = logging.getLogger("scaletrain")


class CpuAdam(DeepSpeedCPUAdam):
    """DeepSpeed's CPU Adam, made to step the same after a resume as without one."""

    def __init__(self, groups: list[dict[str, Any]], adamw_mode: bool) -> None:
        # DeepSpeed spends over a second on the processor's name, only to warn about fp16 weights, which it never gets.
        with patch("cpuinfo.get_cpu_info", dict):
            super().__init__(groups, adamw_mode=adamw_mode)

    def step(self, closure: Any = None) -> None:
        for state in self.state.values():
            if "step" in state:
                state["step"] = int(state["step"])  # a tensor after a resume
        # The kernel keeps a running product of the betas, which rounds differently from the power that it takes
        # after a resume. A far-off step on a scrap tensor makes it take the power every time.
        scrap = [torch.zeros(1) for _ in range(4)]
        self.ds_opt_adam.adam_update(self.opt_id, 2**30, 0.0, 0.9, 0.999, 1e-8, 0.0, True, *scrap)
        super().step()


def with_cpu_adam(optimizer: torch.optim.Optimizer, world: World) -> torch.optim.Optimizer:
    """DeepSpeed's Adam over the same groups and state, or `optimizer` itself if that can't stand in for it."""
    if isinstance(optimizer, CombinedOptimizer):
        optimizer.members = [with_cpu_adam(member, world) for member in optimizer.members]
    if not _is_plain_adam(optimizer):
        return optimizer
    # Shards stepped by two kernels would round differently, so one rank's failure decides for all.
    failures = [failure for failure in world.all_gather(build()) if failure]
    if failures:
        log.warning("DeepSpeed's CPU Adam didn't build (%s), so torch's steps the offloaded state.", failures[0])
        return optimizer
    # The task may hold the first optimizer, so the two share their groups and their state.
    groups = optimizer.param_groups
    fast = CpuAdam(groups, adamw_mode=bool(groups[0].get("decoupled_weight_decay")))
    fast.state = optimizer.state
    return fast


def uses_cpu_adam(optimizer: torch.optim.Optimizer) -> bool:
    if isinstance(optimizer, CombinedOptimizer):
        return any(map(uses_cpu_adam, optimizer.members))
    return isinstance(optimizer, DeepSpeedCPUAdam)


def _is_plain_adam(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it does nothing that DeepSpeed's kernel doesn't."""
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        return False
    if has_step_hooks(optimizer) or "step" in vars(optimizer):
        return False
    groups = optimizer.param_groups
    kinds_of_decay = {group.get("decoupled_weight_decay") for group in groups}
    if len(kinds_of_decay) != 1:
        return False
    return not any(group["amsgrad"] or group["maximize"] for group in groups)


@cache
def build() -> str | None:
    """Compile the kernel unless it is cached. Returns why that failed, if it did."""
    builder = CPUAdamBuilder()
    # ninja is installed beside the interpreter, which is off the PATH unless the environment was activated.
    path = os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")])
    try:
        folder = Path(extension_build_folder(builder.name))
        with FileLock(folder / "scaletrain.lock"), patch_environment(PATH=path):
            # torch's own lock file outlives a killed build, and every later run would wait on it for ever.
            (folder / "lock").unlink(missing_ok=True)
            if not list(folder.glob("*.so")):
                log.info("Compiling DeepSpeed's CPU Adam. This takes a minute or two, once.")
            builder.load(verbose=False)
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        return f"{type(error).__name__}: {first_line:.200}"
    return None
