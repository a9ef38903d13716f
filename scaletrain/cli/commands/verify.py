"""Train a few steps on each backend, with a resume in the middle, and compare them with one process."""

import argparse
from typing import Any

from scaletrain.cli.common import add_config, at_least, show
from scaletrain.config.loading import load_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--backends", default="ddp,fsdp,zero3", help="default: %(default)s")
    parser.add_argument(
        "--nproc", type=int, metavar="N", help="default: 2, or 1 with one GPU, or what `parallel` takes"
    )
    parser.add_argument("--steps", type=int, default=6, help="default: %(default)s")
    parser.add_argument("--tolerance", type=float, help="default: 0.001 in fp32, and 0.2 in 16 bits")
    parser.add_argument("--json", action="store_true")


def run(arguments: argparse.Namespace) -> int:
    """Exits with 1 past the tolerance."""
    at_least(1, nproc=arguments.nproc)

    from scaletrain.tools.verification import default_ranks, verify

    config = load_config(arguments.configs, arguments.set, arguments.nproc or default_ranks())
    backends = [name.strip() for name in arguments.backends.split(",")]
    found = verify(
        config, backends=backends, nproc=arguments.nproc, steps=arguments.steps, tolerance=arguments.tolerance
    )
    show(arguments, found, _describe(found))
    return int(not found["passed"])


def _describe(found: dict[str, Any]) -> str:
    from scaletrain.reporting.console import table

    rows = [["", "weights", "largest", "grad norm", "ms/step", "memory", ""]]
    rows += [_row(trial) for trial in found["runs"]]
    lines = [table(rows), "`weights` is their difference as a share of how far they moved."]
    lines += found["remarks"]
    lines += [f"{trial['name']}: {trial['error']}" for trial in found["runs"] if "error" in trial]
    lines += [f"Likely cause: {cause}" for cause in found["causes"]]
    outcome = "Passed" if found["passed"] else "Failed"
    lines.append(f"{outcome} at {found['tolerance']:g}.")
    return "\n".join(lines)


def _row(trial: dict[str, Any]) -> list[str]:
    from scaletrain.reporting.console import human_bytes

    if "error" in trial:
        return [trial["name"], "", "", "", "", "", "FAILED"]
    return [
        trial["name"],
        _difference(trial["weights"]),
        _difference(trial["largest_weight_difference"]),
        _difference(trial["grad_norm"]),
        f"{1000 * trial['step_seconds']:.0f}",
        human_bytes(trial["memory_bytes"]),
        "ok" if trial["passed"] else "DIFFERS",
    ]


def _difference(value: float | None) -> str:
    if value is None:
        return "NaN"
    return f"{value:.1e}"
