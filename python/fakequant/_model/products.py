"""Reads from the source of a class which of its parameters it multiplies, and along which axes."""

import ast
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

# A parameter's last axes: "in", "out", and "expert" for what holds experts, groups or heads.
Axes = tuple[str, ...]
_OUT_IN, _IN_OUT = ("out", "in"), ("in", "out")
_FRAMEWORKS = ("torch", "paddle")
# For each function, the position of its left operand. The right one follows.
_PRODUCTS = {"matmul": 0, "mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}
CASTS = ("float", "to", "type", "type_as", "astype", "cast", "contiguous")
TRANSPOSES = ("T", "mT", "t", "transpose")


def _operand(node: ast.expr, axes: Axes) -> Iterator[tuple[str, Axes]]:
    """The attribute of `self` that lies behind any casts, indices and transposes."""
    match node:
        case ast.Attribute(ast.Name("self"), name):
            yield name, axes
        case ast.Subscript(inner) | ast.Call(ast.Attribute() as inner):
            yield from _operand(inner, axes)
        case ast.Attribute(inner, step) if step in CASTS:
            yield from _operand(inner, axes)
        case ast.Attribute(inner, step) if step in TRANSPOSES:
            yield from _operand(inner, (*axes[:-2], *axes[:-3:-1]))


def _einsum(equation: str, operands: list[ast.expr]) -> Iterator[tuple[str, Axes]]:
    given, _, result = equation.replace(" ", "").partition("->")
    for letters, node in zip(given.split(","), operands, strict=False):
        summed = [each for each in letters if each not in result]
        new = [each for each in letters if each in result and given.count(each) == 1]
        if summed and new:
            names = {summed[-1]: "in", new[-1]: "out"}
            yield from _operand(node, tuple(names.get(each, "expert") for each in letters))


def _multiplied(node: ast.AST, linear: Axes) -> Iterator[tuple[str, Axes]]:
    match node:
        case ast.BinOp(left, ast.MatMult(), right):
            yield from (*_operand(left, _OUT_IN), *_operand(right, _IN_OUT))
        case ast.Call(ast.Attribute(owner, name), args, keywords) if name in _PRODUCTS:
            args = args if ast.unparse(owner) in _FRAMEWORKS else [owner, *args]
            operands, given = args[_PRODUCTS[name] :], {ast.unparse(each) for each in keywords}
            # Further arguments by position would be Paddle's transposes.
            for each, side in zip(operands, "xy", strict=True) if len(operands) == 2 else ():
                is_flipped = f"transpose_{side}=True" in given
                yield from _operand(each, _OUT_IN if (side == "x") != is_flipped else _IN_OUT)
        case ast.Call(ast.Attribute(owner, "linear"), [_, weight, *_]):
            yield from _operand(weight, linear) if ast.unparse(owner) != "self" else ()
        case ast.Call(ast.Attribute(_, "einsum"), [ast.Constant(str(equation)), *operands]):
            yield from _einsum(equation, operands)


def syntax(method: Any) -> ast.AST:
    """Empty for what is no function, or was typed at a prompt and so has no source."""
    try:
        source = inspect.getsource(method) if inspect.isfunction(method) else ""
        # An indented method needs a statement around it.
        return ast.parse("if 1:\n" * source[:1].isspace() + source)
    except (OSError, SyntaxError):
        return ast.parse("")


@functools.lru_cache(maxsize=1024)
def products(kind: type, for_paddle: bool = False) -> Mapping[str, Axes]:
    """By the names of attributes. It leaves out one that is multiplied in two ways."""
    found: dict[str, set[Axes]] = {}
    own = (each for each in kind.__mro__ if each.__module__.partition(".")[0] not in _FRAMEWORKS)
    members = {name: each for base in reversed([*own]) for name, each in vars(base).items()}
    for method in (each for name, each in members.items() if "init" not in name):
        for node in ast.walk(syntax(method)):
            for name, axes in _multiplied(node, _IN_OUT if for_paddle else _OUT_IN):
                found.setdefault(name, set()).add(axes)
    return {name: ways.pop() for name, ways in found.items() if len(ways) == 1}
