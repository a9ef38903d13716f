"""Rewrites a plain pickle as a torch file, so that it can be opened with `weights_only`.

torch's reader knows only pickle's protocol 2. The opcodes are translated one by one, and none is carried out here.
"""

import io
import pickle
import pickletools
import struct
import zipfile
from collections.abc import Iterator
from itertools import count

_TEXT = ("SHORT_BINUNICODE", "BINUNICODE")


def as_torch_file(pickled: bytes) -> bytes:
    """Raises ValueError if `pickled` is malformed."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("archive/data.pkl", b"".join(_in_protocol_2(pickled)))
        archive.writestr("archive/version", "3\n")
    return content.getvalue()


def _in_protocol_2(pickled: bytes) -> Iterator[bytes]:
    """Protocol 4 names a class by two texts on the stack, so texts are held back until their use shows."""
    yield pickle.PROTO + b"\x02"
    places = count()
    remembered: dict[int, str] = {}
    held: list[str] = []
    stream = io.BytesIO(pickled)
    for opcode, argument, start in pickletools.genops(stream):
        if opcode.name in ("PROTO", "FRAME"):
            continue
        if opcode.name in _TEXT:
            held.append(str(argument))
        elif opcode.name in ("BINGET", "LONG_BINGET") and argument in remembered:
            held.append(remembered[argument])
        elif opcode.name == "MEMOIZE" and held:
            remembered[next(places)] = held[-1]
        elif opcode.name == "MEMOIZE":
            yield pickle.LONG_BINPUT + struct.pack("<I", next(places))
        elif opcode.name == "STACK_GLOBAL":
            *earlier, module, name = held
            yield from map(_text, earlier)
            yield pickle.GLOBAL + f"{module}\n{name}\n".encode()
            held = []
        else:
            yield from map(_text, held)
            yield pickled[start : stream.tell()]
            held = []


def _text(text: str) -> bytes:
    encoded = text.encode()
    return pickle.BINUNICODE + struct.pack("<I", len(encoded)) + encoded
