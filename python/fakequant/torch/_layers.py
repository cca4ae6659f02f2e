"""The quantizing layer, and its state in checkpoints and under `to`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn

from .. import _checks
from .._files import Array
from .._layers.quantizer import NOTHING_PENDING, STORED
from .._layers.standalone import Standalone
from . import _observe


def _inference_mode(mode: bool) -> AbstractContextManager[Any]:
    # Only if needed: one that Ctrl-C leaves open resets the gradient mode when it is collected.
    is_set = mode == torch.is_inference_mode_enabled()
    return nullcontext() if is_set else torch.inference_mode(mode)


class FakeQuantize(Standalone, nn.Module):
    __doc__ = Standalone.__doc__
    _layer_type = nn.Module

    def _allocate(self, shapes: dict[str, tuple[int, ...]]) -> None:
        first = not hasattr(self, "count")
        # State that is sized under inference_mode must still be able to train.
        with _inference_mode(False):
            device = None if first else self.count.device
            fresh = {
                name: torch.zeros(shape, dtype=torch.float32, device=device)
                for name, shape in shapes.items()
            }
            # Not a buffer, or DistributedDataParallel would overwrite it with that of rank 0.
            self.pending = fresh.pop("pending").fill_(NOTHING_PENDING)
            for name, tensor in fresh.items():
                if name != "range" or self._observer != "learned":
                    self.register_buffer(name, tensor)
                elif first:
                    self.range = nn.Parameter(tensor)
                else:
                    self.range.data = tensor

    def _fit(self, shape: Sequence[int]) -> None:
        if torch.compiler.is_compiling():
            raise RuntimeError(
                "a per-channel observer must have its size before torch.compile: run the model "
                "once in evaluation mode, or give FakeQuantize its channels"
            )
        super()._fit(shape)

    def _observe(self, x: Tensor, mode: str) -> tuple[Tensor, Tensor]:
        observe = _observe.observe_traced if torch.compiler.is_compiling() else _observe.observe
        state = self.range, self.count, self.history, self.pending, self.share
        return observe(x, self._plan.evaluation_scheme, self._observer, mode, *state)

    def _read_state(self) -> dict[str, Array]:
        names = () if self._observer == "dynamic" else (*STORED, "pending")
        return {name: getattr(self, name).numpy(force=True).copy() for name in names}

    def _write_state(self, state: dict[str, Array]) -> None:
        groups = len(state["count"])
        if groups != self._groups():
            self._allocate(self._state_shapes(groups))
        for name, values in state.items():
            tensor = getattr(self, name)
            with _inference_mode(tensor.is_inference()):
                tensor.detach().copy_(torch.from_numpy(values))

    def _drop_gradient(self) -> None:
        self.range.grad = None

    def _fold(self, extremes: Tensor) -> None:
        _observe.fold(
            extremes, self._observer, self.range, self.count, self.history, self.pending, self.share
        )

    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor):
            raise _checks.wrong_type("x", "a torch tensor", x)
        if not x.is_floating_point():
            raise TypeError(f"x must be float16, bfloat16, float32 or float64, got {x.dtype}")
        if not torch.compiler.is_compiling() and not self._has_run:
            self._has_run = True
        y: Tensor = self._quantize(x)
        return y

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keeping_dtype(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        was_meta = self._observer != "dynamic" and self.count.is_meta
        super()._apply(keeping_dtype, recurse)  # type: ignore[no-untyped-call]
        if was_meta:
            # to_empty leaves memory as it finds it.
            self._allocate(self._state_shapes(self._groups()))
        elif self._observer != "dynamic":
            self.pending = keeping_dtype(self.pending)
        return self

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        state, prefix, *_, errors = arguments
        stateful = self._observer != "dynamic"
        if stateful and all(prefix + name in state for name in STORED):
            saved, known = state[prefix + "count"].numel(), self._groups()
            shapes = {name: tuple(state[prefix + name].shape) for name in STORED}
            expected = self._state_shapes(saved if 0 in (saved, known) else known)
            if any(shapes[name] != expected[name] for name in STORED):
                # Reported here, since torch would load the parts that do fit.
                errors.append(
                    f"the observer {prefix.rstrip('.')} needs the shapes "
                    f"{[expected[name] for name in STORED]}, got {list(shapes.values())}: its "
                    "scheme, channels or window_size differ from the checkpoint's"
                )
                return
            if not known or not saved:
                self._allocate(self._state_shapes(known or saved))
            for name in STORED:
                state[prefix + name] = (
                    state[prefix + name] if saved else getattr(self, name)
                ).float()
        super()._load_from_state_dict(*arguments, **keywords)
        if stateful:
            self.pending = torch.full_like(self.range.detach(), NOTHING_PENDING)
