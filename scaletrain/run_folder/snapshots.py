"""Takes a run's whole state for a checkpoint, and puts a checkpoint's back."""

from collections.abc import Collection, Mapping
from datetime import datetime, timezone
from typing import NamedTuple

from scaletrain.checkpoint.manifest import Layout, Manifest, Progress
from scaletrain.checkpoint.reader import Checkpoint
from scaletrain.checkpoint.writer import Counters
from scaletrain.config.loading import to_json
from scaletrain.config.schema import Config
from scaletrain.distributed.world import World
from scaletrain.pieces import VALUE, Piece
from scaletrain.run_folder.manifest_fields import States, decode_states, encode_states
from scaletrain.run_folder.stateful import HasPieces, MayNotFit, NeedsReset, Stateful
from scaletrain.version import libraries


class Snapshot(NamedTuple):
    """What one rank hands to the saver. Its pieces are views of the live tensors."""

    pieces: list[Piece]
    counters: Counters
    progress: Progress


class Snapshots:
    """Saves and loads a run's Statefuls, in the order of their list.

    Loading takes three calls, so that the ranks can agree before the last: `read`, `fill` and `adopt`.
    """

    def __init__(
        self, statefuls: Mapping[str, Stateful], config: Config, layout: Layout, first_seed: int, world: World
    ) -> None:
        self.layout = layout
        self._statefuls = statefuls
        self._config = config
        self._first_seed = first_seed
        self._world = world

    def take(self, run_id: str, milestone: bool = False) -> Snapshot:
        """Every rank must call this."""
        states = {}
        pieces = []
        for name, stateful in self._statefuls.items():
            states[name] = stateful.state_dict()
            if isinstance(stateful, HasPieces):
                pieces += stateful.pieces()
        fields, tensors = encode_states(states)
        if self._world.is_main:
            pieces += [Piece(key, VALUE, 0, tensor, tuple(tensor.shape)) for key, tensor in tensors.items()]
        progress = Progress(
            run_id=run_id,
            first_seed=self._first_seed,
            milestone=milestone,
            saved_at=datetime.now(timezone.utc).isoformat(timespec="microseconds"),
            layout=self.layout,
            libraries=libraries(),
            config=to_json(self._config),
            **fields,
        )
        return Snapshot(pieces, states["optimizers"]["counters"], progress)

    def read(self, checkpoint: Checkpoint) -> States:
        """The checkpoint's states. Nothing changes yet."""
        return decode_states(checkpoint, self._world.device)

    def reset(self, checkpoint: Checkpoint) -> list[str]:
        """Get ready to load in the middle of a run. Returns the names of what only a new start would restore."""
        states = self.read(checkpoint)
        lasting = []
        for name, stateful in self._statefuls.items():
            if isinstance(stateful, NeedsReset):
                lasting += stateful.reset(checkpoint.manifest, states[name])
        return lasting

    def misfits(self, manifest: Manifest, states: States, without: Collection[str] = ()) -> list[str]:
        """How the checkpoint's models, optimizers and data differ from today's."""
        faults = []
        for name, stateful in self._statefuls.items():
            if name not in without and isinstance(stateful, MayNotFit):
                faults += stateful.misfits(manifest, states[name])
        return faults

    def fill(self, checkpoint: Checkpoint, states: States, without: Collection[str] = ()) -> None:
        """Read this rank's ranges of the tensors. Nothing here talks to other ranks."""
        pieces = []
        for name, stateful in self._statefuls.items():
            if name not in without and isinstance(stateful, HasPieces):
                pieces += stateful.pieces_to_load(checkpoint.manifest, states[name])
        checkpoint.fill(pieces)

    def adopt(self, states: States) -> None:
        """Finish loading, once every rank has read its tensors."""
        for name, stateful in self._statefuls.items():
            stateful.load_state_dict(states[name])
