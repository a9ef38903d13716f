"""The datasets that a task gets. They hold paths and no tokens, so they fork and pickle cheaply."""

import operator
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch

from scaletrain.recipes.corpus.storage import EXAMPLE, MappedArray
from scaletrain.recipes.corpus.token_files import TokenFiles

IGNORED = -100
Example = tuple[torch.Tensor, torch.Tensor]  # tokens, and the same as labels, with IGNORED for the untrained ones
Runs = list[tuple[str, bool]]  # pieces of text, and whether each is trained on


class CachedTokens:
    """The examples of a cache entry."""

    def __init__(self, tokens: Path, dtype: str, examples: Path) -> None:
        self._tokens = MappedArray(tokens / "tokens", dtype)
        self._trained = MappedArray(tokens / "trained", np.uint8)
        self._examples = MappedArray(examples / "examples", EXAMPLE)

    def __len__(self) -> int:
        return len(self._examples)

    def length(self, index: int) -> int:
        return int(self._examples.read(index, 1)["length"][0])

    def read(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens, and whether each is trained on."""
        start, length = self._examples.read(index, 1)[0].item()
        first_byte, first_bit = divmod(start, 8)
        bits = np.unpackbits(self._trained.read(first_byte, length // 8 + 2))
        return self._tokens.read(start, length), bits[first_bit : first_bit + length].astype(bool)


class _Dataset:
    def __init__(self, files: list[Path], source: CachedTokens | TokenFiles, tokenizer: Any, is_chat: bool) -> None:
        self.files = files
        self._source = source
        self._tokenizer = tokenizer
        self.is_chat = is_chat

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_tokenizer": None}  # it takes megabytes, and only a preview needs it

    def _example(self, index: int) -> Example:
        ids, trained = self._source.read(index)
        tokens = ids.astype(np.int64)
        return torch.from_numpy(tokens), torch.from_numpy(np.where(trained, tokens, IGNORED))

    def _runs(self, index: int) -> Runs:
        """Each run is decoded after those before it, since a tokenizer may drop the space at a text's start."""
        ids, trained = self._source.read(index)
        runs = []
        shown = ""
        end = 0
        for is_trained, group in groupby([False, *trained[1:].tolist()]):  # nothing predicts the first token
            end += len(list(group))
            text = self._tokenizer.decode(ids[:end].tolist(), clean_up_tokenization_spaces=False)
            if end < len(ids):
                text = text.rstrip("\ufffd")  # half a character
            runs.append((text[len(shown) :], is_trained))
            shown = text
        return runs


class Corpus(_Dataset):
    """Examples of tokens and labels, unshifted, with -100 for a token that is not trained on."""

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> Example:
        return self._example(_checked(index, len(self)))

    def length(self, index: int) -> int:
        """The example's tokens, found without reading them."""
        return self._source.length(_checked(index, len(self)))

    def preview(self, index: int) -> dict[str, Runs]:
        """What `scaletrain preview` shows."""
        return {"": self._runs(_checked(index, len(self)))}


class Pairs(_Dataset):
    """Preference pairs: a chosen and a rejected example, in each of which only the answer has labels."""

    def __len__(self) -> int:
        return len(self._source) // 2

    def __getitem__(self, index: int) -> tuple[Example, Example]:
        chosen = 2 * _checked(index, len(self))
        return self._example(chosen), self._example(chosen + 1)

    def length(self, index: int) -> int:
        """The tokens of both examples."""
        chosen = 2 * _checked(index, len(self))
        return self._source.length(chosen) + self._source.length(chosen + 1)

    def preview(self, index: int) -> dict[str, Runs]:
        """What `scaletrain preview` shows."""
        chosen = 2 * _checked(index, len(self))
        return {"chosen": self._runs(chosen), "rejected": self._runs(chosen + 1)}


def _checked(index: int, size: int) -> int:
    index = operator.index(index)
    if not -size <= index < size:
        raise IndexError(f"There is no example {index} among {size}.")
    return index % size
