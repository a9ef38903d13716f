"""What each key means, from the docstring under its field."""

import ast
import inspect
from functools import cache
from itertools import pairwise
from types import ModuleType

from scaletrain.config.sections.base import Section


def meanings(section: type[Section]) -> dict[str, str]:
    """The Markdown for each of the section's keys that has a docstring, on one line."""
    found = {}
    for kind in reversed(section.__mro__):
        if not issubclass(kind, Section):
            continue
        statements = _classes(inspect.getmodule(kind))[kind.__name__].body
        for key, text in pairwise(statements):
            if isinstance(key, ast.AnnAssign) and isinstance(text, ast.Expr):
                found[ast.unparse(key.target)] = " ".join(ast.literal_eval(text.value).split())
    return found


@cache
def _classes(module: ModuleType) -> dict[str, ast.ClassDef]:
    statements = ast.parse(inspect.getsource(module)).body
    return {node.name: node for node in statements if isinstance(node, ast.ClassDef)}
