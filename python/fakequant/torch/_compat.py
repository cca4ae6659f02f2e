"""Every name that we use and PyTorch does not promise. Check each on an upgrade."""

import copy
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch
from torch._C._functorch import is_gradtrackingtensor as is_gradtrackingtensor
from torch._compile import _disable_dynamo
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode, is_in_torch_dispatch_mode
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_unflatten as tree_unflatten

from .. import _tracing

# The native module reads tensors through this table of DLPack's.
if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
    raise ImportError(f"fakequant needs PyTorch 2.11 or later, but this is {torch.__version__}")

# What torch.compiler.assume_constant_result does, less a second or two of imports.
_tracing.MARKS["_dynamo_marked_constant"] = True
IS_OLD = torch.__version__ < "2.16"
if IS_OLD:
    _tracing.is_old_compiler = torch.compiler.is_compiling

# Whether a transform of torch.func is running.
is_transformed = torch._C._are_functorch_transforms_active
has_storage = torch._C._has_storage
is_view = torch.Tensor._is_view
# Zeros that have no memory, as autograd makes them.
is_bare_zero = torch.Tensor._is_zerotensor
below_autograd = torch._C._AutoDispatchBelowAutograd
# Unlike torch.compiler.disable, it does not import the compiler.
never_compiled = _disable_dynamo
_is_functional = torch._is_functional_tensor
_count_modes, _is_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing


def is_recorded() -> bool:
    """Whether a TorchDispatchMode, or TorchScript's tracer, sees every operator."""
    # The stack lacks modes that come before dispatch, and another thread can clear the flag.
    return _count_modes() > 0 or is_in_torch_dispatch_mode() or _is_tracing()


def has_memory(tensor: Any) -> bool:
    """The wrappers of torch.func and of functionalization have none of their own."""
    return has_storage(tensor) and not _is_functional(tensor)


def has_dual_level() -> bool:
    return forward_ad._current_level >= 0


# Where accelerate keeps a module's hook, and the forward that it has wrapped.
ACCELERATE_HOOK, ACCELERATE_FORWARD = "_hf_hook", "_old_forward"
_HANDLES_SCALING = "_step_supports_amp_scaling"


class _ScalerHooks:
    """The answer no to a GradScaler's question whether an optimizer skips steps by itself.

    That question, just before the scaler steps or skips, is all that such an optimizer hears.
    """

    def __init__(self) -> None:
        self.hooks: list[Callable[[], None]] = []

    def __bool__(self) -> bool:
        for hook in self.hooks:
            hook()
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, ()  # A copy of the optimizer has no hooks.


def add_scaler_hook(optimizer: Any, hook: Callable[[], None]) -> None:
    """Has `GradScaler.step` call the hook first, if it might not call this optimizer."""
    answer = getattr(optimizer, _HANDLES_SCALING, False)
    if not isinstance(answer, _ScalerHooks) and not answer:
        setattr(optimizer, _HANDLES_SCALING, answer := _ScalerHooks())
    if isinstance(answer, _ScalerHooks) and hook not in answer.hooks:
        answer.hooks.append(hook)


def remove_scaler_hook(optimizer: Any, hook: Callable[[], None]) -> None:
    answer = vars(optimizer).get(_HANDLES_SCALING)
    if isinstance(answer, _ScalerHooks):
        answer.hooks = [each for each in answer.hooks if each != hook]
        if not answer.hooks:
            delattr(optimizer, _HANDLES_SCALING)


def skips_on_device(optimizer: Any) -> Any:
    """False, or a bool tensor. A GradScaler always calls a fused optimizer, and leaves it this."""
    found_inf = getattr(optimizer, "found_inf", None)
    return False if found_inf is None else found_inf != 0


def children(layer: Any) -> Mapping[str, Any]:
    """Also of a module whose constructor has failed, for which `named_children` raises."""
    return vars(layer).get("_modules") or {}


