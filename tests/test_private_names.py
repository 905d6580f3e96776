"""llmkit uses no private name of a library, since any release may change one."""

import ast
from pathlib import Path

import pytest

import llmkit

PACKAGE = Path(llmkit.__file__).parent
# The standard library documents these, despite the underscore.
DOCUMENTED = {"_exit", "_asdict", "_fields", "_make", "_replace"}
# This file patches Triton's interpreter, which only checks without a GPU use.
EXEMPT = PACKAGE / "kernels/triton/interpreter.py"


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in DOCUMENTED


def private_names(source):
    """Private names that a module imports from a library, or uses on an object but never sets."""
    used, own = set(), set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=names):
                used.update(part for alias in names for part in alias.name.split("."))
            case ast.ImportFrom(module=module, names=names) if not module.startswith("llmkit"):
                used.update(module.split("."), (alias.name for alias in names))
            case ast.Attribute(value=ast.Name("self" | "cls") | ast.Call(ast.Name("super"))):
                own.add(node.attr)
            case ast.Attribute(attr=name):
                used.add(name)
            case ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [_, ast.Constant(name), *_]):
                used.add(name)
    return set(filter(is_private, used - own))


@pytest.mark.parametrize(
    "source",
    [
        "import ray._private.state",
        "from ray._private.node import Node",
        "from torch import _private as dynamo",
        "torch._private.call()",
        "build(config)._private = None",
        "getattr(model, '_private', False)",
    ],
)
def test_each_way_to_reach_a_private_name_is_found(source):
    assert private_names(source) == {"_private"}


def test_the_package_uses_no_private_name_of_a_library():
    found = {
        f"{path.relative_to(PACKAGE)}: {name}"
        for path in PACKAGE.rglob("*.py")
        if path != EXEMPT
        for name in private_names(path.read_text("utf-8"))
    }
    assert not found
