"""Keeps Paddle Inference from running in int8 the operators of a .pdmodel that it would get wrong.

The engine hands ranges through every operator that moves values, and runs in int8 those that get
one. It hands none through a clip.
"""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from . import _compat

_LARGEST = float(np.finfo(np.float32).max)
_AFTER_CONVOLUTION = "elementwise_add", "relu", "relu6", "quantize_linear", "dequantize_linear"


def _names(slots: Any, *keys: str) -> list[str]:
    """Of these inputs or outputs of an operator, or of all."""
    return [name for e in slots if e.parameter in keys or not keys for name in e.arguments]


class _Block:
    def __init__(self, block: Any) -> None:
        self._block, self._tensors = block, {each.name: each for each in block.vars}
        self._makers = {name: op for op in block.ops for name in _names(op.outputs)}
        self._readers = Counter(name for op in block.ops for name in _names(op.inputs))

    def _way_from_convolution(self, name: str) -> tuple[str, ...] | None:
        """The operators since one, if no other reads what they give."""
        way: tuple[str, ...] = ()
        while (op := self._makers.get(name)) is not None and self._readers[name] == 1:
            if op.type.endswith("conv2d"):
                return way
            if op.type not in _AFTER_CONVOLUTION:
                break
            way, (name,) = (*way, op.type), _names(op.inputs, "X")
        return None

    def _sides(self, op: Any) -> tuple[bool, bool]:
        """Whether it needs a fence before it, and after."""
        own = {each.name: each for each in op.attrs}
        if op.type == "pool2d":
            # oneDNN has no kernel for windows of several sizes.
            is_uneven = own["adaptive"].b and set(own["ksize"].ints or own["ksize"].longs) != {1}
            return is_uneven, is_uneven
        if op.type == "scale" or (
            op.type == "dropout" and own["dropout_implementation"].s == "downgrade_in_infer"
        ):
            # It moves a range the wrong way, and drops the bias.
            return True, True
        if op.type == "concat":
            # It fails on signed codes beside unsigned ones, and loses track of which are which.
            ways = set(map(self._way_from_convolution, _names(op.inputs, "X")))
            return False, len(ways) > 1 or None in ways
        # The range of one part would clip the others, and a difference would lose its sign.
        return False, op.type in ("split", "slice", "elementwise_sub")

    def _clips(self, slots: Any, key: str, is_after: bool) -> Iterator[Any]:
        """Gives the operator other tensors there, and yields what joins them to its own."""
        for names in (each.arguments for each in slots if each.parameter == key):
            for index, old in enumerate(names):
                if _compat.is_float32(self._tensors[old]):
                    (new := self._block.vars.add()).CopyFrom(self._tensors[old])
                    names[index] = new.name = f"{old}.fenced_{len(self._block.vars)}"
                    ends = (new.name, old) if is_after else (old, new.name)
                    yield _compat.clip_message(*ends, _LARGEST)

    def fence(self) -> None:
        ops = []
        for op, (before, after) in [(each, self._sides(each)) for each in self._block.ops]:
            ops += [*(self._clips(op.inputs, "X", is_after=False) if before else ()), op]
            ops += self._clips(op.outputs, "Out", is_after=True) if after else ()
        del self._block.ops[:]
        self._block.ops.extend(ops)


def add_fences(path: Path) -> None:
    program = _compat.old_program(path)
    _Block(program.blocks[0]).fence()
    path.write_bytes(program.SerializeToString())