def recurrent_names(layer: Any) -> list[str]:
    """Of the weights and biases of an RNN, LSTM or GRU."""
    return list(layer._flat_weights_names)


def list_recurrent_weights(layer: Any) -> None:
    """Its forward reads them from a list, which this renews without a look at the old one."""
    weights = [getattr(layer, name) for name in layer._flat_weights_names]
    vars(layer).update(_flat_weights=weights, _flat_weight_refs=[None] * len(weights))


def is_managed(layer: Any) -> bool:
    """Whether `fully_shard` was given the module, or one around it."""
    return bool(getattr(layer, "_is_fsdp_managed_module", False))


def meshes(unit: Any) -> list[Any]:
    """Of an FSDPModule. Its parameters do not tell while they are gathered."""
    state = unit._get_fsdp_state()
    # In torch 2.11 a unit has at most one group.
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [group.mesh_info.mesh for group in groups if group]


def own_parameters(layer: Any) -> dict[str, Any]:
    """The module's very dict. A change to it is one that no hook and no `__setattr__` hears of."""
    return layer._parameters  # type: ignore[no-any-return]


_CONTAINERS = frozenset([dict, OrderedDict, set])


def unused_copy(layer: Any) -> Any:
    """Of a module that has only buffers, and has never run. Ten times as fast as deepcopy."""
    twin = object.__new__(type(layer))
    own = vars(twin)
    own.update(vars(layer))
    own.update({k: v.copy() if v else type(v)() for k, v in own.items() if type(v) in _CONTAINERS})
    own["_buffers"].update({key: each.clone() for key, each in own["_buffers"].items()})
    return twin


def was_interrupted(unit: Any) -> bool:
    """Whether it is the root FSDPModule of a call that raised, and can be told to forget that."""
    state = unit._get_fsdp_state()
    is_open = state._is_root and state._state_ctx.iter_forward_root is not None
    return bool(is_open) and hasattr(unit, "reset_iter_state")


def transient_buffers(layer: Any) -> Collection[str]:
    """Those that a checkpoint leaves out. TorchScript has no such set."""
    return getattr(layer, "_non_persistent_buffers_set", ())


def loose_attributes(layer: Any) -> list[Any]:
    """All but the lists in which torch itself keeps the module's tensors."""
    lists = "_parameters", "_buffers", "_flat_weights"
    return [value for key, value in vars(layer).items() if key not in lists]


def own_entries(layer: Any) -> dict[str, Any]:
    """Not state_dict, which takes in the sublayers, and if sharded waits for other ranks."""
    entries: dict[str, Any] = {}
    layer._save_to_state_dict(entries, "", True)
    return entries


def load_own_entries(layer: Any, some: dict[str, Any]) -> None:
    """The reverse of `own_entries`."""
    errors: list[str] = []
    entries = own_entries(layer) | some
    layer._load_from_state_dict(entries, "", {"version": layer._version}, True, [], [], errors)
    if errors:
        raise ValueError(errors[0])


def function_modes() -> list[Any]:
    """The TorchFunctionModes that this thread is within."""
    return torch.overrides._get_current_function_mode_stack()  # type: ignore[no-any-return]


def with_passing_effects(function: Callable[..., Any], *args: Any) -> Any:
    """torch.compile refuses to enter a mode in a checkpointed block, though it is left again."""
    if not torch.compiler.is_dynamo_compiling():
        return function(*args)
    unchecked = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
    return unchecked(function, *args)


def recomputation() -> Any:
    """Changes within a checkpointed function, of either kind. A compiled graph needs no look."""
    if torch.compiler.is_compiling():
        return None
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return torch._C._is_fwd_grad_enabled(), hooks


def attention_implementation(layer: Any) -> Any:
    """Of a module of transformers, which has a public way to set it and none to read it."""
    return getattr(getattr(layer, "config", None), "_attn_implementation", None)


def experts_implementation(layer: Any) -> str | None:
    """transformers has a public way to set it, but none to ask."""
    name: str | None = layer.config._experts_implementation
    return name


