"""Tells which region has made an autograd node. A thread numbers its nodes in the order in which it makes them."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from scaletrain.torch_internals import next_node_number, node_number


@dataclass
class Call:
    """The nodes that one call of a region has made, by their numbers."""

    title: str
    start: int
    end: float = math.inf
    outputs: Collection[tuple[int, int]] = ()  # each one's node, and its place among that node's outputs

    @classmethod
    def starting(cls, title: str) -> "Call":
        return cls(title, next_node_number())

    def finish(self, outputs: Collection[Any] = ()) -> None:
        self.end = next_node_number()
        self.outputs = {(node_number(tensor.grad_fn), tensor.output_nr) for tensor in outputs}


class Calls(list[Call]):
    """Those of a micro-batch's forward, or those of its backward, which has a thread of its own on a GPU."""

    def maker_of(self, node: Any) -> str | None:
        """The title of the region that has made `node`."""
        return next((call.title for call in self._making(node)), None)

    def region_around(self, node: Any, output_number: int = 0) -> str | None:
        """The same, unless the region has returned that output of the node."""
        output = (node_number(node), output_number)
        return next((call.title for call in self._making(node) if output not in call.outputs), None)

    def _making(self, node: Any) -> Iterator[Call]:
        number = node_number(node)
        return (call for call in self if call.start <= number < call.end)
