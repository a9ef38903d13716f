"""Checks the sets that a task returns, and holds out a validation set."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, SupportsIndex

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from scaletrain.config.schema import Config
from scaletrain.data.order import Order, Position
from scaletrain.errors import UsageError
from scaletrain.seeds import derive
from scaletrain.task import Data, describe

_IN_MEMORY = (list, tuple, torch.Tensor, np.ndarray, TensorDataset)
_FEW_EXAMPLES, _FEW_BYTES = 256, 2**18


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"))


def index_in_the_source(dataset: Any, index: int) -> int:
    """The index that the user knows an example by, in a set that validation_split has made too."""
    return dataset.original(index) if isinstance(dataset, _Part) else index


@dataclass(frozen=True)
class Source:
    dataset: Any
    index: int
    through_subset: bool


def source_of(dataset: Any, index: int) -> Source:
    """Where an example comes from, behind validation_split and any of torch's Subsets."""
    if isinstance(dataset, _Part):
        return source_of(dataset.whole.dataset, dataset.original(index))
    if type(dataset) is Subset and len(dataset) and isinstance(dataset.indices[index], SupportsIndex):
        return replace(source_of(dataset.dataset, int(dataset.indices[index])), through_subset=True)
    return Source(dataset, index, False)


def is_in_memory(dataset: Any) -> bool:
    """Whether reading an example of this indexed set is a mere look-up, which draws no noise."""
    return type(source_of(dataset, 0).dataset) in _IN_MEMORY


def gains_from_workers(data: Data, micro_batch_size: int) -> bool:
    """Sending a small micro-batch between processes takes longer than stacking it."""
    if data.collate or not is_in_memory(data.dataset) or micro_batch_size > _FEW_EXAMPLES:
        return True
    example_bytes = sum(getattr(leaf, "nbytes", 0) for leaf in tree_leaves(data.dataset[0]))
    return micro_batch_size * example_bytes > _FEW_BYTES


def checked_sets(given: Any, config: Config, seed: int) -> dict[str, Data]:
    if not isinstance(given, Mapping) or "train" not in given:
        found = f"the sets {list(given)}" if isinstance(given, Mapping) else describe(given)
        raise UsageError(f'data() should return a dict with a set named "train", but it returned {found}.')
    sets = {name: _checked(name, data if isinstance(data, Data) else Data(data)) for name, data in given.items()}
    if config.validation_split:
        sets |= _split(sets, config.validation_split, seed)
    train = sets["train"]
    if train.drop_last and not is_stream(train.dataset) and (size := len(train.dataset)) < config.batch_size:
        raise UsageError(
            f"drop_last leaves no batch: there are {size} examples, and batch_size is {config.batch_size}."
        )
    return sets


def _checked(name: str, data: Data) -> Data:
    dataset = data.dataset
    if isinstance(dataset, DataLoader):
        raise UsageError(f"The set {name!r} is a DataLoader. Pass its dataset; scaletrain makes the batches.")
    if data.collate is None and _lacks_a_format(dataset):
        data = replace(data, dataset=dataset.with_format("torch"))  # torch would collate its lists column by column
    if not is_stream(dataset):
        if not len(dataset):
            raise UsageError(f"The dataset {name!r} is empty. Check its path and filters.")
        if data.per_rank:
            raise UsageError(f"per_rank is for streams. Give every rank the whole of the set {name!r}.")
        return replace(data, shuffle=name == "train") if data.shuffle is None else data
    if not isinstance(dataset, Iterable):
        raise UsageError(
            f"The set {name!r} is {describe(dataset)}, but a dataset needs len() and indexing, or __iter__."
        )
    if isinstance(dataset, Iterator) and not isinstance(dataset, IterableDataset):
        raise UsageError(
            f"The set {name!r} can be read only once. Move that generator into an IterableDataset's __iter__."
        )
    if data.shuffle or data.length:
        what = "shuffle" if data.shuffle else "length"
        raise UsageError(f"The set {name!r} is a stream, which is read in its own order, so `{what}` can't apply.")
    return data


def _lacks_a_format(dataset: Any) -> bool:
    if not type(dataset).__module__.startswith("datasets.") or not hasattr(dataset, "with_format"):
        return False
    formatting = getattr(dataset, "_formatting", None)  # a stream's
    return not (getattr(formatting, "format_type", None) or getattr(dataset, "_format_type", None))


def _split(sets: dict[str, Data], amount: float, seed: int) -> dict[str, Data]:
    train = sets["train"]
    if "val" in sets or is_stream(train.dataset):
        cause = 'data() already has a set "val"' if "val" in sets else "a stream can't be split"
        raise UsageError(f"validation_split is set, but {cause}. Remove it.")
    size = len(train.dataset)
    count = int(amount) if amount >= 1 else max(1, round(amount * size))
    if count >= size:
        raise UsageError(f"validation_split holds out {count} of {size} examples, which leaves none. Lower it.")
    key = derive(seed, "split")
    held = np.sort(next(Order(size, count, True, False, key).batches(Position(0, 0, key))).indices)
    parts = {"train": _Part(train, held, False), "val": _Part(train, held, True)}
    return {
        name: replace(
            train, dataset=part, length=part.length if train.length else None, shuffle=train.shuffle and name == "train"
        )
        for name, part in parts.items()
    }


class _Part:
    """The examples at `held`, or all the others. It keeps no table of the others, which may be very many."""

    def __init__(self, whole: Data, held: np.ndarray, inside: bool) -> None:
        self.whole, self._held, self._inside = whole, held, inside
        self._others_before = held - np.arange(len(held))

    def __len__(self) -> int:
        return len(self._held) if self._inside else len(self.whole.dataset) - len(self._held)

    def __getitem__(self, index: int) -> Any:
        return self.whole.dataset[self.original(index)]

    def length(self, index: int) -> float:
        assert self.whole.length is not None
        return self.whole.length(self.original(index))

    def original(self, index: int) -> int:
        return int(self._held[index] if self._inside else index + self._others_before.searchsorted(index, "right"))
