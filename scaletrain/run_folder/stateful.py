"""The interface of everything that a checkpoint holds."""

from typing import Any, Protocol, runtime_checkable

from scaletrain.checkpoint.manifest import Manifest
from scaletrain.pieces import Piece


class Stateful(Protocol):
    """Has state to save: numbers, text, whole tensors, and lists and dicts of them."""

    def state_dict(self) -> dict[str, Any]:
        """Every rank calls this, and rank 0's result is stored."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Every rank gets the stored state. It is empty if the checkpoint has none."""


@runtime_checkable
class HasPieces(Protocol):
    """A Stateful that also has tensors of which each rank holds a range."""

    def pieces(self) -> list[Piece]:
        """This rank's, to be saved. It follows `state_dict`."""

    def pieces_to_load(self, manifest: Manifest, state: dict[str, Any]) -> list[Piece]:
        """This rank's, to be filled. It precedes `load_state_dict`, and doesn't talk to other ranks."""


@runtime_checkable
class NeedsReset(Protocol):
    """A Stateful whose loading takes for granted that it is newly built, as it isn't in a rollback."""

    def reset(self, manifest: Manifest, state: dict[str, Any]) -> list[str]:
        """Undo what loading `state` wouldn't overwrite, and name what can't be undone. Every rank calls this."""


@runtime_checkable
class MayNotFit(Protocol):
    """A Stateful that can't take just any checkpoint."""

    def misfits(self, manifest: Manifest, state: dict[str, Any]) -> list[str]:
        """How the checkpoint differs from what is here now. It precedes all loading."""
