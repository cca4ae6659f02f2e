"""What the functions on whole models need to know of a framework."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from .._layers.quantizer import Quantizer
from .._layers.site import Geometry
from .patterns import Named


class Framework(Protocol):
    # Its FakeQuantize, its PerExpert and its Graph.
    quantizer_type: Any
    experts_type: Any
    graph_type: Any
    # The linear layers that version 1 of checkpoints had in float.
    late_classes: tuple[type, ...]

    def named_layers(self, model: Any) -> Named:
        """The model and all its sublayers, each under every name that it has."""

    def own_parameters(self, layer: Any) -> dict[str, Any]: ...

    def shape(self, parameter: Any) -> Sequence[int]:
        """(0,) if it is lazy."""

    def stock_class(self, layer: Any) -> Any:
        """The linear or convolution class that the layer derives from, or None."""

    def geometry(self, layer: Any) -> Geometry:
        """Of a layer that has a stock class."""

    def obstacle(self, layer: Any) -> str | None:
        """Why a layer stays in float, if for a reason that only this framework has.

        Raises:
            ValueError: `prepare` is to refuse the layer, unless it is excluded.
        """

    def rounding(self, layer: Any) -> str | None:
        """Describes a layer that rounds its input but is no `Quantizer`."""

    def bypassed(self, parent: Any) -> Iterable[Any]:
        """The sublayers whose weights `parent` is known to use without calling them."""

    def is_callable(self, layer: Any) -> bool:
        """Whether calling the layer runs its hooks. A container may have no forward."""

    def compiled_parts(self, layer: Any) -> Iterable[Any]:
        """The layer or sublayers whose quantizers it may run without their noticing."""

    def inner_forward(self, layer: Any) -> Any:
        """What the layer's `forward` calls, inside the wrappers that `set_class` can reach into."""

    def own_class(self, layer: Any) -> type:
        """Its class, apart from any that the framework has derived from that."""

    def set_class(self, layer: Any, own: type) -> None:
        """Replaces `own_class`, and `inner_forward` if that came from it."""

    def output_mixins(self, layer: Any) -> tuple[type, ...]:
        """What the class of a layer derives from when its output is rounded."""

    def before_change(self, named: Named, new: list[Quantizer]) -> None:
        """Makes graphs and wrappers follow `prepare` or `unprepare`, or raises ValueError."""

    def has_replicas(self, layer: Any) -> bool:
        """Whether it is a wrapper that averages gradients over ranks."""

    def onload(self, named: Named) -> None:
        """Brings back the state of offloaded quantizers, and puts a sharded model at rest."""

    def shard_groups(self, model: Any) -> list[Any]:
        """The process groups that together span the ranks of a sharded model."""

    def watch_ranks(self, model: Any) -> None:
        """Has its ranks pool what they observe, if it is sharded. `open_shortcuts` undoes it."""

    def resident(self, layer: Any) -> AbstractContextManager[Any]:
        """Within it, the layer has the whole of the tensors that it has offloaded or sharded."""

    def watch_first_run(self, model: Any) -> None:
        """Has `note_run` called after the model's next eager call. `open_shortcuts` undoes it."""

    def device(self, around: list[Any]) -> Any:
        """Where the first layer runs, which lies in the others. None if it has no weight."""

    def blank_copy(self, quantizer: Any) -> Quantizer | None:
        """Of one that is new. None if only its constructor can make another."""

    def add(self, layer: Any, name: str, sublayer: Any) -> None: ...

    def move(self, quantizer: Any, device: Any) -> None: ...

    def attach_output(self, layer: Any, quantizer: Quantizer) -> None:
        """Fills OUTPUT_SLOT, and hooks `quantize_output`."""

    def detach_output(self, layer: Any) -> None: ...

    def close_shortcuts(self, named: Named) -> None:
        """Turns off the paths that would sometimes go around a prepared layer."""

    def open_shortcuts(self, named: Named) -> None: ...

    def unwrapped(self, model: Any) -> Any:
        """The model inside any compiler's or data-parallel wrapper, which lengthens its names."""

    def is_grad_enabled(self) -> bool: ...

    def set_grad_enabled(self, enabled: bool) -> None: ...

    def uncompiled(self) -> AbstractContextManager[Any]:
        """Within it, a compiled model runs its Python code."""

    def products(self, hear: Callable[[Any, Any], None]) -> AbstractContextManager[Any]:
        """Within it, hear(rows, matrix) gets the operands of each product, if they can be seen."""

    def unloadable(self, model: Any, is_packed: bool) -> set[str]:
        """The names of the weights that transformers cannot load as codes."""

    def is_tensor(self, value: object) -> bool: ...

    def as_input(self, value: Any, model: Any) -> Any:
        """A tensor or an array as a tensor on the model's device, and anything else as it is.

        An array of floats takes the dtype of the model's weights, since NumPy's default is float64.
        """

    def gather(self, value: Any, process_group: Any) -> list[Any]:
        """What every rank passed, in their order."""
