"""List a run's checkpoints: their steps, sizes and the layouts that wrote them."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from scaletrain.errors import ScaletrainError, abridge

if TYPE_CHECKING:
    from scaletrain.checkpoint.manifest import Manifest
    from scaletrain.checkpoint.reader import Checkpoint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="RUN_OR_CHECKPOINT")
    parser.add_argument("--verify", action="store_true", help="check every byte against its checksum")
    parser.add_argument("--base", type=Path, metavar="PATH", help="where LoRA's base model lies now, if it has moved")


def run(arguments: argparse.Namespace) -> int:
    """Exits with 1 if a checkpoint is damaged, or lacks its base model."""
    from scaletrain.checkpoint.folder.store import Store, find_checkpoints
    from scaletrain.checkpoint.reader import Checkpoint
    from scaletrain.checkpoint.tensorfile import DamagedError

    best_step = Store(arguments.source).best().get("step")
    newest = None
    failed = False
    checked: set[str] = set()  # a run's checkpoints share their base
    for path in reversed(find_checkpoints(arguments.source)):
        try:
            checkpoint = Checkpoint(path)
            if arguments.verify:
                checkpoint.verify()
            else:
                checkpoint.check_files()
            _check_base(checkpoint, arguments.base, arguments.verify, checked)
        except ScaletrainError as error:
            state = "DAMAGED" if isinstance(error, DamagedError) else "UNREADABLE"
            print(f"{path.name}  {state}: {error}")
            failed = True
            continue
        newest = checkpoint.manifest
        print(_summary(path, checkpoint.manifest, best_step, arguments.verify))
    for path in Store(arguments.source).damaged():
        print(f"{path.name}  set aside")
    if newest:
        _print_contents(newest)
    return int(failed)


def _check_base(checkpoint: "Checkpoint", place: Path | None, every_byte: bool, checked: set[str]) -> None:
    checkpoint.base.look_in(place)
    for key, tensor in checkpoint.manifest.base.items():
        record = tensor.model_dump_json()
        if record in checked:
            continue
        if every_byte:
            checkpoint.base.parts(key)
        else:
            checkpoint.base.located(key)
        checked.add(record)


def _summary(path: Path, manifest: "Manifest", best_step: int | None, verified: bool) -> str:
    from scaletrain.reporting.console import human_bytes

    layout = manifest.layout
    facts = [
        path.name,
        f"step {manifest.step}",
        human_bytes(manifest.nbytes),
        f"{layout.in_words()}, {layout.precision}",
        f"{manifest.saved_at[:19]} UTC",
    ]
    if manifest.milestone:
        facts.append("milestone")
    if manifest.step == best_step:
        facts.append("best")
    if verified:
        facts.append("verified")
    return "  ".join(facts)


def _print_contents(manifest: "Manifest") -> None:
    from scaletrain.checkpoint.base.reading import recorded_files
    from scaletrain.reporting.console import human_bytes

    data = manifest.data
    whole = "a stream"
    if data.size is not None:
        whole = f"{data.size:,}"
    print(f"\nAt step {manifest.step}: epoch {data.epoch + 1}, example {data.offset:,} of {whole}")
    for name, model in manifest.models.items():
        tensors = [manifest.described(key) for key in set(model.tensors.values())]
        values = sum(tensor.numel for tensor in tensors)
        size = human_bytes(sum(tensor.nbytes for tensor in tensors))
        print(f"model {name}: {values:,} values in {len(tensors)} tensors, {size}")
        base = {key: manifest.base[key] for key in model.tensors.values() if key in manifest.base}
        if base:
            values = sum(tensor.numel for tensor in base.values())
            print(f"  {values:,} of them are left to the base model: {abridge(recorded_files(base), 2)}")
    for name, optimizer in manifest.optimizers.items():
        print(f"optimizer {name}: {optimizer.type}, {len(optimizer.groups)} group(s)")
    print("written with " + ", ".join(f"{name} {version}" for name, version in manifest.libraries.items()))
