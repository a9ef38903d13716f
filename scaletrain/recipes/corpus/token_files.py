"""Flat files of token ids, as nanoGPT and llm.c write them. They are read in place."""

from bisect import bisect_right
from itertools import accumulate
from pathlib import Path

import numpy as np

import scaletrain as st
from scaletrain.recipes.corpus.sources import COMPRESSIONS
from scaletrain.recipes.corpus.storage import MappedArray

_HEADER_BYTES = 1024  # llm.c's: 256 integers, of which the first is a magic number and the third counts the tokens
_HEADER_TYPES = {20240520: "<u2", 20240801: "<u4"}
_NAMED_TYPES = {".u16": "<u2", ".u32": "<u4"}
_SAMPLES = 8
_SAMPLE_TOKENS = 2**13
_LEAST_EVIDENCE = 32  # tokens other than 0


class TokenFiles:
    """Each file is one long text. It is cut into windows that overlap by a token, so every token is predicted once."""

    def __init__(self, files: list[Path], vocabulary: int, max_length: int) -> None:
        self._vocabulary = vocabulary
        self._stride = max_length - 1
        self._arrays = [_open(file, vocabulary) for file in files]
        for array in self._arrays:
            for start in _sample_starts(array):
                self._checked(array, start, _SAMPLE_TOKENS)
            st.report_progress()
        windows = [len(range(0, len(array) - 1, self._stride)) for array in self._arrays]
        self._firsts = [0, *accumulate(windows)]
        self.tokens = sum(map(len, self._arrays))

    def __len__(self) -> int:
        return self._firsts[-1]

    def length(self, index: int) -> int:
        array, start = self._locate(index)
        return min(self._stride + 1, len(array) - start)

    def read(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens, and whether each is trained on."""
        array, start = self._locate(index)
        tokens = self._checked(array, start, self._stride + 1)
        return tokens, np.ones(len(tokens), bool)

    def _locate(self, index: int) -> tuple[MappedArray, int]:
        number = bisect_right(self._firsts, index) - 1
        return self._arrays[number], (index - self._firsts[number]) * self._stride

    def _checked(self, array: MappedArray, start: int, count: int) -> np.ndarray:
        tokens = array.read(start, count)
        beyond = np.flatnonzero((tokens < 0) | (tokens >= self._vocabulary))
        if len(beyond):
            raise st.UsageError(
                f"{array.path}, token {start + beyond[0] + 1}: the id {tokens[beyond[0]]} is beyond the tokenizer's "
                f"{self._vocabulary} ids, with the file read as {array.dtype.name}. Use the model whose tokenizer "
                "wrote the file. If the width is wrong, end the file's name in .u16 or .u32."
            )
        return tokens


def _open(file: Path, vocabulary: int) -> MappedArray:
    suffix = file.suffix.lower()
    if suffix in COMPRESSIONS:
        raise st.UsageError(f"{file} is compressed, but token files are read in place. Unpack it.")
    if suffix == ".npy":
        return _npy(file)
    if suffix in _NAMED_TYPES:
        return _whole(MappedArray(file, _NAMED_TYPES[suffix]))
    header = MappedArray(file, "<i4").read(0, 3).tolist()
    if len(header) == 3 and header[0] in _HEADER_TYPES:
        array = MappedArray(file, _HEADER_TYPES[header[0]], _HEADER_BYTES)
        if file.stat().st_size != _HEADER_BYTES + header[2] * array.dtype.itemsize:
            raise st.UsageError(f"{file} doesn't hold the {header[2]} tokens that its header says. Copy it again.")
        return array
    return _whole(_by_content(file, vocabulary))


def _npy(file: Path) -> MappedArray:
    try:
        array = np.lib.format.open_memmap(file, mode="r")
    except ValueError as error:
        raise st.UsageError(f"{file} is no whole .npy file of integers: {error}") from None
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise st.UsageError(f"{file} holds {array.dtype} of shape {array.shape}. Save one flat array of integers.")
    return MappedArray(file, array.dtype, array.offset)


def _by_content(file: Path, vocabulary: int) -> MappedArray:
    """Narrow ids that are read as wide ones come out far beyond the vocabulary, unless every other one is 0."""
    for dtype in ("<u8", "<u4"):
        array = MappedArray(file, dtype)
        if not len(array) or file.stat().st_size % array.dtype.itemsize:
            continue
        sample = np.concatenate([array.read(start, _SAMPLE_TOKENS) for start in _sample_starts(array)])
        if sample.max() < max(vocabulary, 2**19):  # so that a larger vocabulary's ids get an error, and no new width
            if np.count_nonzero(sample) < _LEAST_EVIDENCE:
                raise st.UsageError(f"{file} could hold 16-bit or 32-bit ids. End its name in .u16 or .u32 to say.")
            return array
    return MappedArray(file, "<u2")


def _whole(array: MappedArray) -> MappedArray:
    if array.path.stat().st_size % array.dtype.itemsize:
        raise st.UsageError(f"{array.path} ends in the middle of a {array.dtype.name} token. Copy it again.")
    return array


def _sample_starts(array: MappedArray) -> range:
    return range(0, len(array), max(len(array) // _SAMPLES, _SAMPLE_TOKENS))
