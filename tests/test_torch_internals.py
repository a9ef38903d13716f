"""torch's private names are all in one file, which says at the start of a run if one is missing."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from scaletrain import UsageError, torch_internals
from scaletrain.backends.access.callers import called_by_task

PACKAGE = Path(torch_internals.__file__).parent
SCANNED = sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "torch_internals.py"})


def is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name))


def names_used(tree):
    """Each attribute that isn't on `self`, each part of an imported path and each string, with its line."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            yield node.attr, node.lineno
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value, node.lineno


def torch_paths(tree):
    """Each dotted path that starts at torch, in an import or in an expression, with its line."""
    roots = {"torch"}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
                if path.split(".")[0] == "torch":
                    roots.add(alias.asname or alias.name)
                    yield path, node.lineno
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node).split(".")[0] in roots:
            yield ast.unparse(node), node.lineno


def private_members():
    """Those of torch's everyday objects, and those that torch_internals.py uses on any other."""
    optimizer = torch.optim.Optimizer
    names = {*dir(torch.nn.Module()), *dir(torch.Tensor), *dir(optimizer), *optimizer.__annotations__}
    names |= {name for name, _ in names_used(ast.parse(Path(torch_internals.__file__).read_text()))}
    # These are also the names of things of Python's and of ours.
    return set(filter(is_private, names)) - {"_values", "_indices"}


def private_uses(source, members):
    tree = ast.parse(source)
    found = {(line, name) for name, line in names_used(tree) if name in members}
    for path, line in torch_paths(tree):
        found |= {(line, name) for name in path.split(".") if is_private(name)}
    return sorted(found)


def test_no_other_file_uses_a_private_name_of_torch():
    members = private_members()
    found = [
        f"{path.relative_to(PACKAGE)}:{line}: {name}"
        for path in SCANNED
        for line, name in private_uses(path.read_text(), members)
    ]
    assert SCANNED
    assert not found, "Give these plain names in torch_internals.py."


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("from torch.utils._pytree import tree_map", "_pytree"),
        ("from torch.nn.modules.batchnorm import _LazyNormBase", "_LazyNormBase"),
        ("import torch._dynamo", "_dynamo"),
        ("torch._foreach_add_(a, b)", "_foreach_add_"),
        ("import torch.distributed as dist; dist.distributed_c10d._get_pg_config()", "_get_pg_config"),
        ("module._state_dict_hooks", "_state_dict_hooks"),
        ("gradient._local_tensor", "_local_tensor"),
        ("getattr(tensor, '_version')", "_version"),
    ],
)
def test_the_scan_finds_each_kind_of_use(source, name):
    assert private_uses(source, private_members()) == [(1, name)]


def test_this_torch_has_every_name():
    for package in torch_internals._SLOW_TO_IMPORT:
        __import__(package)
    torch_internals.check()


def test_a_missing_name_is_reported_with_the_versions(monkeypatch):
    monkeypatch.delattr(torch.distributed.distributed_c10d, "_get_default_store")
    with pytest.raises(UsageError) as caught:
        torch_internals.check()
    for words in ("torch.distributed.distributed_c10d._get_default_store", torch.__version__, "torch>=2.11,<2.15"):
        assert words in str(caught.value)


def test_a_missing_attribute_of_instances_is_reported(monkeypatch):
    monkeypatch.setattr(torch.optim, "Optimizer", type("Optimizer", (), {}))
    with pytest.raises(UsageError, match=r"torch\.optim\.Optimizer\._optimizer_step_post_hooks"):
        torch_internals.check()


def test_the_supported_range_is_the_required_one():
    assert f'"torch{torch_internals.SUPPORTED}"' in (Path(__file__).parents[1] / "pyproject.toml").read_text()


def test_a_call_through_an_accessor_counts_as_its_caller_s():
    class Probe:
        @property
        def _local_tensor(self):
            return called_by_task()

    def call_from(module):
        return eval("read(probe)", {"__name__": module, "read": torch_internals.local_shard, "probe": Probe()})

    assert call_from("my_task")
    assert not call_from("scaletrain.backends.engine")


@pytest.mark.slow
def test_the_check_imports_no_more_of_torch():
    script = (
        "import sys, torch; before = set(sys.modules); from scaletrain import torch_internals; torch_internals.check();"
        "print([name for name in set(sys.modules) - before if name.startswith('torch')])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
