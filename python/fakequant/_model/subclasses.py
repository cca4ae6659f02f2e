"""Reads what the `forward` of a subclass of a linear or convolution layer does with its tensors."""

import ast
import functools
import inspect
import re
from collections.abc import Iterator
from typing import Any, Literal

from .products import CASTS, TRANSPOSES, syntax
from .readers import FACTS

_PRODUCT = re.compile(r"linear|matmul|_conv_forward|conv(_transpose)?\dd(_transpose|_same)?")
# What leaves rounded values rounded, and their axes in place.
_HARMLESS = (*CASTS, "pad")


def _behind(node: ast.AST, steps: tuple[str, ...]) -> ast.AST:
    match node:
        case ast.Call(ast.Attribute(_, "pad"), [inner, *_]) if "pad" in steps:
            return _behind(inner, steps)
        case ast.Call(ast.Attribute(inner, step)) | ast.Attribute(inner, step) if step in steps:
            return _behind(inner, steps)
    return node


def _is_own(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Attribute) and ast.unparse(node) == f"self.{name}"


def _product(node: ast.AST) -> tuple[ast.AST, ast.AST | None] | None:
    """Its input, and `self.weight` unless a base class supplies that."""
    match node:
        case ast.Call(ast.Attribute(ast.Call(ast.Name("super")), "forward"), [x, *_]):
            return x, None
        case ast.BinOp(x, ast.MatMult(), weight):
            pass
        case ast.Call(ast.Attribute(_, name) | ast.Name(name), [x, *rest], keywords):
            given = [*rest, *(each.value for each in keywords if each.arg == "weight")]
            if not (given and _PRODUCT.fullmatch(name)):
                return None
            weight = given[0]
        case _:
            return None
    own = _behind(weight, CASTS + TRANSPOSES)
    return (x, own) if _is_own(own, "weight") else None


def _keeps_axes(product: ast.AST, weight: ast.AST | None, stock: type, out_first: bool) -> bool:
    """Whether it sums over the axis of the weight that the stock layer does."""
    if weight is None:
        return True
    name = ast.unparse(product.func) if isinstance(product, ast.Call) else "matmul"
    steps = (each for each in ast.walk(product) if isinstance(each, ast.Attribute))
    flips = sum(e.attr in TRANSPOSES and _behind(e, CASTS + TRANSPOSES) is weight for e in steps)
    if not name.endswith("matmul"):
        is_transposed = "Transpose" in stock.__name__
        return not flips and ("transpose" in name) == is_transposed
    # Paddle's takes transposes as further arguments.
    more = [*getattr(product, "args", ())[2:], *getattr(product, "keywords", ())]
    given = [ast.unparse(each) for each in more]
    return given in ([], ["transpose_y=True"]) and (flips + len(given)) % 2 == out_first


def _uses(tree: ast.AST) -> Iterator[ast.AST]:
    """Its nodes, less those that ask only for a shape, a type or the like."""
    if not (isinstance(tree, ast.Attribute) and tree.attr in FACTS):
        yield tree
        for child in ast.iter_child_nodes(tree):
            yield from _uses(child)


def _is_all(function: ast.FunctionDef) -> bool:
    """Whether its first argument goes to the product alone, and that is what it returns."""
    name = [*(each.arg for each in function.args.args), "", ""][1]
    passed, nodes = set[ast.AST](), list(_uses(function))
    for node in nodes:
        match node:
            case ast.Assign([ast.Name() as target], value) if target.id == name:
                if getattr(source := _behind(value, _HARMLESS), "id", None) == name:
                    passed |= {target, source}
            case ast.Return(value):
                found = _product(_behind(value, CASTS)) if value else None
                if not found or getattr(x := _behind(found[0], _HARMLESS), "id", None) != name:
                    return False
                passed.add(x)
    return all(each in passed for each in nodes if isinstance(each, ast.Name) and each.id == name)


@functools.lru_cache(maxsize=1024)
def roundable(kind: type, stock: type, out_first: bool) -> Literal["all", "weight"] | None:
    """None if the weight may be changed or used otherwise, as by a mask or another quantizer."""
    own = [each for each in kind.__mro__ if each not in stock.__mro__]
    if any(_PRODUCT.fullmatch(name) for each in own for name in vars(each)):
        return None  # A product of its own, which may do anything with the weight.
    names, functions = ["forward"], list[Any]()
    for name in names:
        for member in (vars(each).get(name) for each in own):
            member = getattr(member, "fget", member)
            if not inspect.isfunction(member):
                continue
            tree = syntax(member)
            found = next((n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef)), None)
            if found is None or [each.arg for each in found.args.args[:1]] != ["self"]:
                if name == "forward":
                    return None
                continue
            functions.append(found)
            named = (each.attr for each in ast.walk(found) if isinstance(each, ast.Attribute))
            names += [each for each in dict.fromkeys(named) if each not in names]
    nodes = [node for each in functions for node in _uses(each)]
    products = {each: product[1] for each in nodes if (product := _product(each))}
    weights = {each for at, each in products.items() if _keeps_axes(at, each, stock, out_first)}
    if not weights or any(_is_own(each, "weight") and each not in weights for each in nodes):
        return None
    return "all" if all(_is_all(e) for e in functions if e.name == "forward") else "weight"
