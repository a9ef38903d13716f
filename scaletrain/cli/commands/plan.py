"""Work out what each backend needs and what fits, with no GPU and without allocating the model."""

import argparse
import json
import re
import textwrap
from collections.abc import Iterator
from typing import Any

from scaletrain.cli.common import add_config, at_least, show
from scaletrain.config.loading import load_config
from scaletrain.config.units import NUMBER, parse_bytes

_WIDTH = 120
_LEAST_MEMORY = 1000  # bytes; less is most likely a size without its unit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser, optional=True)
    parser.add_argument("--ranks", type=int, default=1, metavar="N")
    parser.add_argument("--memory", metavar="SIZE", help="of one device, such as 80GB")
    parser.add_argument(
        "--params", type=_parameters, metavar="N", help="in place of a config: a model's size, under AdamW"
    )
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], type=str.lower)
    parser.add_argument("--sequence-length", type=_tokens, metavar="N", help="tokens in an example: 8192 or 128k")
    parser.add_argument("--batch-size", type=int, metavar="N", help="examples in a step, in place of the config's")
    parser.add_argument("--context", type=int, metavar="N", help="plan with this size of parallel.context")
    parser.add_argument("--tensor", type=int, metavar="N", help="plan with this size of parallel.tensor")
    parser.add_argument("--node-size", type=int, metavar="N", help="the ranks of a node; default: up to 8")
    parser.add_argument("--json", action="store_true")


def _parameters(text: str) -> float:
    return _amount(text, {"k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}, "8e9 or 8B")


def _tokens(text: str) -> int:
    """As on model cards, 128k is 131,072."""
    tokens = _amount(text, {"k": 2**10, "m": 2**20}, "8192 or 128k")
    if not tokens.is_integer():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of tokens")
    return int(tokens)


def _amount(text: str, units: dict[str, float], examples: str) -> float:
    plain = re.sub(r"(?<=\d)(_(?=\d)|,(?=\d{3}(?!\d)))", "", text.strip().lower())  # without its digits' grouping
    match = re.fullmatch(rf"(?P<number>{NUMBER})(?P<unit>[{''.join(units)}]?)", plain)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number such as {examples}")
    return float(match["number"]) * units.get(match["unit"], 1)


def run(arguments: argparse.Namespace) -> int:
    sizes = {name: getattr(arguments, name) for name in ("ranks", "sequence_length", "batch_size", "node_size")}
    axes = {axis: getattr(arguments, axis) for axis in ("context", "tensor")}
    at_least(1, **sizes, **axes)

    from scaletrain.tools.planner import overrides, plan

    config = None
    replacing: dict[str, Any] = {
        "precision": arguments.precision,
        "batch_size": sizes.pop("batch_size"),
        "parallel": {axis: size for axis, size in axes.items() if size},
    }
    if arguments.configs:  # in one go, since another tool's file gives batch sizes that depend on the layout
        config = load_config(arguments.configs, [*arguments.set, *overrides(**replacing)], arguments.ranks)
        replacing = {}

    report = plan(config, memory=arguments.memory, params=arguments.params, **replacing, **sizes)
    for slip in _slips(arguments):
        report["note"] = f"{report.get('note', '')} {slip}".strip()
    show(arguments, report, _describe(report))
    return 0


def _slips(arguments: argparse.Namespace) -> Iterator[str]:
    """Flags that are valid, but hardly do what was meant."""
    if arguments.set and not arguments.configs:
        yield "--set changes only a config. With --params, use --context, --tensor, --batch-size or --precision."
    if arguments.memory and parse_bytes(arguments.memory) < _LEAST_MEMORY:
        yield f"--memory {arguments.memory} is in bytes. Give the size with its unit, as in 80GB."


def _describe(report: dict[str, Any]) -> str:
    from scaletrain.reporting.console import human_bytes

    backends = {name: entry for name, entry in report.items() if name not in ("recommended", "note")}
    common = report["ddp"]  # for the figures that are the same on every backend
    has_budget = "recommended" in report
    lines = [
        _state_table(backends),
        f"A checkpoint takes {human_bytes(common['checkpoint_bytes'])}. Traffic is for one step.",
        f"Background saves take another {human_bytes(common['save_buffer_bytes'])} of each rank's host memory.",
    ]
    if "parallel" in common:
        lines.insert(0, f"With parallel {json.dumps(common['parallel'])}:")
    for key, title in (("without_checkpointing", "Without"), ("with_checkpointing", "With")):
        if common.get(key):
            lines.append(f"\n{title} activation checkpointing, at micro-batches of {common[key]['micro_batch_size']}:")
            lines.append(_activation_table(backends, key, has_budget))
            if "offloaded_bytes" in common[key]:
                offloaded = human_bytes(common[key]["offloaded_bytes"])
                lines.append(f"Activation offload keeps another {offloaded} in each rank's host memory.")
    refusals = [entry["refused"] for entry in backends.values() if "refused" in entry]
    all_refuse = len(refusals) == len(backends)
    if refusals and not all_refuse:
        lines.append(refusals[0])
    lines.append(textwrap.fill(report.get("note", ""), _WIDTH, break_on_hyphens=False))

    if all_refuse:  # no memory would help
        lines.append(f"Nothing is recommended. {refusals[0]}")
    elif not has_budget:
        lines.append("Add --memory to see what fits.")
    elif not report["recommended"]:
        lines.append("Nothing fits. Use more ranks, bf16, shorter examples or smaller blocks.")
    else:
        lines.append("Likely the fastest that fits:")
        lines.append(json.dumps(report["recommended"]))
    return "\n".join(lines)


def _state_table(backends: dict[str, Any]) -> str:
    from scaletrain.reporting.console import human_bytes, table

    columns = ["weights", "gradients", "optimizer", "buffers", "host", "communicated"]
    rows = [["for each rank", *columns]]
    for name, entry in backends.items():
        sizes = [human_bytes(entry[f"{column}_bytes"]) for column in columns]
        rows.append([name, *sizes])
    return table(rows)


def _activation_table(backends: dict[str, Any], key: str, has_budget: bool) -> str:
    from scaletrain.reporting.console import human_bytes, table

    last_title = "largest micro-batch" if has_budget else ""
    rows = [["", "activations", "peak", last_title]]
    for name, entry in backends.items():
        figures = entry[key]
        largest = str(figures.get("largest_micro_batch", ""))
        if "refused" in entry:
            largest = "refused"
        rows.append([name, human_bytes(figures["activation_bytes"]), human_bytes(figures["peak_bytes"]), largest])
    return table(rows)
