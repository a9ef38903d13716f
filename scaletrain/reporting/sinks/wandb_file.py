"""Reads the steps back from the file of an offline wandb run."""

import struct
from collections.abc import Iterator
from pathlib import Path

# wandb's offline files are LevelDB logs: blocks of fragments, each fragment behind a header.
_BLOCK_BYTES = 32768
_HEADER_BYTES = 7  # of a fragment, and of the file
_WHOLE = 1  # the kinds of fragment: a whole record, or its first or last part. Middle parts are of kind 3.
_FIRST = 2
_LAST = 4


def logged_steps(path: Path) -> Iterator[int]:
    """The steps in an offline run's file. The client reads none of it back, and a kill may have cut it short."""
    from wandb.proto.wandb_internal_pb2 import Record

    for body in _leveldb_records(path.read_bytes()):
        record = Record.FromString(body)
        if record.HasField("history"):
            yield record.history.step.num


def _leveldb_records(raw: bytes) -> Iterator[bytes]:
    """The complete records, each joined from its fragments."""
    position = _HEADER_BYTES
    body = b""
    while True:
        left_in_block = -position % _BLOCK_BYTES
        if left_in_block < _HEADER_BYTES:  # padding, since no header fits
            position += left_in_block
        start = position + _HEADER_BYTES
        if start > len(raw):
            return
        _checksum, length, kind = struct.unpack_from("<IHB", raw, position)
        position = start + length
        if position > len(raw):
            return
        if kind in (_WHOLE, _FIRST):
            body = b""
        body += raw[start:position]
        if kind in (_WHOLE, _LAST):
            yield body
