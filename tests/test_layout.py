"""A name in the source means one thing, and every file says what it is for."""

import ast
from collections import defaultdict
from pathlib import Path

import pytest

import stateline

ROOT = Path(stateline.__file__).parent
# The forms of one operation have one name in all of these.
RELATED = {
    "kernels/cpp",
    "kernels/interface",
    "kernels/invariant",
    "kernels/torch",
    "kernels/triton",
    "layers",
    "models",
    "quantization",
}
# These are named after their place in a package.
CONVENTIONAL = {"__init__.py", "base.py"}


@pytest.fixture(scope="module")
def modules():
    return {path.relative_to(ROOT): ast.parse(path.read_text()) for path in ROOT.rglob("*.py")}


def repeated(names_and_places):
    places = defaultdict(list)
    for name, place in names_and_places:
        places[name].append(str(place))
    return {name: found for name, found in places.items() if len(found) > 1}


def only_reexports(module):
    """Such a file has the name that vLLM gives it."""
    return [type(node) for node in module.body] == [ast.Expr, ast.ImportFrom, ast.Assign]


def test_no_two_classes_share_a_name(modules):
    classes = [
        (node.name.lstrip("_"), path)
        for path, module in modules.items()
        for node in ast.walk(module)
        if isinstance(node, ast.ClassDef)
    ]
    assert repeated(classes) == {}


def test_no_two_unrelated_files_share_a_name(modules):
    files = {
        (path.name, "an operation" if str(path.parent) in RELATED else path.parent)
        for path, module in modules.items()
        if path.name not in CONVENTIONAL and not only_reexports(module)
    }
    assert repeated(files) == {}


def test_every_package_and_module_has_a_docstring(modules):
    assert [str(path) for path, module in modules.items() if not ast.get_docstring(module)] == []
    assert {path.parent for path in modules if path.parent / "__init__.py" not in modules} == set()
