"""Tells kinds of dataset apart."""

from typing import Any

from torch.utils.data import IterableDataset


def is_stream(dataset: Any) -> bool:
    """Whether a dataset is iterable-style, as opposed to an indexed (map-style) one."""
    return isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"))


def lacks_a_format(dataset: Any) -> bool:
    """Whether this is a Hugging Face dataset on which with_format hasn't been called."""
    if not type(dataset).__module__.startswith("datasets.") or not hasattr(dataset, "with_format"):
        return False
    formatting = getattr(dataset, "_formatting", None)  # a stream's
    return not (getattr(formatting, "format_type", None) or getattr(dataset, "_format_type", None))
