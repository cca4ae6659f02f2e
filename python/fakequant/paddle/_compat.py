"""Every name that we use and Paddle does not promise. Check each on an upgrade."""

from __future__ import annotations

import gc
import inspect
import json
import math
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import paddle
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from paddle import Tensor, _C_ops, _legacy_C_ops
from paddle.base import core
from paddle.base.dygraph.base import in_to_static_mode
from paddle.base.framework import EagerParamBase, _dygraph_guard
from paddle.base.framework import in_dygraph_mode as in_dygraph_mode
from paddle.base.framework import in_pir_mode as in_pir_mode
from paddle.base.layer_helper import LayerHelper
from paddle.base.proto import framework_pb2
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.dygraph_sharding_optimizer import (
    DygraphShardingOptimizer,
    DygraphShardingOptimizerV2,
)
from paddle.jit.dy2static.parameter_recorder import _global_inplace_map, _global_parameter_recorder
from paddle.jit.dy2static.program_translator import ProgramCache, ProgramTranslator, StaticFunction
from paddle.jit.marker import force_dynamic as force_dynamic
from paddle.jit.marker import not_to_static as not_to_static
from paddle.jit.marker import unified as unified
from paddle.jit.pir_translated_layer import PirTranslatedLayer
from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache
from paddle.jit.sot.symbolic.compile_cache import CompileSIRCache
from paddle.pir_utils import DygraphOldIrGuard
from paddle.utils.cpp_extension.extension_utils import load_op_meta_info_and_register_op

# Whether to_static or jit.save is tracing, as opposed to a user who builds a program.
is_tracing: Callable[[], bool] = in_to_static_mode
# A tensor in a static graph.
Value = core.pir.Value
register_operators = load_op_meta_info_and_register_op
run_operator: Callable[..., list[Tensor]] = core.pir.ops._run_custom_op


def skip_modules(names: list[str]) -> None:
    """The bytecode tracer then starts in none of their functions, as in none of NumPy's."""
    core.eval_frame_skip_file_prefix(tuple(sys.modules[name].__file__ for name in names))


def amp_casts_all() -> bool:
    amp = core._get_amp_attrs()  # type: ignore[attr-defined]
    return not amp._use_promote and amp._amp_level == core.AmpLevel.O2


def whole_view(x: Any) -> Any:
    """An operator that copies nothing, passes the gradient on, and gets none of AMP's casts."""
    amp = core._get_amp_attrs()  # type: ignore[attr-defined]
    # As outside auto_cast. The level takes longer to read.
    if amp._amp_dtype == "float32":
        return _C_ops.reshape(x, x.shape)
    level, amp._amp_level = amp._amp_level, core.AmpLevel.O0
    try:
        return _C_ops.reshape(x, x.shape)
    finally:
        amp._amp_level = level


