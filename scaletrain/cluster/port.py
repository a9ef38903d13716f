"""Prints a port for a SLURM job's ranks to meet on: `python -m scaletrain.cluster.port`."""

import os
import secrets
import socket

# Below the range that the kernel hands out, so that no outgoing connection takes the port before the ranks do.
_FIRST = 15000
_COUNT = 15000


def free_port(job: int) -> int:
    """Jobs that start together both find a port free, so each begins its search at one of its own."""
    for turn in range(_COUNT):
        port = _FIRST + (job + 1009 * turn) % _COUNT
        with socket.socket() as probe:
            try:
                probe.bind(("", port))
            except OSError:
                continue
        return port
    raise SystemExit("No port is free on this node.")


def free_local_port() -> int:
    """A free port for ranks that are started outside a SLURM job."""
    return free_port(secrets.randbelow(_COUNT))


if __name__ == "__main__":
    job_id = int(os.environ.get("SLURM_JOB_ID", os.getpid()))
    print(free_port(job_id))
