"""What the benchmarks share: starting their own ranks, and reporting ratios."""

import math
import os
import statistics
import subprocess
import sys

import torch
from accelerate.state import AcceleratorState, GradientState

from scaletrain.cluster.port import free_local_port
from scaletrain.distributed.device import device_name


def start_ranks(count: int) -> None:
    """Run this script again on `count` ranks of one thread each, and exit. Does nothing in such a rank."""
    if "LOCAL_RANK" in os.environ:
        return
    port = str(free_local_port())
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(count), "--master-port", port]
    environment = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | dict(os.environ)
    sys.exit(subprocess.call([*launcher, *sys.argv], env=environment))


def forget_accelerate() -> None:
    """Allow a new Accelerator with other settings."""
    AcceleratorState._reset_state(True)
    GradientState._reset_state()


def hardware(device: torch.device, ranks: int) -> str:
    return f"{ranks} rank(s) on {device_name(device)}, torch {torch.__version__}"


def median_within(values: list[float], digits: int) -> str:
    """The median, and the order statistics that enclose the true one with 95% confidence."""
    ordered = sorted(values)
    outside = max(0, math.floor(len(values) / 2 - 0.98 * math.sqrt(len(values))) - 1)
    low, high = ordered[outside], ordered[-1 - outside]
    return f"{statistics.median(values):.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def spread(values: list[float], digits: int = 2) -> str:
    """The median, and the range."""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"
