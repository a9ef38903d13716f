"""Work out what each backend needs and what fits, with no GPU and without allocating the model."""

import argparse
import json
from typing import Any

from scaletrain.cli.common import add_config, at_least, show
from scaletrain.config.loading import load_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser, optional=True)
    parser.add_argument("--ranks", type=int, default=1, metavar="N")
    parser.add_argument("--memory", metavar="SIZE", help="of one device, such as 80GB")
    parser.add_argument("--params", type=float, metavar="N", help="in place of a config: a model's size, under AdamW")
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], type=str.lower)
    parser.add_argument("--json", action="store_true")


def run(arguments: argparse.Namespace) -> int:
    at_least(1, ranks=arguments.ranks)
    config = load_config(arguments.configs, arguments.set, arguments.ranks) if arguments.configs else None

    from scaletrain.tools.planner import plan

    options = {name: getattr(arguments, name) for name in ("ranks", "memory", "params", "precision")}
    report = plan(config, **options)
    show(arguments, report, _describe(report))
    return 0


def _describe(report: dict[str, Any]) -> str:
    from scaletrain.reporting.console import human_bytes, table

    backends = {name: entry for name, entry in report.items() if name not in ("recommended", "note")}
    columns = ["weights", "gradients", "optimizer", "buffers", "host", "communicated"]
    rows = [["for each rank", *columns]]
    rows += [[name, *(human_bytes(entry[f"{key}_bytes"]) for key in columns)] for name, entry in backends.items()]
    lines = [
        table(rows),
        f"A checkpoint takes {human_bytes(report['ddp']['checkpoint_bytes'])}. Traffic is for one step.",
        f"Background saves take another {human_bytes(report['ddp']['save_buffer_bytes'])} of each rank's host memory.",
    ]
    for key, title in (("without_checkpointing", "Without"), ("with_checkpointing", "With")):
        if first := report["ddp"].get(key):
            lines.append(f"\n{title} activation checkpointing, at micro-batches of {first['micro_batch_size']}:")
            rows = [["", "activations", "peak", "largest micro-batch" * ("recommended" in report)]]
            for name, entry in backends.items():
                largest = "refused" if "refused" in entry else str(entry[key].get("largest_micro_batch", ""))
                rows.append(
                    [name, *(human_bytes(entry[key][f"{size}_bytes"]) for size in ("activation", "peak")), largest]
                )
            lines.append(table(rows))
    lines += [entry["refused"] for entry in backends.values() if "refused" in entry][:1]
    lines.append(report.get("note", ""))
    if "recommended" not in report:
        return "\n".join([*lines, "Add --memory to see what fits."])
    if not report["recommended"]:
        return "\n".join([*lines, "Nothing fits. Use more ranks, bf16, shorter examples or smaller blocks."])
    return "\n".join([*lines, "Likely the fastest that fits:", json.dumps(report["recommended"])])