def follow_gate(layer: Any, then: Callable[[Any], Any]) -> None:
    """For a throwaway copy of transformers' experts: `then` gets their down projection's input."""
    name = "_apply_gate" if layer.has_gate else "act_fn"
    gate = getattr(layer, name)
    layer.__dict__[name] = lambda x: then(gate(x))


def was_initialized_by_transformers(layer: Any) -> bool:
    """All that tells a plain layer to be part of one of its models."""
    return "_is_hf_initialized" in vars(layer)


def saves_adapter_only(model: Any) -> bool:
    """As a model of transformers does after its own `add_adapter` or `load_adapter`."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def expect_other_keys(model: Any, pattern: str) -> None:
    """Keeps `from_pretrained` from reporting a checkpoint's entries that somebody else reads."""
    known = model._keys_to_ignore_on_load_unexpected or ()
    model._keys_to_ignore_on_load_unexpected = {*known, pattern}


def fsdp_parts(unit: Any) -> list[Any]:
    """The objects by which FSDP2 has a hold on a module: its state, and the hooks of a call."""
    hooks = *unit._forward_pre_hooks.values(), *unit._forward_hooks.values()
    own = [each for each in hooks if ".fsdp." in (getattr(each, "__module__", None) or "")]
    return [unit._get_fsdp_state(), *own]


def drop_empty_hooks(layer: Any) -> None:
    """Those that a copy has as None."""
    for hooks in layer._forward_pre_hooks, layer._forward_hooks:
        for key in [key for key, each in hooks.items() if each is None]:
            del hooks[key]


def grouped_products() -> list[Any]:
    """The operators by which experts multiply their own rows, as far as they exist."""
    found = (torch.ops.aten, "_grouped_mm"), (torch.ops.transformers, "grouped_mm_fallback")
    return [getattr(space, name).default for space, name in found if hasattr(space, name)]


