"""Train a few steps on each backend, with a resume in the middle, and compare them with one process."""

import argparse

from scaletrain.cli.common import add_config, at_least, show
from scaletrain.config.loading import load_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--backends", default="ddp,fsdp,zero3", help="default: %(default)s")
    parser.add_argument("--nproc", type=int, metavar="N", help="default: 2, or 1 on a machine with one GPU")
    parser.add_argument("--steps", type=int, default=6, help="default: %(default)s")
    parser.add_argument("--tolerance", type=float, help="default: 0.001 in fp32, and 0.2 in 16 bits")
    parser.add_argument("--json", action="store_true")


def run(arguments: argparse.Namespace) -> int:
    """Exits with 1 past the tolerance."""
    at_least(1, nproc=arguments.nproc)

    from scaletrain.reporting.console import human_bytes, table
    from scaletrain.tools.verification import default_ranks, verify

    config = load_config(arguments.configs, arguments.set, arguments.nproc or default_ranks())
    backends = [name.strip() for name in arguments.backends.split(",")]
    found = verify(
        config, backends=backends, nproc=arguments.nproc, steps=arguments.steps, tolerance=arguments.tolerance
    )
    rows = [["", "weights", "largest", "grad norm", "ms/step", "memory", ""]]
    for own in found["runs"]:
        if "error" in own:
            rows.append([own["name"], *[""] * 5, "FAILED"])
            continue
        gaps = [
            "NaN" if own[key] is None else f"{own[key]:.1e}"
            for key in ("weights", "largest_weight_difference", "grad_norm")
        ]
        costs = [f"{1000 * own['step_seconds']:.0f}", human_bytes(own["memory_bytes"])]
        rows.append([own["name"], *gaps, *costs, "ok" if own["passed"] else "DIFFERS"])
    lines = [table(rows), "`weights` is their difference as a share of how far they moved.", *found["remarks"]]
    lines += [f"{own['name']}: {own['error']}" for own in found["runs"] if "error" in own]
    lines += [f"Likely cause: {cause}" for cause in found["causes"]]
    show(
        arguments, found, "\n".join([*lines, f"{'Passed' if found['passed'] else 'Failed'} at {found['tolerance']:g}."])
    )
    return int(not found["passed"])
