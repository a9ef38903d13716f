"""Write a checkpoint's models as plain weight files, to OUT/<model>/."""

import argparse
from pathlib import Path

from scaletrain.config.units import parse_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="RUN_OR_CHECKPOINT", help="a run stands for its newest checkpoint")
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("--model", action="append", default=[], metavar="NAME", help="only this model; may be repeated")
    parser.add_argument("--format", choices=["safetensors", "pt"], default="safetensors", type=str.lower)
    parser.add_argument("--dtype", choices=["fp32", "bf16", "fp16"], type=str.lower, help="default: as stored")
    parser.add_argument("--max-shard-size", default="5GB", metavar="SIZE", help="default: %(default)s")
    parser.add_argument("--best", action="store_true", help="the run's best checkpoint, instead of its newest")
    parser.add_argument("--ema", action="store_true", help="the moving average of the weights")
    lora = parser.add_mutually_exclusive_group()
    lora.add_argument("--adapter", dest="lora", action="store_const", const="adapter", help="LoRA's adapter alone")
    lora.add_argument("--merge", dest="lora", action="store_const", const="merged", help="LoRA merged into its base")
    parser.add_argument("--base", type=Path, metavar="PATH", help="where LoRA's base model lies now, if it has moved")
    parser.add_argument("--optimizer", action="store_true", help="also write each optimizer as a torch state dict")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace files in the way, even if no export wrote them"
    )


def run(arguments: argparse.Namespace) -> int:
    from scaletrain.checkpoint.folder.store import best_checkpoint, open_newest
    from scaletrain.checkpoint.weights.export import export
    from scaletrain.distributed.device import DTYPES
    from scaletrain.reporting.console import human_bytes

    source = arguments.source
    if arguments.best:
        source = best_checkpoint(source)
    checkpoint = open_newest(source)
    checkpoint.base.look_in(arguments.base)
    files = export(
        checkpoint,
        arguments.out,
        models=arguments.model,
        file_format=arguments.format,
        dtype=DTYPES.get(arguments.dtype),
        max_shard_bytes=parse_bytes(arguments.max_shard_size),
        optimizers=arguments.optimizer,
        ema=arguments.ema,
        overwrite=arguments.overwrite,
        lora=arguments.lora or "both",
    )
    print(f"Exported step {checkpoint.manifest.step} from {checkpoint.path}:")
    for file in files:
        print(f"  {file}  {human_bytes(file.stat().st_size)}")
    if not arguments.ema and checkpoint.manifest.config.get("ema"):
        print("These are the trained weights. --ema takes their moving average.")
    return 0