class _Products(TorchDispatchMode):
    def __init__(self, hear: Callable[[Any, Any], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._hear = hear

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        aten, kwargs = torch.ops.aten, kwargs or {}
        if op in (aten.mm.default, aten.addmm.default):
            self._hear(*args[-2:])
        elif op in (aten.bmm.default, aten.baddbmm.default):
            for rows, matrix in zip(*args[-2:], strict=True):
                self._hear(rows, matrix)
        elif op in grouped_products() and (args[0].ndim, args[1].ndim) == (2, 3):
            ends = (args[2] if len(args) > 2 else kwargs["offs"]).tolist()
            for start, end, matrix in zip([0, *ends], ends, args[1], strict=False):
                self._hear(args[0][start:end], matrix)
        return op(*args, **kwargs)


@contextmanager
def watching_products(hear: Callable[[Any, Any], None]) -> Iterator[None]:
    # The fused attention is one operator, which shows none of its products.
    was_fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with _Products(hear):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fused)


def checkpoint_entries(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Under the names that transformers' files have, in which each expert is a layer."""
    from transformers.core_model_loading import revert_weight_conversion

    entries: dict[str, Any] = revert_weight_conversion(model, dict(state))
    return entries


def kept_in_float32(model: Any) -> list[str]:
    """Patterns of the layers in which transformers expects no codes."""
    return list(model._keep_in_fp32_modules or ())


def group_experts(layer: Any) -> None:
    """Has experts of transformers leave a loop over those that got tokens, which no trace takes."""
    config = vars(layer).get("config") if "has_gate" in vars(layer) else None
    if getattr(config, "_experts_implementation", "batched_mm") != "batched_mm":
        layer.config = copy.copy(config)
        layer.config._experts_implementation = "grouped_mm"


def remove_hooks(layer: Any, *functions: Callable[..., Any]) -> None:
    """Of a call. A handle would not follow the module into a copy or a pickle."""
    for hooks in layer._forward_pre_hooks, layer._forward_hooks:
        for key in [key for key, each in list(hooks.items()) if each in functions]:
            hooks.pop(key, None)


def bounds_of(node: Any) -> tuple[Any, Any] | None:
    """Of an operator in the graph of gradients that clamps. A scaled add has the pair of Nones."""
    name = node.name()
    if name == "HardtanhBackward0":
        return node._saved_min_val, node._saved_max_val
    if name in ("ClampBackward1", "ClampMinBackward0"):
        return node._saved_min, getattr(node, "_saved_max", None)
    return (None, None) if name == "AddBackward0" and node._saved_alpha != 1 else None


def remove_load_hook(layer: Any, function: Callable[..., Any]) -> None:
    hooks = layer._load_state_dict_pre_hooks
    for key in [key for key, each in hooks.items() if getattr(each, "hook", None) is function]:
        del hooks[key]


def own_sublayers(layer: Any) -> dict[str, Any]:
    """The module's very dict."""
    return layer._modules  # type: ignore[no-any-return]


def is_lazy(layer: Any) -> bool:
    """A lazy layer of the user's may keep its class after its first call, but not this hook."""
    return "_initialize_hook" in vars(layer)


def is_compiled_function(value: object) -> bool:
    return isinstance(value, FunctionType) and hasattr(value, "_torchdynamo_orig_callable")


def is_compiled_in_place(layer: Any) -> bool:
    """By `Module.compile`."""
    return layer._compiled_call_impl is not None


def has_compiler() -> bool:
    """Importing it takes seconds, and a compiled model has done so."""
    return "torch._dynamo" in sys.modules


def inside_compiled(model: Any) -> Any:
    """The module that `torch.compile` was given, or None if this is no such wrapper."""
    is_wrapper = has_compiler() and isinstance(model, torch._dynamo.OptimizedModule)
    return model._orig_mod if is_wrapper else None


def own_buffers(layer: Any) -> dict[str, Any]:
    """The module's very dict."""
    return layer._buffers  # type: ignore[no-any-return]


def is_replica(layer: Any) -> bool:
    """Whether DataParallel has made it for one call."""
    return hasattr(layer, "_is_replica")


def is_script_tracing() -> bool:
    """It is cheaper than `torch.jit.is_tracing`."""
    return not torch.compiler.is_compiling() and torch._C._is_tracing()


def makes_fake_tensors() -> bool:
    return type(torch.empty(0)) is torch._subclasses.FakeTensor


def tensors_in(nest: Any) -> list[torch.Tensor]:
    """In the order in which torch.export makes inputs of them."""
    return [each for each in torch.utils._pytree.tree_leaves(nest) if torch.is_tensor(each)]


def map_tensors(function: Callable[[torch.Tensor], Any], nest: Any) -> Any:
    return torch.utils._pytree.tree_map_only(torch.Tensor, function, nest)


class StatefulModule(torch.nn.Module):
    """Has a say in conversions such as `to`, and in `load_state_dict`.

    Conversions have no public hook, and one for loading would be missing from older pickles.
    """

    def _convert(self, apply: Callable[[Any], Any], conversion: Any) -> None:
        """`apply` runs a function such as `conversion` on its parameters and buffers."""
        raise NotImplementedError

    def _receive(self, state: dict[str, Any], prefix: str) -> None:
        """May edit the entries before torch loads them, or refuse them with ValueError."""
        raise NotImplementedError

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        apply: Any = super()._apply
        self._convert(lambda each: apply(each, recurse), fn)
        return self

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        state, prefix, *_, errors = arguments
        try:
            self._receive(state, prefix)
        except ValueError as error:
            errors.append(f"cannot load the quantizer {prefix.rstrip('.')}: {error}")
        else:
            super()._load_from_state_dict(*arguments, **keywords)


def current_stream(device: torch.device) -> int:
    """Its address. The public function builds an object, which takes longer than a launch."""
    return torch._C._cuda_getCurrentRawStream(device.index)


def version_of(tensor: torch.Tensor) -> tuple[int, int]:
    """It changes when the tensor is replaced, or when torch writes to it."""
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version
