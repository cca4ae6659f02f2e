"""The public face of export, which can be imported without the packages that write files."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from torch import Tensor, nn

from .. import _checks
from .._io.files import PathLike
from .._model.examples import arguments
from .._model.serving import EXAMPLE, SERVED
from .._model.targeting import sole_graph
from ._prepare import MODELS, TORCH


def _names(names: Sequence[str] | None) -> Sequence[str] | None:
    # torch would take each letter of a string for a name.
    return [names] if isinstance(names, str) else names


def export_onnx(
    model: nn.Module,
    args: Tensor | Sequence[Any],
    path: PathLike,
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
) -> None:
    """Writes the model, as it evaluates, to ONNX with QuantizeLinear and DequantizeLinear.

    `model(*args, **kwargs)` is an example call. The other arguments are those of
    `torch.onnx.export`. Without `dynamic_shapes`, the first axis of each input may have any length
    that the model allows; `{}` fixes every shape.

    The opset is 21, and past 1.5 GiB the weights go to `path`.data. It needs memory for a second
    set of weights. Signed 8-bit codes are stored as uint8, with 128 added, and half precision is
    cast to float32 and back. LSTM and GRU become ONNX's operators, so `proj_size` is refused. LoRA
    is merged, and transformers' experts take any routing. Plain `torch.onnx.export` cannot
    translate our operators.

    Raises:
        ValueError: ONNX cannot give a quantizer's bits, or an observer has seen no data. No file is
            then written. The model never changes.
    """
    if not isinstance(args, Tensor | tuple | list):
        raise _checks.wrong_type("args", "a tensor, or a tuple of the model's arguments", args)
    if find_spec("onnxscript") is None:
        raise ImportError("export_onnx needs onnxscript: pip install 'fakequant[onnx]'")
    from ._onnx import export as write

    inputs = (args,) if isinstance(args, Tensor) else tuple(args)
    names = {"input_names": _names(input_names), "output_names": _names(output_names)}
    write(model, (inputs, dict(kwargs or {})), path, dynamic_shapes, **names)


def export(model: nn.Module, path: PathLike, example: Any = None, **options: Any) -> None:
    """Writes the file or folder of the model's target, whole or not at all.

    For ONNX, `example` is as for `prepare`, and by default has the shapes of the one that it was
    given. The options are `dynamic_shapes`, `input_names` and `output_names`, as for `export_onnx`.

    A target that loads weights as codes also takes `tokenizer`, by default that of the place which
    the model came from, and `overwrite=True`, without which it replaces nothing.

    With `overwrite`, a folder's other files stay. A path that ends in .gguf or .onnx is one file.

    Raises:
        ValueError: The model has no target, or a quantizer is turned off or has seen no data. No
            file is then written. The model never changes.
    """
    inner = TORCH.unwrapped(model)
    if SERVED in vars(inner):
        from ._served import write

        return write(
            inner, path, vars(inner).get(EXAMPLE) if example is None else example, **options
        )
    if (graph := sole_graph(MODELS.named_layers(inner))) is None:
        raise ValueError("the model has no target: give prepare one, or call export_onnx")
    if (example := graph._example if example is None else example) is None:
        raise ValueError("a model from from_pretrained needs example=")
    args, kwargs = arguments(TORCH, inner, example)
    export_onnx(inner, args, path, kwargs=kwargs, **options)
