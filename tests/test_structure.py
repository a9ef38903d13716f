"""The source stays easy to read. import-linter holds its layers, and keeps it free of cycles."""

import ast
import inspect
import re
from collections import Counter
from pathlib import Path

import pytest

import scaletrain as st
from harness import ROOT

PACKAGE = Path(st.__file__).parent
SOURCES = {path.relative_to(PACKAGE): path.read_text() for path in PACKAGE.rglob("*.py")}


def nodes(kind):
    for path, source in SOURCES.items():
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, kind):
                yield path, node


def test_no_folder_has_more_than_12_modules():
    sizes = Counter(path.parent for path in SOURCES if path.name != "__init__.py")
    assert {folder: size for folder, size in sizes.items() if size > 12} == {}


def test_every_module_and_public_class_says_what_it_is_for():
    assert [path for path, module in nodes(ast.Module) if not ast.get_docstring(module)] == []
    public = [(path, node) for path, node in nodes(ast.ClassDef) if not node.name.startswith("_")]
    assert [(path, node.name) for path, node in public if not ast.get_docstring(node)] == []


@pytest.mark.parametrize(("kind", "limit"), [(ast.NamedExpr, 3), (ast.IfExp, 10)], ids=["assignment", "conditional"])
def test_dense_expressions_are_rare(kind, limit):
    lines = sum(source.count("\n") for source in SOURCES.values())
    assert 1000 * len(list(nodes(kind))) / lines < limit


def test_no_loops_header_holds_a_conditional():
    for path, loop in nodes(ast.For):
        assert not any(isinstance(node, ast.IfExp) for node in ast.walk(loop.iter)), f"{path}:{loop.lineno}"


def test_the_loop_fits_on_a_screen():
    assert len(inspect.getsourcelines(st.Trainer._loop)[0]) <= 30


def test_the_architecture_page_names_only_what_exists():
    page = (ROOT / "docs/architecture.md").read_text()
    paths = re.findall(r"`([\w/]+\.py)`", page)
    assert len(paths) > 20
    assert [path for path in paths if not (PACKAGE / path).exists() and not (ROOT / path).exists()] == []
    folders = {path.parts[0] for path in SOURCES if len(path.parts) > 1} - {"cluster"}
    assert [folder for folder in folders if f"{folder}/" not in page] == []
