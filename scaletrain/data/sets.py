"""Checks the sets that a task returns, and holds out a validation set."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, SupportsIndex

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, TensorDataset, default_collate

from scaletrain.config.schema import Config
from scaletrain.data.kinds import is_stream, lacks_a_format
from scaletrain.data.mixing.mixture import Mixture, Sources
from scaletrain.data.mixing.turns import spread
from scaletrain.data.mixing.weights import example_weights
from scaletrain.data.order import permuted
from scaletrain.errors import UsageError
from scaletrain.seeds import derive
from scaletrain.task import Data, describe
from scaletrain.torch_internals import tree_leaves

_IN_MEMORY = (list, tuple, torch.Tensor, np.ndarray, TensorDataset)
_FEW_EXAMPLES = 256
_FEW_BYTES = 2**18


def label_of(dataset: Any, index: int) -> str:
    """What the user knows an example by, in a mixture and in a set that validation_split has made too."""
    if isinstance(dataset, _Part):
        return label_of(dataset.whole.dataset, dataset.original(index))
    if isinstance(dataset, Mixture):
        name, index = dataset.locate(index)
        return f"{index} in the source {name!r}"
    return str(index)


def mixture_behind(dataset: Any) -> Mixture | None:
    """The mixture that a set is, or that validation_split has made it from."""
    if isinstance(dataset, _Part):
        dataset = dataset.whole.dataset
    if isinstance(dataset, Mixture):
        return dataset
    return None


def sources_of(dataset: Any) -> Sources | None:
    """Those of a mixture, with the sizes that they have in this set."""
    mixture = mixture_behind(dataset)
    if mixture is None:
        return None
    if isinstance(dataset, _Part):
        return dataset.narrowed(mixture.layout)
    return mixture.layout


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
    mixture = mixture_behind(dataset)
    if mixture is not None:
        # A subclass may do more than look an example up.
        return type(mixture) is Mixture and all(map(is_in_memory, mixture.sources.values()))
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
    if config.parallel.context > 1:
        sets = {name: _ready_to_cut(data) for name, data in sets.items()}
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


def _ready_to_cut(data: Data) -> Data:
    if data.before_cut is None:
        return data
    return replace(data, collate=partial(_converted, data.collate or default_collate, data.before_cut))


def _converted(collate: Callable[[list[Any]], Any], convert: Callable[[Any], Any], examples: list[Any]) -> Any:
    return convert(collate(examples))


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
    if data.collate is None:
        data = replace(data, dataset=_with_format(dataset))
    if is_stream(dataset):
        _check_stream(name, dataset, data)
        return data
    if not len(dataset):
        raise UsageError(f"The dataset {name!r} is empty. Check its path and filters.")
    if data.per_rank:
        raise UsageError(f"per_rank is for streams. Give every rank the whole of the set {name!r}.")
    if data.weights is not None:
        data = replace(data, weights=_check_weights(name, data))
    if name == "train":
        _refuse_hidden_mixture(name, dataset)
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
    for option, value in {"shuffle": data.shuffle, "length": data.length, "weights": data.weights is not None}.items():
        if value:
            raise UsageError(
                f"The set {name!r} is a stream, which is read in its own order, so `{option}` can't apply."
            )


def _with_format(dataset: Any) -> Any:
    """torch would collate a Hugging Face dataset's lists column by column."""
    if isinstance(dataset, Mixture):
        formatted = copy(dataset)
        formatted.sources = {name: _with_format(source) for name, source in dataset.sources.items()}
        return formatted
    if lacks_a_format(dataset):
        return dataset.with_format("torch")
    return dataset


def _check_weights(name: str, data: Data) -> np.ndarray:
    if name != "train":
        raise UsageError(f"The set {name!r} has `weights`, but an evaluation takes each example once. Remove them.")
    if isinstance(data.dataset, Mixture):
        raise UsageError(
            f"The set {name!r} is a mixture and has `weights` too. Weigh its sources with "
            "st.Mixture(sources, weights=...), or single examples with st.Data(ConcatDataset(...), weights=...)."
        )
    return example_weights(data.weights, len(data.dataset), name)


def _refuse_hidden_mixture(name: str, wrapper: Any) -> None:
    """Behind one of torch's wrappers, a mixture would lose its weights without a word."""
    inner = []
    if isinstance(wrapper, Subset):
        inner = [wrapper.dataset]
    elif isinstance(wrapper, ConcatDataset):
        inner = wrapper.datasets
    elif isinstance(wrapper, Mixture):
        inner = list(wrapper.sources.values())
    for dataset in inner:
        if isinstance(dataset, Mixture):
            raise UsageError(
                f"The set {name!r} has a mixture inside a {type(wrapper).__name__}, where its weights don't apply. "
                "Split or join the sources before you mix them, or use validation_split."
            )
        _refuse_hidden_mixture(name, dataset)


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

    held = _held_out(train.dataset, count, derive(derive(seed, "split"), "order", 0))
    rest = _Part(train, held, inside=False).as_data(shuffle=bool(train.shuffle))
    if train.weights is not None:
        rest = replace(rest, weights=np.delete(train.weights, held))
        if not rest.weights.any():
            raise UsageError("validation_split holds out every example whose weight isn't zero. Lower it.")
    return {"train": rest, "val": _Part(train, held, inside=True).as_data(shuffle=False)}


def _held_out(dataset: Any, count: int, key: int) -> np.ndarray:
    """`count` indices in order. A mixture's weights have no say, so that a change of them leaks no example."""
    if not isinstance(dataset, Mixture):
        return np.sort(permuted(len(dataset), key, np.arange(count)))
    sources = dataset.layout
    spare = [size - 1 for size in sources.sizes]
    if count > sum(spare):
        raise UsageError(
            f"validation_split holds out {count} of {len(dataset)} examples, which leaves a source none. Lower it."
        )
    held = []
    for start, size, own_count in zip(sources.starts, sources.sizes, spread(count, spare), strict=True):
        held.append(start + permuted(size, key, np.arange(own_count)))
    return np.sort(np.concatenate(held))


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

    def narrowed(self, sources: Sources) -> Sources:
        """The whole set's `sources`, with the sizes that they have in this part."""
        sizes = np.diff(self._held.searchsorted([*sources.starts, len(self.whole.dataset)]))
        if not self._inside:
            sizes = sources.sizes - sizes
        return replace(sources, sizes=sizes.tolist())

    def as_data(self, shuffle: bool) -> Data:
        length = None
        if self.whole.length:
            length = self.length
        return replace(self.whole, dataset=self, length=length, shuffle=shuffle, weights=None)
