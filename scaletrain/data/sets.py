"""Checks the sets that a task returns, and holds out a validation set."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, SupportsIndex

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from scaletrain.config.schema import Config
from scaletrain.data.order import Order, Position
from scaletrain.errors import UsageError
from scaletrain.seeds import derive
from scaletrain.task import Data, describe
from scaletrain.torch_internals import tree_leaves

_IN_MEMORY = (list, tuple, torch.Tensor, np.ndarray, TensorDataset)
_FEW_EXAMPLES = 256
_FEW_BYTES = 2**18


def is_stream(dataset: Any) -> bool:
    """Whether a dataset is iterable-style, as opposed to an indexed (map-style) one."""
    return isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"))


def index_in_the_source(dataset: Any, index: int) -> int:
    """The index that the user knows an example by, in a set that validation_split has made too."""
    if isinstance(dataset, _Part):
        return dataset.original(index)
    return index


@dataclass(frozen=True)
class Source:
    """The innermost dataset that holds an example, and the example's index there."""

    dataset: Any
    index: int
    through_subset: bool


def source_of(dataset: Any, index: int) -> Source:
    """Where an example comes from, behind validation_split and any of torch's Subsets."""
    if isinstance(dataset, _Part):
        return source_of(dataset.whole.dataset, dataset.original(index))
    if type(dataset) is Subset and len(dataset) and isinstance(dataset.indices[index], SupportsIndex):
        source = source_of(dataset.dataset, int(dataset.indices[index]))
        return replace(source, through_subset=True)
    return Source(dataset, index, through_subset=False)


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
    """What a task's data() returned, checked and with its defaults filled in, and split by validation_split."""
    if not isinstance(given, Mapping) or "train" not in given:
        raise UsageError(f'data() should return a dict with a set named "train", but it returned {_described(given)}.')
    sets = {name: _checked(name, data) for name, data in given.items()}
    if config.validation_split:
        sets |= _split(sets, config.validation_split, seed)
    train = sets["train"]
    if train.drop_last and not is_stream(train.dataset):
        size = len(train.dataset)
        if size < config.batch_size:
            raise UsageError(
                f"drop_last leaves no batch: there are {size} examples, and batch_size is {config.batch_size}."
            )
    return sets


def _described(given: Any) -> str:
    if isinstance(given, Mapping):
        return f"the sets {list(given)}"
    return describe(given)


def _checked(name: str, data: Any) -> Data:
    if not isinstance(data, Data):
        data = Data(data)
    dataset = data.dataset
    if data.pack and not (data.length and data.collate):
        raise UsageError(f"The set {name!r} has pack=True, which needs `length`, and a `collate` that joins examples.")
    if isinstance(dataset, DataLoader):
        raise UsageError(f"The set {name!r} is a DataLoader. Pass its dataset; scaletrain makes the batches.")
    if data.collate is None and _lacks_a_format(dataset):
        data = replace(data, dataset=dataset.with_format("torch"))  # torch would collate its lists column by column
    if is_stream(dataset):
        _check_stream(name, dataset, data)
        return data
    if not len(dataset):
        raise UsageError(f"The dataset {name!r} is empty. Check its path and filters.")
    if data.per_rank:
        raise UsageError(f"per_rank is for streams. Give every rank the whole of the set {name!r}.")
    if data.shuffle is None:
        return replace(data, shuffle=name == "train")
    return data


def _check_stream(name: str, dataset: Any, data: Data) -> None:
    if not isinstance(dataset, Iterable):
        raise UsageError(
            f"The set {name!r} is {describe(dataset)}, but a dataset needs len() and indexing, or __iter__."
        )
    if isinstance(dataset, Iterator) and not isinstance(dataset, IterableDataset):
        raise UsageError(
            f"The set {name!r} can be read only once. Move that generator into an IterableDataset's __iter__."
        )
    for option, value in {"shuffle": data.shuffle, "length": data.length}.items():
        if value:
            raise UsageError(
                f"The set {name!r} is a stream, which is read in its own order, so `{option}` can't apply."
            )


def _lacks_a_format(dataset: Any) -> bool:
    """Whether this is a Hugging Face dataset on which with_format hasn't been called."""
    if not type(dataset).__module__.startswith("datasets.") or not hasattr(dataset, "with_format"):
        return False
    formatting = getattr(dataset, "_formatting", None)  # a stream's
    return not (getattr(formatting, "format_type", None) or getattr(dataset, "_format_type", None))


def _split(sets: dict[str, Data], amount: float, seed: int) -> dict[str, Data]:
    """Divide the training set into the sets "train" and "val", at random by `seed`."""
    train = sets["train"]
    if "val" in sets:
        raise UsageError('validation_split is set, but data() already has a set "val". Remove it.')
    if is_stream(train.dataset):
        raise UsageError("validation_split is set, but a stream can't be split. Remove it.")
    size = len(train.dataset)
    count = _held_out_count(amount, size)
    if count >= size:
        raise UsageError(f"validation_split holds out {count} of {size} examples, which leaves none. Lower it.")

    key = derive(seed, "split")
    order = Order(size, count, shuffle=True, drop_last=False, seed=key)
    first_batch = next(order.batches(Position(0, 0, key)))
    held = np.sort(first_batch.indices)
    return {
        "train": _Part(train, held, inside=False).as_data(shuffle=bool(train.shuffle)),
        "val": _Part(train, held, inside=True).as_data(shuffle=False),
    }


def _held_out_count(amount: float, size: int) -> int:
    """`amount` is a number of examples or, below 1, a share of them."""
    if amount >= 1:
        return int(amount)
    return max(1, round(amount * size))


class _Part:
    """The examples at `held`, or all the others. It keeps no table of the others, which may be very many."""

    def __init__(self, whole: Data, held: np.ndarray, inside: bool) -> None:
        self.whole = whole
        self._held = held
        self._inside = inside
        self._others_before = held - np.arange(len(held))

    def __len__(self) -> int:
        if self._inside:
            return len(self._held)
        return len(self.whole.dataset) - len(self._held)

    def __getitem__(self, index: int) -> Any:
        return self.whole.dataset[self.original(index)]

    def length(self, index: int) -> float:
        assert self.whole.length is not None
        return self.whole.length(self.original(index))

    def original(self, index: int) -> int:
        """An example's index in the whole set."""
        if self._inside:
            return int(self._held[index])
        held_before = self._others_before.searchsorted(index, "right")
        return int(index + held_before)

    def as_data(self, shuffle: bool) -> Data:
        length = None
        if self.whole.length:
            length = self.length
        return replace(self.whole, dataset=self, length=length, shuffle=shuffle)
