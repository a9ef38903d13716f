"""The environment variables of ranks that this process starts on its own machine."""

import secrets

import psutil

from scaletrain.distributed.device import usable_cores


def host_defaults(nproc: int) -> dict[str, str]:
    """How `nproc` ranks share the machine: each has its part of the cores, and they talk over loopback."""
    defaults = {"OMP_NUM_THREADS": str(max(1, usable_cores() // nproc))}
    if "lo" in psutil.net_if_addrs():
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    return defaults


def meeting_variables(nproc: int, port: int) -> dict[str, str]:
    """Where the ranks meet, and how many they are."""
    return {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(nproc),
        "LOCAL_WORLD_SIZE": str(nproc),
    }


def torchrun_variables(nproc: int, port: int) -> list[dict[str, str]]:
    """For each rank, what torchrun sets on one machine. As there, the launcher serves the store at `port`."""
    shared = meeting_variables(nproc, port) | {
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "ROLE_WORLD_SIZE": str(nproc),
        "TORCHELASTIC_RUN_ID": secrets.token_hex(8),
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    return [shared | dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)) for rank in range(nproc)]
