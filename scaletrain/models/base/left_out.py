"""Which of a LoRA model's tensors a checkpoint leaves to the base model's files, and how a resume gets them back."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from scaletrain.checkpoint.base.kept_exports import note_use
from scaletrain.checkpoint.base.reading import BaseReader, other_base, recorded_files
from scaletrain.checkpoint.manifest import BaseTensor, Manifest
from scaletrain.checkpoint.weights.export_folder import read_mark
from scaletrain.checksums import checksum
from scaletrain.config.schema import Config
from scaletrain.distributed.world import World
from scaletrain.errors import UsageError, abridge
from scaletrain.models.base.origins import Origins, stamp
from scaletrain.models.base.quantized import QuantizedWeight
from scaletrain.models.base.temporary import temporary_folder_of
from scaletrain.pieces import Piece

log = logging.getLogger("scaletrain")


class LeftOut:
    """A tensor is left out for as long as no optimizer holds it, and neither it nor its file has changed.

    Args:
        frozen_pieces: Gives this rank's pieces of the tensors that no optimizer holds, by name.
    """

    def __init__(
        self,
        origins: Origins,
        quantized: Mapping[str, QuantizedWeight],
        frozen_pieces: Callable[[], Mapping[str, Piece]],
        world: World,
        config: Config,
    ) -> None:
        self._origins = dict(origins.tensors)
        self._include_base = config.checkpoint.include_base
        self._leaves_out = bool(origins.models) and not self._include_base
        self._run = Path(config.output_dir)
        self._quantized = quantized
        self._frozen_pieces = frozen_pieces
        self._world = world
        self._stamps = {file: origins.stamps[file] for file in recorded_files(self._origins)}
        self._forget_changed_files()
        self._as_read = self._checksums()  # of the tensors when they had their origins' values
        for key in self._written_since_reading():
            del self._as_read[key]
        self._is_lasting: dict[str, bool] = {}  # by file
        self._chosen: dict[str, BaseTensor] = {}  # for the checkpoint that is being saved
        self._to_quantize: list[Piece] = []  # from the checkpoint that is being loaded

    def choose(self) -> dict[str, BaseTensor]:
        """What the next checkpoint leaves out. Every rank must call this."""
        if not self._leaves_out:
            return {}
        self._forget_changed_files()
        unchanged = self._checksums().items() & self._as_read.items()
        self._look_at_new_files(recorded_files({key: self._origins[key] for key, _ in unchanged}))
        own = {(key, self._origins[key].sha256) for key, _ in unchanged if self._has_lasting_files(key)}
        everywhere = own.intersection(*self._world.all_gather(own))
        self._chosen = {key: self._origins[key] for key, _ in sorted(everywhere)}
        return self._chosen

    def to_save(self, pieces: list[Piece]) -> list[Piece]:
        """Those of `pieces` that are not left out, and the quantized weights that aren't. It follows `choose`."""
        saved = [piece for piece in pieces if piece.name not in self._chosen]
        for key, weight in self._quantized.items():
            if key not in self._chosen:
                saved.append(Piece.whole(key, weight.values().cpu(), self._world.rank, self._world.size))
        return saved

    def quantized_shapes(self) -> dict[str, tuple[int, ...]]:
        return {key: weight.shape for key, weight in self._quantized.items()}

    def load(self, manifest: Manifest, pieces: list[Piece]) -> list[Piece]:
        """Give the tensors that the checkpoint leaves out their values. Returns the pieces that it must fill itself."""
        self._check_quantization(manifest)
        wanted = self._at_present_addresses(manifest.base)
        as_read = {key for key, _ in self._checksums().items() & self._as_read.items()}
        to_read = {key: tensor for key, tensor in wanted.items() if key not in as_read or tensor != self._origins[key]}
        self._read(to_read, {piece.name: piece for piece in pieces})

        stored = [key for key in self._quantized if key not in wanted]
        self._to_quantize = [Piece.whole(key, torch.empty(self._quantized[key].shape), 0, 1) for key in stored]
        return [piece for piece in pieces if piece.name not in wanted] + self._to_quantize

    def finish_loading(self) -> None:
        while self._to_quantize:
            piece = self._to_quantize.pop()
            self._quantized[piece.name].take(piece.view)

    def _check_quantization(self, manifest: Manifest) -> None:
        for key, tensor in manifest.base.items():
            present = None
            if key in self._quantized:
                present = self._quantized[key].kind
            if present != tensor.quantization:
                raise UsageError(
                    f"The checkpoint was trained with quantize={tensor.quantization!r} for {key}, and the model now "
                    f"has {present!r}. Undo the change, or start a new run with `weights` pointing at this one."
                )

    def _at_present_addresses(self, base: Mapping[str, BaseTensor]) -> dict[str, BaseTensor]:
        """The checkpoint's base, in the files that this start has read its first weights from, if it has."""
        addresses = {origin.sha256: origin.parts for origin in self._origins.values()}
        moved = {}
        for key, tensor in base.items():
            parts = addresses.get(tensor.sha256, tensor.parts)
            if key in self._origins:
                parts = self._origins[key].parts
                if self._origins[key].sha256 != tensor.sha256:
                    raise other_base(tensor, parts[0][0])
            moved[key] = tensor.model_copy(update={"parts": parts})
        return moved

    def _read(self, tensors: Mapping[str, BaseTensor], pieces: Mapping[str, Piece]) -> None:
        if not tensors:
            return
        reader = BaseReader(tensors)
        located = {key: reader.located(key) for key in tensors}
        self._stamps = {file: stamp(file) for file in recorded_files(located)} | self._stamps
        for key in tensors:
            values = reader.read(key)
            if key in self._quantized:
                self._quantized[key].take(values)
            else:
                pieces[key].fill_from(values)
        self._origins |= located
        self._as_read |= {key: value for key, value in self._checksums().items() if key in tensors}

    def _written_since_reading(self) -> list[str]:
        """The task's code runs between the loading and now: later builders, `set_extra_state` and `optimizer`."""
        if not self._origins:
            return []
        reader = BaseReader(self._origins)
        written = []
        for key, piece in self._frozen_pieces().items():
            if key not in self._origins:
                continue
            if list(piece.shape) != self._origins[key].shape:
                written.append(key)
                continue
            held = piece.view.detach().cpu()
            stored = piece.pick(reader.read_part(key, piece.start, piece.stop))
            if not torch.equal(held, stored.to(held.dtype)):
                written.append(key)
        return written

    def _look_at_new_files(self, files: list[str]) -> None:
        """Decide whether checkpoints may depend on them, and say so once."""
        new = [file for file in files if file not in self._is_lasting]
        temporary = set()
        for file in new:
            folder = temporary_folder_of(Path(file), self._run) if self._include_base is None else None
            self._is_lasting[file] = folder is None
            if folder:
                temporary.add(str(folder))
            elif self._world.rank == 0 and read_mark(Path(file)):
                note_use(Path(file).resolve().parent)
        if temporary:
            log.warning(
                "Checkpoints hold the base model too, since it lies in the temporary folder %s. If you keep a copy of "
                "it, set checkpoint.include_base to false.",
                abridge(sorted(temporary)),
            )
        needed = [file for file in new if self._is_lasting[file]]
        if needed:
            log.info("Checkpoints leave the base model out. Keep %s for as long as the run.", abridge(needed, 2))

    def _has_lasting_files(self, key: str) -> bool:
        return all(self._is_lasting[file] for file, _ in self._origins[key].parts)

    def _checksums(self) -> dict[str, int]:
        """Of what this rank holds of each frozen tensor that has an origin."""
        if not self._origins:
            return {}
        checksums = {key: weight.checksum() for key, weight in self._quantized.items() if key in self._origins}
        for key, piece in self._frozen_pieces().items():
            if key in self._origins:
                checksums[key] = hash((piece.shape, checksum(piece.view)))
        return checksums

    def _forget_changed_files(self) -> None:
        """The run still has what such a file held, and its checkpoints may be the only copy from now on."""
        changed = {file for file, first in self._stamps.items() if first is None or stamp(file) != first}
        if not changed:
            return
        log.warning("%s has changed or is gone, so checkpoints now hold its weights too.", abridge(sorted(changed)))
        self._stamps = {file: first for file, first in self._stamps.items() if file not in changed}
        for key, origin in list(self._origins.items()):
            if any(file in changed for file, _ in origin.parts):
                del self._origins[key]
