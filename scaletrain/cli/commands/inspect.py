"""List a run's checkpoints: their steps, sizes and the layouts that wrote them."""

import argparse
from pathlib import Path

from scaletrain.errors import ScaletrainError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="RUN_OR_CHECKPOINT")
    parser.add_argument("--verify", action="store_true", help="check every byte against its checksum")


def run(arguments: argparse.Namespace) -> int:
    """Exits with 1 if a checkpoint is damaged."""
    from scaletrain.checkpoint.folder.store import Store, find_checkpoints
    from scaletrain.checkpoint.reader import Checkpoint
    from scaletrain.checkpoint.tensorfile import DamagedError
    from scaletrain.reporting.console import human_bytes

    manifest, failed, best = None, False, Store(arguments.source).best().get("step")
    for path in reversed(find_checkpoints(arguments.source)):
        try:
            checkpoint = Checkpoint(path)
            checkpoint.verify() if arguments.verify else checkpoint.check_files()
        except ScaletrainError as error:
            print(f"{path.name}  {'DAMAGED' if isinstance(error, DamagedError) else 'UNREADABLE'}: {error}")
            failed = True
            continue
        manifest, layout = checkpoint.manifest, checkpoint.manifest.layout
        facts = [f"step {manifest.step}", human_bytes(manifest.nbytes)]
        facts += [f"{layout.backend} on {layout.ranks} rank(s), {layout.precision}", f"{manifest.saved_at[:19]} UTC"]
        print(
            "  ".join(
                [
                    path.name,
                    *facts,
                    *["milestone"] * manifest.milestone,
                    *["best"] * (manifest.step == best),
                    *["verified"] * arguments.verify,
                ]
            )
        )
    for path in Store(arguments.source).damaged():
        print(f"{path.name}  set aside")
    if manifest:
        data = manifest.data
        whole = "a stream" if data.size is None else f"{data.size:,}"
        print(f"\nAt step {manifest.step}: epoch {data.epoch + 1}, example {data.offset:,} of {whole}")
        for name, model in manifest.models.items():
            tensors = [manifest.tensors[key] for key in set(model.tensors.values())]
            size = human_bytes(sum(tensor.nbytes for tensor in tensors))
            print(f"model {name}: {sum(tensor.numel for tensor in tensors):,} values in {len(tensors)} tensors, {size}")
        for name, optimizer in manifest.optimizers.items():
            print(f"optimizer {name}: {optimizer.type}, {len(optimizer.groups)} group(s)")
        print("written with " + ", ".join(f"{name} {version}" for name, version in manifest.libraries.items()))
    return int(failed)
