"""Gives each rank of a context group its slice of a micro-batch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from scaletrain.context.slices import SHORTEST, Slices, cut, sequence_length
from scaletrain.data.dealing import MicroBatch
from scaletrain.distributed.mesh import Mesh
from scaletrain.errors import UsageError
from scaletrain.task import Data


def require_sequences(sets: Mapping[str, Data]) -> None:
    for name, data in sets.items():
        if not data.sequence:
            raise UsageError(
                f"parallel.context cuts sequences, but the set {name!r} names none. Name its micro-batches' keys: "
                'st.Data(..., sequence=["input_ids", "labels"]). A task without sequences needs parallel.context 1.'
            )
        if isinstance(data.sequence, str) or not all(isinstance(key, str) for key in data.sequence):
            raise UsageError(f'sequence of the set {name!r} should be a list of keys, such as ["input_ids", "labels"].')


def sliced(micro: MicroBatch, keys: Sequence[str], mesh: Mesh, set_name: str) -> MicroBatch:
    """`micro` with this rank's slice. One that is too short stays whole, and counts for a part on each rank."""
    whole = micro.unsliced()
    length = sequence_length(whole.content, keys, set_name)
    if length < SHORTEST * mesh.context_size:
        return replace(whole, share=1 / mesh.context_size)
    slices = Slices(length, mesh.context_rank, mesh.context_size, tuple(keys))
    content = cut(whole.content, keys, slices.start, slices.size)
    return replace(whole, content=content, share=slices.size / length, slices=slices, uncut=whole.content)
