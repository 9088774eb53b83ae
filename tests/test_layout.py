"""Rules for the package's source that ruff, mypy and import-linter cannot state."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def parsed_modules(folder):
    """By name. That of a package keeps its `__init__`."""
    paths = sorted((ROOT / folder).rglob("*.py"))
    return {".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text()) for path in paths}


def imported_by(name, tree, modules):
    """Wherever the statement stands. `from package import module` needs that module, and not the package's names."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            choices = [[alias.name] for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            origin = ".".join([*name.split(".")[: -node.level], *filter(None, [node.module])])
            choices = [[f"{origin}.{alias.name}", origin] for alias in node.names]
        else:
            continue
        for targets in choices:
            known = [each for target in targets for each in (target, f"{target}.__init__") if each in modules]
            yield from known[:1]


def import_circle(modules):
    graph = {name: set(imported_by(name, tree, modules)) for name, tree in modules.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return " -> ".join(reversed(error.args[1]))
    return None


def test_no_modules_import_each_other_in_a_circle():
    assert import_circle(parsed_modules("tilewright")) is None


@pytest.mark.parametrize(
    "source", ["import p.a", "from . import a", "def f():\n from p.a import g", "if TYPE_CHECKING:\n from p import C"]
)
def test_each_kind_of_import_closes_a_circle(source):
    sources = {"p.__init__": "from p.a import C", "p.a": "from p import b", "p.b": source}
    assert import_circle({name: ast.parse(text) for name, text in sources.items()})


def is_kernel(function):
    """Triton reads the annotations of these, so they stay bare."""
    return any(ast.unparse(each).startswith("triton.jit") for each in function.decorator_list)


def is_annotated(function):
    parameters = [each for each in ast.walk(function.args) if isinstance(each, ast.arg)]
    return function.returns and all(each.annotation or each.arg in ("self", "cls") for each in parameters)


def test_the_python_beside_kernels_is_annotated():
    bare = [
        f"{name}.{node.name}"
        for name, tree in parsed_modules("tilewright/kernels").items()
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef) and not is_kernel(node) and not is_annotated(node)
    ]
    assert not bare, "\n".join(bare)