def with_inner_hook(tensor: Any, hook: Callable[[Any], Any]) -> Any:
    """The same tensor, whose gradient goes through `hook` only after a caller has seen it."""
    # The handle from `register_hook` takes longer than a small kernel.
    tensor._register_grad_hook(hook)
    # The tensor moves on to a new node of the graph. AMP leaves operators in place alone.
    return _C_ops.reshape_(tensor, tensor.shape)  # type: ignore[attr-defined]


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured."""
    return bool(core.is_cuda_graph_capturing())


def filled(value: float, dtype: Any, like: Any) -> Any:
    """Made on the device, since a copy from the host would wait for a GPU."""
    if paddle.in_dynamic_mode() and (place := like.place).is_cpu_place():
        # In a quarter of the time of paddle.full.
        return core.eager.ops.full([], value, getattr(paddle, dtype), place)
    return paddle.full([], value, dtype)


def own_part(distributed: Any) -> Any:
    """The tensor itself, on a rank that has none of it."""
    return distributed._local_value() if distributed._is_initialized() else distributed


@contextmanager
def at_start_of_graph() -> Iterator[None]:
    """New operators go first in the outermost block."""
    point = core.pir.get_current_insertion_point()
    core.pir.set_insertion_point(paddle.static.default_main_program().global_block().ops[0])
    try:
        yield
    finally:
        core.pir.set_insertion_point(point)


def is_in_backward() -> bool:
    """Whether `recompute` is repeating a call."""
    return bool(core.eager._is_run_in_backward())


class ExactState(paddle.nn.Layer):
    """A layer whose own tensors follow the model to another device, but not to another dtype.

    Its `_edit_state` stands in for a state_dict hook, which `set_state_dict` would pass over.
    """

    def _apply(
        self, func: Callable[..., Any], device: Any, dtype: Any, *args: Any, **kwargs: Any
    ) -> None:
        super()._apply(func, device, None, *args, **kwargs)

    def _edit_state(self, state: dict[str, Any], prefix: str) -> None:
        """Changes this layer's part of a state_dict."""

    def _state_dict_impl(
        self,
        destination: Any = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        include_non_persistable_buffer: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        prefix, is_for_graph = structured_name_prefix, include_non_persistable_buffer
        state: Any = super()._state_dict_impl(
            destination, include_sublayers, prefix, is_for_graph, *args, **kwargs
        )
        if not is_for_graph and paddle.in_dynamic_mode():
            self._edit_state(state, prefix)
        return state


def incoming_checkpoint() -> tuple[Mapping[str, Any], bool] | None:
    """The checkpoint, and whether its keys are structured, if a loader asks for the state.

    `set_state_dict` and `paddle.Model.load` have no hook. They take the keys that a layer lists
    before they look at the checkpoint, and the second raises if it lacks one. No one list suits
    every version, or weights with and without ranges, so this reads the loader's own variable.
    """
    frame = inspect.currentframe()
    asking = "incoming_checkpoint", "_edit_state", "_state_dict_impl", "state_dict"
    while frame and frame.f_code.co_name in asking:
        frame = frame.f_back
    if frame and frame.f_code is inspect.unwrap(paddle.nn.Layer.set_state_dict).__code__:
        return frame.f_locals["state_dict"], frame.f_locals["use_structured_name"]
    if frame and frame.f_code is inspect.unwrap(paddle.Model.load).__code__:
        return frame.f_locals["param_state"], True
    return None


def was_traced(layer: paddle.nn.Layer) -> bool:
    """Tracing leaves one of these marks on a model or its sublayers."""
    return bool(layer._built or layer._original_funcs)


def is_read_by_program(parameter: Any) -> bool:
    """In static mode. An LSTM or GRU gathers its parameters before it is ever called."""
    return any(
        is_read_by_program(each.result(0))
        if each.name() == "builtin.combine"
        else each.name() != "pd_op.coalesce_tensor"
        for each in parameter.all_used_ops()
    )


def drop_graphs(is_stale: Callable[[Any], bool] | None) -> None:
    """Drops those of full_graph=False, which Paddle keeps by code object, and stale full ones."""
    OpcodeExecutorCache().clear()
    CompileSIRCache().clear()
    if is_stale is None:
        return
    # Paddle has no list of its caches, nor a layer of the functions that call it.
    for cache in gc.get_referrers(ProgramCache):
        if type(cache) is ProgramCache and any(map(is_stale, cache.concrete_programs())):
            # Under a key that no call has. With an empty cache, jit.save would need input_spec.
            latest = next(reversed(cache._caches.values()))
            cache.clear()
            cache._caches[None] = latest


def forget_failed_traces() -> None:
    """Paddle keeps their values by the address of a program that it has freed. A later program at
    that address would get them, and crash. No trace may be running."""
    _global_parameter_recorder.params_dict.clear()
    _global_parameter_recorder.tensor2value.clear()
    _global_inplace_map.params_dict.clear()


@not_to_static
def quantize_linear(x: Tensor, scale: Tensor, *limits: int) -> Any:
    """The operator has no public function. Its zero point and its state are not read."""
    names = "quant_axis", "bit_length", "qmin", "qmax", "round_type"
    attributes = dict(zip(names, (-1, *limits), strict=True))
    zero = scale * 0  # zeros_like prints warnings while a graph is built.
    if paddle.in_dynamic_mode():
        pairs = [item for pair in attributes.items() for item in pair]
        return vars(_legacy_C_ops)["quantize_linear"](x.contiguous(), scale, zero, *pairs)
    rest = True, False  # is_test, only_observer
    y = _C_ops.quantize_linear(x, scale, zero, scale, scale, *attributes.values(), *rest)[0]
    y.stop_gradient = True
    # The others are never written, and the predictor fails on them if it folds a constant input.
    for output in y.get_defining_op().results()[1:]:
        output.set_type(core.pir.fake_value().type())
    return y


@contextmanager
def old_ir() -> Iterator[None]:
    """Within it, `jit.save` writes a .pdmodel."""
    with DygraphOldIrGuard():
        yield


def eagerly() -> Any:
    """Within it, tensors have values though a graph is being built."""
    return _dygraph_guard(core.Tracer())


def old_operator(name: str, inputs: dict[str, Any], output: str, **attributes: Any) -> Any:
    """One of the old IR, whose result is float32 in the shape of its input X."""
    helper = LayerHelper(name)
    y = helper.create_variable_for_type_inference("float32")
    helper.append_op(type=name, inputs=inputs, outputs={output: y}, attrs=attributes)
    y.desc.set_shape(inputs["X"].shape)
    return y


def old_program(graph: Path) -> Any:
    """The message of a .pdmodel."""
    return vars(framework_pb2)["ProgramDesc"].FromString(graph.read_bytes())


def is_float32(tensor: Any) -> bool:
    """Of a tensor in such a message."""
    return bool(tensor.type.dense_tensor.tensor.data_type == tensor.type.FP32)


def clip_message(source: str, target: str, bound: float) -> Any:
    """An operator for such a message."""
    bounds = {"min": -bound, "max": bound}
    return vars(framework_pb2)["OpDesc"](
        type="clip",
        inputs=[{"parameter": "X", "arguments": [source]}],
        outputs=[{"parameter": "Out", "arguments": [target]}],
        attrs=[{"name": name, "type": "FLOAT", "f": each} for name, each in bounds.items()],
    )


def stored_parameters(graph: Path) -> set[str] | None:
    """Of a saved graph: those that its file of weights must hold. None if it is cut short."""
    try:
        if graph.suffix == ".pdmodel":
            old = old_program(graph)
            names = {each.name for block in old.blocks for each in block.vars if each.persistable}
            # Its last field.
            return names - {"feed", "fetch"} if old.HasField("op_version_map") else None
        json.loads(graph.read_bytes())
    except (ValueError, DecodeError):
        return None
    program = saved_program(graph)
    return {each.name for each in program.global_block().all_parameters() if each.persistable}


def saved_program(graph: Path) -> Any:
    """Its blocks do not keep it alive."""
    program = paddle.static.Program()
    core.deserialize_pir_program(str(graph), program)
    return program


def narrow_attributes(graph: Path, operators: tuple[str, ...]) -> None:
    """In a saved graph, makes their float64 attributes float32."""

    def narrowed(item: dict[str, Any]) -> dict[str, Any]:
        for each in item.get("A", ()) if str(item.get("#")).partition(".")[2] in operators else ():
            is_list = each["AT"]["#"].endswith("a_array")
            for value in each["AT"]["D"] if is_list else [each["AT"]]:
                value["#"] = value["#"].replace("a_f64", "a_f32")
        return item

    graph.write_text(json.dumps(json.loads(graph.read_bytes(), object_hook=narrowed)))


def described_size(description: bytes) -> int:
    """The bytes of a tensor in a file of weights, by the description before it."""
    tensor = vars(framework_pb2)["VarType"].TensorDesc.FromString(description)
    return int(core.size_of_dtype(core.VarDesc.VarType(tensor.data_type)) * math.prod(tensor.dims))


def children(layer: Any) -> Mapping[str, Any]:
    """Also of a layer whose constructor has failed, for which `named_children` raises."""
    return vars(layer).get("_sub_layers") or {}


def is_optimizer(value: object) -> bool:
    """Fleet's derive from no base class, but pass on what they are asked."""
    return hasattr(value, "_get_auxiliary_var")


def skips_step(optimizer: Any) -> bool:
    """A GradScaler always calls the optimizer, and leaves it this."""
    return bool(optimizer._get_auxiliary_var("found_inf"))


# These keep all the parameters, and leave the optimizer inside them this rank's share.
SHARDING_OPTIMIZERS = DygraphShardingOptimizer, DygraphShardingOptimizerV2


def inner_optimizers(optimizer: Any) -> list[Any]:
    """From this one inwards. Fleet's optimizers, and LookAhead, wrap another."""
    inner = vars(optimizer).get("_inner_opt", vars(optimizer).get("inner_optimizer"))
    return [optimizer] if inner is None else [optimizer, *inner_optimizers(inner)]


def parameter_lists(optimizer: Any) -> list[list[Tensor]]:
    """The very lists that a step goes through, one for each group."""
    chain = inner_optimizers(optimizer)
    if sharding := [each for each in chain if isinstance(each, SHARDING_OPTIMIZERS)]:
        own = vars(sharding[0])
        return [own.get("_origin_parameter_list") or own.get("_parameter_list", [])]
    groups = getattr(chain[-1], "_param_groups", None) or []
    return [each["params"] for each in groups] if groups and type(groups[0]) is dict else [groups]


# What steps an optimizer. Fleet's sharding calls only the last, on the one that it has wrapped.
STEP_METHODS = "step", "minimize", "_apply_optimize"


def needs_own_weight(embedding: Any) -> bool:
    """Whether it writes to its weight, or gives it sparse gradients."""
    return bool(embedding._sparse) or embedding._max_norm is not None


def list_recurrent_weights(layer: Any) -> None:
    """The fused operator of an LSTM or GRU reads a list: all weights, and then all biases."""
    names = [name for kind in ("weight", "bias") for name in layer._parameters if kind in name]
    vars(layer)["_all_weights"] = [getattr(layer, name) for name in names]


def slice_projections(layer: Any) -> None:
    """Has a replica of compat's MultiheadAttention read three projections, and not call `chunk`.

    From its second run on, the predictor reads a bias from `chunk` in memory that it has freed.
    """
    if not layer._qkv_same_embed_dim:
        return
    own, width = vars(layer), layer.embed_dim
    own["_qkv_same_embed_dim"] = False
    for kind in "weight", "bias":
        if (whole := getattr(layer, f"in_proj_{kind}")) is not None:
            for at, name in enumerate("qkv"):
                own[f"{name}_proj_{kind}"] = whole[at * width : (at + 1) * width]


def own_parameters(layer: Any) -> dict[str, Any]:
    """Faster than `named_parameters`, for a look at every layer."""
    return layer._parameters  # type: ignore[no-any-return]


def own_buffers(layer: Any) -> dict[str, Any]:
    """The tensors themselves. While a graph is built, an attribute gives that graph's value."""
    return layer._buffers  # type: ignore[no-any-return]


def own_sublayers(layer: Any) -> dict[str, Any]:
    """Under every name. `named_children` gives only a sublayer's first."""
    return layer._sub_layers  # type: ignore[no-any-return]


def hybrid_ranks(fleet: Any) -> Any:
    """Its hybrid communicate group, or None. The public function fails before `fleet.init`."""
    return getattr(fleet, "_hcg", None)


_CONTAINERS = frozenset([dict, OrderedDict, set])


def unused_copy(layer: Any) -> Any:
    """Of a layer that has only buffers, and has never run. Ten times as fast as deepcopy."""
    twin = object.__new__(type(layer))
    own = vars(twin)
    own.update(vars(layer))
    own.update({k: v.copy() if v else type(v)() for k, v in own.items() if type(v) in _CONTAINERS})
    own["_buffers"].update({key: each.clone() for key, each in own["_buffers"].items()})
    return twin


def transient_buffers(layer: Any) -> set[str]:
    """Those that a checkpoint leaves out."""
    return set(layer._non_persistable_buffer_names_set)


def loose_attributes(layer: Any) -> list[Any]:
    """All but the lists in which Paddle itself keeps the layer's tensors."""
    lists = "_parameters", "_buffers", "_all_weights", "_flat_weight"
    return [value for key, value in vars(layer).items() if key not in lists]


def has_values(tensor: Any) -> bool:
    """A parameter from LazyGuard has none."""
    return bool(tensor._is_initialized())


def drop_values(tensor: Any) -> None:
    tensor._clear_data()


def pop_weight_hook(layer: Any, name: str) -> Any:
    """That of weight_norm or spectral_norm, or None. The latter has no function to remove it."""
    hooks = layer._forward_pre_hooks
    found = (key for key, each in hooks.items() if hasattr(each, "compute_weight"))
    return hooks.pop(next((key for key in found if hooks[key].name == name), None), None)


def attention_operands(layer: Any, query: Tensor, key: Tensor, value: Tensor, cache: Any) -> Any:
    """Of a MultiHeadAttention: q, k and v by heads, and then the new cache if it was given one."""
    return layer._prepare_qkv(query, key, value, cache)


def additive_mask(mask: Tensor, dtype: Any) -> Tensor:
    """As MultiHeadAttention reads a mask of any dtype."""
    return paddle.nn.layer.transformer._convert_attention_mask(mask, dtype)


def remove_hooks(layer: Any, *functions: Callable[..., Any]) -> None:
    """A handle would not follow the layer into a copy or a pickle."""
    for hooks in layer._forward_pre_hooks, layer._forward_post_hooks:
        for key in [key for key, each in hooks.items() if each in functions]:
            del hooks[key]


def remove_running_hook(layer: Any, function: Callable[..., Any]) -> None:
    """If it is the last. Paddle is looping over the hooks, which only that leaves intact."""
    hooks = layer._forward_post_hooks
    if next(reversed(hooks.values()), None) is function:
        hooks.popitem()


# Batch norm keeps these as parameters.
STATISTICS = "_mean", "_variance"


def statistics(norm: Any) -> tuple[Any, Any, float]:
    """A batch norm's mean, variance and epsilon."""
    return norm._mean, norm._variance, norm._epsilon


def convolution(layer: Any) -> tuple[str, int, int, int]:
    """Its data format, input and output channels, and groups."""
    return layer._data_format, layer._in_channels, layer._out_channels, layer._groups


def pads_with_zeros(convolution: Any) -> bool:
    return bool(convolution._padding_mode == "zeros")


def is_loaded_program(layer: Any) -> bool:
    return isinstance(layer, PirTranslatedLayer)


def inside_static(forward: Any) -> Any:
    """What `to_static` was given, or else `forward` itself."""
    return forward.dygraph_function if isinstance(forward, StaticFunction) else forward


def static_like(wrapper: Any, forward: Any) -> Any:
    """`forward` under the same `to_static` as `wrapper`, or None if that has none."""
    if not isinstance(wrapper, StaticFunction):
        return None
    return type(wrapper)(forward, wrapper._input_spec, **wrapper._kwargs)


def is_to_static_enabled() -> bool:
    return bool(ProgramTranslator().enable_to_static)


def place_of(parameter: Any) -> Any:
    """None for a lazy parameter, and for one of a static program."""
    is_placed = isinstance(parameter, EagerParamBase) and has_values(parameter)
    return parameter.place if is_placed else None


def inside_parallel(wrapper: Any) -> Any:
    """The model in a DataParallel, or in one of Fleet's wrappers."""
    return wrapper._layers
