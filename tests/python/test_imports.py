"""The package's structure, read from its source: who imports whom, and where private names are."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

import paddle
import torch
from support import run_python

PACKAGE = Path(__file__).parents[2] / "python" / "fakequant"
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
FRAMEWORKS = {"torch", "paddle"}
# Each imports only from itself and from those before it. The other top-level modules come first.
ORDER = [
    "_tensors",
    "_calibrator",
    "_io",
    "_layers",
    "_graph",
    "_model",
    "_export",
    "_algorithms",
    "_analysis",
    "_cli",
]
ON_TOP = {*FRAMEWORKS, "__init__", "__main__"}
PRIVATE = re.compile(r"_(?!\w*__$)\w+")
# Paddle documents none of these, though they have no underscore.
UNPROMISED = re.compile(
    r"paddle\.(base|fluid|framework\.\w+\.|framework\.core|jit\.(dy2static|marker|sot)"
    r"|utils\.cpp_extension\.extension_utils)"
)


def room(path):
    return path.parts[0].removesuffix(".py")


def rank(name):
    return len(ORDER) if name in ON_TOP else ORDER.index(name) if name in ORDER else -1


def nodes(*kinds):
    for path, tree in TREES.items():
        yield from ((path, node) for node in ast.walk(tree) if isinstance(node, kinds))


def imports():
    """Each file, with the full name of everything that it imports, at any depth."""
    for path, node in nodes(ast.Import, ast.ImportFrom):
        prefix = ""
        if isinstance(node, ast.ImportFrom):
            package = ".".join(("fakequant", *path.parent.parts))
            prefix = resolve_name("." * node.level + (node.module or ""), package) + "."
        yield from ((path, prefix + alias.name) for alias in node.names)


def test_every_folder_has_its_place_in_the_order():
    assert {path.parts[0] for path in TREES if len(path.parts) > 1} <= {*ORDER, *FRAMEWORKS}


def test_imports_point_one_way():
    wrong = []
    for path, name in imports():
        top, target = [*name.split("."), None][:2]
        if top in FRAMEWORKS and room(path) != top:
            wrong.append(f"{path}: {name}")
        elif top == "fakequant" and target != room(path):
            is_beside = target in FRAMEWORKS or rank(target) > rank(room(path))
            wrong += [f"{path}: {name}"] * is_beside
    assert not wrong, "\n".join(wrong)


def test_numpy_use_imports_no_framework():
    source = """
import sys, numpy, fakequant as fq, fakequant._cli.main
fq.dequantize(fq.quantize(fq.cast(numpy.ones(32), "int4"), "mxfp4:rounding=stochastic"))
print(sorted({"torch", "paddle"} & set(sys.modules)))
"""
    assert run_python(source) == "[]"


def own_nodes(*kinds):
    return ((path, node) for path, node in nodes(*kinds) if path.name != "_compat.py")


def attributes_by_text():
    """Each use of `vars(x)["name"]`, `getattr(x, "name")` and their like, and whether it stores."""
    for path, node in own_nodes(ast.Subscript, ast.Call):
        if isinstance(node, ast.Subscript):
            owner, keys, stores = node.value, [node.slice], isinstance(node.ctx, ast.Store)
        else:
            owner, keys, stores = node.func, node.args[:2], ast.unparse(node.func) == "setattr"
        if re.search(r"^(vars\(|\w+attr$)|\.__dict__", ast.unparse(owner)):
            yield from ((path, key.value, stores) for key in keys if isinstance(key, ast.Constant))


def our_names():
    yield from ("_asdict", "_fields", "_make", "_replace")  # Of a NamedTuple.
    yield from (node.name for _, node in own_nodes(ast.FunctionDef, ast.ClassDef))
    yield from (node.id for _, node in own_nodes(ast.Name) if isinstance(node.ctx, ast.Store))
    yield from (node.arg for _, node in own_nodes(ast.keyword))
    yield from (key.value for _, node in own_nodes(ast.Dict) for key in node.keys if is_text(key))
    yield from (name for _, name, stores in attributes_by_text() if stores)
    for _, node in nodes(ast.Attribute):
        if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr
    for _, node in nodes(ast.ClassDef):
        yield from (each.name for each in node.body if isinstance(each, ast.FunctionDef))


def is_text(node):
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def private_uses():
    for path, name in [*imports(), *((path, ast.unparse(n)) for path, n in nodes(ast.Attribute))]:
        top, *rest = name.split(".")
        if top in FRAMEWORKS and (any(map(PRIVATE.fullmatch, rest)) or UNPROMISED.match(name)):
            yield path, name
    # Whose object it is cannot be seen, so a name is theirs if they have it or we define none.
    ours = set(our_names())
    of_layers = {"torch": dir(torch.nn.Linear(1, 1)), "paddle": dir(paddle.nn.Linear(1, 1))}
    of_tensors = {"torch": dir(torch.Tensor), "paddle": dir(paddle.Tensor)}
    uses = [(path, n.attr, ast.unparse(n.value) == "self") for path, n in nodes(ast.Attribute)]
    uses += [(path, str(name), False) for path, name, _ in attributes_by_text()]
    for path, node in nodes(ast.ClassDef):
        uses += [(path, each.name, True) for each in node.body if isinstance(each, ast.FunctionDef)]
    for path, name, is_on_self in uses:
        # No class of ours is a tensor.
        theirs = [of_layers] if is_on_self else [of_layers, of_tensors]
        is_private = PRIVATE.fullmatch(name)
        if is_private and (name not in ours or any(name in t.get(room(path), ()) for t in theirs)):
            yield path, name


def test_private_names_of_a_framework_are_in_its_compat_file():
    wrong = {f"{path}: {name}" for path, name in private_uses() if path.name != "_compat.py"}
    assert not wrong, "\n".join(sorted(wrong))
