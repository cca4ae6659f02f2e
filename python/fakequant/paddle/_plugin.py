"""Loads the compiled plugin, and calls its operators."""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager, nullcontext
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import paddle
from paddle import Tensor

from .. import _core
from . import _compat
from ._compat import Value, in_dygraph_mode, unified

# What a tensor is in eager mode, and while a static graph is built.
TENSOR_TYPES = (paddle.Tensor, Value)

_REBUILD = (
    "With this Paddle installed, run `pip install --no-build-isolation --force-reinstall "
    "--no-deps .` in fakequant's source folder."
)


# An enumerator searches for its own name, which takes longer than a small kernel.
@functools.cache
def dtype_name(dtype: Any) -> str:
    """NumPy's name for one of Paddle's dtypes."""
    # Not str(dtype), which calls uint16 "bfloat16".
    return str(getattr(dtype, "name", dtype)).lower()


def _running_paddle() -> str:
    """The line that the build writes into built_for.txt."""
    platform = "cpu"
    if paddle.device.is_compiled_with_rocm():
        platform = "hip"
    elif paddle.device.is_compiled_with_cuda():
        platform = "cuda"
    return f"{paddle.version.full_version} {platform} {paddle.version.commit}"


def load(folder: Path) -> ModuleType:
    """Register the operators, and return the plugin's own Python module."""
    library, stamp = folder / "libfakequant_paddle.so", folder / "built_for.txt"
    if not (library.exists() and stamp.exists()):
        raise ImportError(
            f"This fakequant was built without its Paddle plugin (FAKEQUANT_PADDLE=OFF). {_REBUILD}"
        )
    built_for, running = stamp.read_text().strip(), _running_paddle()
    if built_for != running:
        raise ImportError(
            f"fakequant's plugin was built for Paddle {built_for}, but this is Paddle {running}. "
            + _REBUILD
        )
    _compat.register_operators(str(library))
    loader = ExtensionFileLoader("_eager", str(library))
    return loader.create_module(ModuleSpec(loader.name, loader, origin=loader.path))


def needs_grad(value: object) -> bool:
    return not getattr(value, "stop_gradient", True) and paddle.is_grad_enabled()


def keeping_dtypes() -> AbstractContextManager[Any]:
    """Under O2 without `use_promote`, AMP halves the inputs even of a copy or a reshape."""
    return paddle.amp.auto_cast(enable=False) if _compat.amp_casts_all() else nullcontext()


def check_tensor(name: str, value: object, /) -> None:
    """Refuses what Paddle would crash on: no tensor, or a sparse, distributed or freed one."""
    if isinstance(value, paddle.Tensor):
        compiled.check_readable(name, value)
    elif not isinstance(value, Value):
        raise TypeError(f"{name} must be a Paddle tensor, got {type(value).__name__}")
    elif not value.is_dense_tensor_type() or value.is_dist():
        raise TypeError(f"{name} must be a dense tensor, got {value.type()}")


def passing_gradient(x: Tensor, values: Tensor) -> Tensor:
    """`values`, whose gradient goes to x as it is."""
    # Paddle's own entry takes twenty times as long, and a PyLayer crashes in the second backward
    # pass of a retained graph.
    return _compat.whole_view(compiled.stand_in(x, values))  # type: ignore[no-any-return]


@unified
def run(name: str, options: str, *inputs: Any) -> list[Tensor]:
    """Call an operator with its inputs in their registered order. The first is never optional."""
    # The leading inputs that get a gradient, which only the first output can give them.
    names, differentiable, is_identity, has_is_test = _describe(name)
    x, is_eager = inputs[0], in_dygraph_mode()
    is_direct = is_identity or not differentiable
    if is_eager and (is_direct or not any(map(needs_grad, inputs[:differentiable]))):
        outputs: list[Tensor] = compiled.execute(name, options, *inputs)
        if is_identity and needs_grad(x):
            outputs[0] = passing_gradient(x, outputs[0])
        return outputs
    if not (is_eager or _compat.in_pir_mode()):
        raise RuntimeError("fakequant needs eager mode or PIR, but FLAGS_enable_pir_api is off")
    for index, (argument, value) in enumerate(zip(names.split(), inputs, strict=True)):
        if value is not None or index == 0:
            check_tensor(argument, value)
    if not is_eager and differentiable and x.ndim == 0:
        # A graph takes a 0-D gradient for an absent one.
        out, *others = run(name, options, x.reshape([1]), *inputs[1:])
        return [out.reshape([]), *others]
    attributes = (options, False) if has_is_test else (options,)
    outputs = _compat.run_operator("fakequant_" + name, *inputs, *attributes)
    # Paddle would mark them all as needing a gradient.
    for output in outputs[bool(differentiable) :]:
        output.stop_gradient = True
    return outputs


# An editable install keeps compiled files apart from this one.
compiled = load(Path(_core.__file__).parent / "paddle")
_describe = functools.cache(compiled.describe)
