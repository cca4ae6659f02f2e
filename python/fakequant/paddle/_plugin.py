"""Loads the compiled plugin, and calls its operators."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import paddle
from paddle.base import core
from paddle.base.framework import in_dygraph_mode, in_pir_mode
from paddle.jit.marker import unified
from paddle.utils.cpp_extension.extension_utils import load_op_meta_info_and_register_op

from .. import _core

# What a tensor is in eager mode, and while a static graph is built.
TENSOR_TYPES = (paddle.Tensor, core.pir.Value)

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
    load_op_meta_info_and_register_op(str(library))
    loader = ExtensionFileLoader("_eager", str(library))
    return loader.create_module(ModuleSpec(loader.name, loader, origin=loader.path))


def needs_grad(tensor: paddle.Tensor | None) -> bool:
    return tensor is not None and not tensor.stop_gradient and paddle.is_grad_enabled()


def keeping_dtypes() -> AbstractContextManager[Any]:
    """Under O2 without `use_promote`, AMP halves the inputs even of a copy or a reshape."""
    amp = core._get_amp_attrs()  # type: ignore[attr-defined]
    if amp._use_promote or amp._amp_level != core.AmpLevel.O2:
        return nullcontext()
    return paddle.amp.auto_cast(enable=False)


def check_tensor(name: str, value: object) -> None:
    """Refuses what Paddle would crash on: no tensor, or a sparse, distributed or freed one."""
    if isinstance(value, paddle.Tensor):
        compiled.check_readable(name, value)
    elif not isinstance(value, core.pir.Value):
        raise TypeError(f"{name} must be a Paddle tensor, got {type(value).__name__}")
    elif not value.is_dense_tensor_type() or value.is_dist():
        raise TypeError(f"{name} must be a dense tensor, got {value.type()}")


@functools.cache
def _identity_model() -> paddle.Tensor:
    """An output of Paddle's own entry, whose node of autograd later calls copy."""
    x = paddle.to_tensor([0.0], "float32", paddle.CPUPlace(), stop_gradient=False)
    model: paddle.Tensor = core.pir.ops._run_custom_op("fakequant_cast", x, None, "format=int8")[0]
    return model


def record_identity_gradient(x: paddle.Tensor, out: paddle.Tensor) -> paddle.Tensor:
    out.stop_gradient = False
    compiled.record_identity_gradient(_identity_model(), x, out)
    return out


@unified
def run(name: str, options: str, differentiable: int, /, **inputs: Any) -> list[paddle.Tensor]:
    """Call an operator with its inputs in their registered order.

    `differentiable` counts the leading inputs that get a gradient, which only the first output can
    give them. The first input is never optional.
    """
    outputs: list[paddle.Tensor]
    values = tuple(inputs.values())
    first = values[0]
    for argument, value in inputs.items():
        if (value is not None or first is None) and not isinstance(value, TENSOR_TYPES):
            check_tensor(argument, value)
    if in_dygraph_mode():
        if not (differentiable and any(map(needs_grad, values[:differentiable]))):
            return _execute(name, options, *values)
        if _has_identity_gradient(name):
            outputs = _execute(name, options, *values)
            record_identity_gradient(first, outputs[0])
            return outputs
    elif not in_pir_mode():
        raise RuntimeError("fakequant needs eager mode or PIR, but FLAGS_enable_pir_api is off")
    elif differentiable and first.ndim == 0:
        # A graph takes a 0-D gradient for an absent one.
        inputs[next(iter(inputs))] = first.reshape([1])
        out, *others = run(name, options, differentiable, **inputs)
        return [out.reshape([]), *others]
    for argument, value in inputs.items():
        if value is not None:
            check_tensor(argument, value)
    attributes = (options, False) if _has_is_test(name) else (options,)
    outputs = core.pir.ops._run_custom_op("fakequant_" + name, *values, *attributes)
    # Paddle would mark them all as needing a gradient.
    for output in outputs[bool(differentiable) :]:
        output.stop_gradient = True
    return outputs


# An editable install keeps compiled files apart from this one.
compiled = load(Path(_core.__file__).parent / "paddle")
# Runs an operator with no autograd.
_execute: Callable[..., list[paddle.Tensor]] = compiled.execute
_has_identity_gradient = functools.cache(compiled.has_identity_gradient)
_has_is_test = functools.cache(compiled.has_is_test)
