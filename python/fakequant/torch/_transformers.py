"""`save_pretrained` of a prepared model, and the loading of its adapters.

The description is made when the model is saved. It cannot wait in the config, since several
models may have one config, and a model's layers may change until then.
"""

import functools
import inspect
import json
import re
import sys
import warnings
import weakref
from collections.abc import Callable
from importlib.abc import MetaPathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from .._layers.prepared import Derived
from .._layers.watch import alive
from .._model import description
from .._model.patterns import Named
from . import _compat, _peft
from ._prepare import MODELS

METHOD = "fakequant"
# transformers would load the float model if it did not know the method. A config's name for its
# weights that is no file's name makes that an error, which shows this text.
GUARD = "transformers_weights", "this model is fake-quantized: import fakequant.torch to load it"
# An entry of an adapter's weights and of its config, whose name other loaders show as unexpected.
_ENTRY = "fake-quantized: import fakequant.torch and load with PeftModel"
QUANTIZER_ENTRY = re.compile(
    r"(_quantizer(\.\d+)?|quantized_output\.quantizer|quantized_graph.*)\.\w+$"
)
_REGISTRY = "transformers.quantizers.auto"
_WRAPPERS = re.compile(r"\.(base_layer|_orig_mod|_checkpoint_wrapped_module)(?=\.|$)")
# Parts of the names that a model without the adapter lacks.
_ADDED = re.compile("lora_|prompt_|quantize|modules_to_save|original_module|base_layer|_orig_mod")
# The layers that are known to lie in a model whose `save_pretrained` is ours.
_FOUND: weakref.WeakSet[nn.Module] = weakref.WeakSet()
# The models that we saw being built. We then saw any model around them too.
_BUILT: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _kind(module: str, name: str) -> tuple[type[Any], ...]:
    """A class of a library that may not have been imported."""
    found = getattr(sys.modules.get(module), name, None)
    return (found,) if found else ()


def _peft_models() -> tuple[type[Any], ...]:
    return _kind("peft.peft_model", "PeftModel")


def _savers() -> tuple[type[Any], ...]:
    return *_kind("transformers.modeling_utils", "PreTrainedModel"), *_peft_models()


def _is_prepared(model: nn.Module) -> bool:
    return any(isinstance(each, Derived) for each in model.modules())


def _adapted(model: Any, adapter: str) -> tuple[Named, dict[str, str]]:
    """The model's layers, and names for them that depend on no adapter's name or targets."""
    inner = model.get_base_model() if isinstance(model, _peft_models()) else model
    named, names = MODELS.named_layers(inner), {}
    for name, layer in named:
        stored = f".{name}.".replace(f".modules_to_save.{adapter}.", ".[copy].")[:-1]
        if ".modules_to_save." not in stored and not _peft.is_adapter(layer):
            names[name] = _WRAPPERS.sub("", stored)[1:]
    return named, names


def add_to_json(path: Path, key: str, value: object) -> None:
    content = json.loads(path.read_bytes()) | {key: value}
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")


def _guard(model: Any, entries: dict[str, Any]) -> dict[str, Any]:
    """A parameter of the base model with no elements, at which another loader stops."""
    prefix = "" if isinstance(model, _peft_models()) else "base_model.model."
    shapes = {prefix + name: each.shape for name, each in model.named_parameters()}
    names = [name for name in shapes if name not in entries and not _ADDED.search(name)]
    # Loaders convert no vector.
    return {min(names, key=lambda name: len(shapes[name])): torch.zeros(0)} if names else {}


def _add_to_adapter(model: Any, adapter: str, folder: Path, is_safe: bool) -> None:
    named, names = _adapted(model, adapter)
    text = json.dumps(description.describe(named, names)).encode()
    state = description.saved_state(named, names) | {"": np.frombuffer(text, np.uint8)}
    # As one entry of bytes, whose names and dtypes peft leaves alone.
    entry = {_ENTRY: torch.frombuffer(bytearray(safetensors.numpy.save(state)), dtype=torch.uint8)}
    path = folder / ("adapter_model.safetensors" if is_safe else "adapter_model.bin")
    if is_safe:
        entries = safetensors.torch.load(path.read_bytes())
        entries |= entry | _guard(model, entries)
        safetensors.torch.save_file(entries, path, {"format": "pt"})
    else:
        entries = torch.load(path, weights_only=True)
        torch.save(entries | entry | _guard(model, entries), path)
    add_to_json(folder / "adapter_config.json", _ENTRY, True)


def _load_adapter(model: Any, entries: dict[str, Any], prefix: str, *_: Any) -> None:
    """Comes before `load_state_dict`."""
    if (entry := entries.pop(prefix + _ENTRY, None)) is None:
        return
    for key in [key for key, each in entries.items() if each.shape == (0,)]:
        del entries[key]
    known = [name for name in model.peft_config if any(name in key.split(".") for key in entries)]
    adapter = next(iter(known), model.active_adapter)
    was_prepared = _is_prepared(model)
    if was_prepared and adapter not in model.active_adapters:
        return  # A model has one set of ranges, which is that of the adapter in use.
    state = safetensors.numpy.load(entry.numpy(force=True).tobytes())
    stored = json.loads(state[""].tobytes())
    if not was_prepared:
        description.prepare_as(MODELS, model.get_base_model(), _adapted(model, adapter)[1], stored)
        description.share_as(*_adapted(model, adapter), stored)
    elif json.loads(json.dumps(description.describe(*_adapted(model, adapter)))) != stored:
        raise ValueError(
            f"the model is prepared otherwise than it was for adapter {adapter!r}; call unprepare "
            "first, and loading the adapter prepares it"
        )
    description.load_state(*_adapted(model, adapter), state)
    # peft has saved those of `modules_to_save` once more.
    for key in [*filter(QUANTIZER_ENTRY.search, entries)]:
        del entries[key]


def _save(model: Any, before: Callable[..., Any] | None, *args: Any, **kwargs: Any) -> Any:
    """`before` is a method that somebody else had given the model."""
    stock = functools.partial(type(model).save_pretrained, model)
    save = before or stock
    if not _is_prepared(model):
        return save(*args, **kwargs)
    given = inspect.signature(stock).bind(*args, **kwargs).arguments
    if given.get("push_to_hub") or given.get("distributed_checkpoint"):
        raise ValueError(
            "save_pretrained of a prepared model takes neither push_to_hub nor "
            "distributed_checkpoint; the method push_to_hub works"
        )
    folder, is_main = Path(given["save_directory"]), given.get("is_main_process", True)
    if isinstance(model, _peft_models()):
        save(*args, **kwargs)
        for adapter in (given.get("selected_adapters") or model.peft_config) if is_main else ():
            at = folder if adapter == "default" else folder / adapter
            _add_to_adapter(model, adapter, at, given.get("safe_serialization", True))
    elif _compat.saves_adapter_only(model):
        save(*args, **kwargs)
        if model.should_save_on_this_rank(is_main):
            _add_to_adapter(model, model.active_adapters()[0], folder, is_safe=True)
    else:
        _save_whole(model, functools.partial(save, *args, **kwargs))
        if model.should_save_on_this_rank(is_main):
            add_to_json(folder / "config.json", *GUARD)


def _save_whole(model: Any, save: Callable[..., Any]) -> None:
    config, named = model.config, MODELS.stored_layers(model)
    other = getattr(config, "quantization_config", None)
    # A config that was read from the folder of a prepared model has that model's description.
    if other is not None and not (isinstance(other, dict) and other.get("quant_method") == METHOD):
        raise ValueError("the model's config has a quantization_config, and has room for only one")
    described = description.describe(named, {name: name for name, _ in named})
    config.quantization_config = {"quant_method": METHOD, **described}
    try:
        # An original format would take the quantizers of experts for weights, and split them.
        save(save_original_format=False)
    finally:
        del config.quantization_config


def _watch_saving(model: nn.Module) -> None:
    own = vars(model).get("save_pretrained")
    is_ours = getattr(own, "func", None) is _save
    if (is_prepared := _is_prepared(model)) and not is_ours:
        vars(model)["save_pretrained"] = functools.partial(_save, model, own)
        if isinstance(model, _peft_models()):  # It may be older than our import.
            model.register_load_state_dict_pre_hook(_load_adapter)
    elif is_ours and not is_prepared:
        _FOUND.clear()
        if before := vars(model).pop("save_pretrained").args[1]:
            vars(model)["save_pretrained"] = before
    _FOUND.update(model.modules() if is_prepared else ())


def _is_theirs(layer: nn.Module) -> bool:
    library = type(layer).__module__.partition(".")[0]
    return library in ("transformers", "peft") or _compat.was_initialized_by_transformers(layer)


def _follow(named: Named) -> None:
    if not (savers := _savers()):
        return
    models = [layer for _, layer in named if isinstance(layer, savers)]
    if (given := named[0][1]) not in _FOUND and any(_is_theirs(layer) for _, layer in named):
        # It may be part of a model that we are not shown.
        known = _BUILT if given in _BUILT else alive(savers)
        models += [each for each in known if _holds(each, given)]
    for model in dict.fromkeys(models):
        _watch_saving(model)


def _holds(model: Any, layer: nn.Module) -> bool:
    return model is layer or any(
        _holds(each, layer) for each in _compat.children(model).values() if each is not None
    )


def _on_new_sublayer(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Nothing else tells us that peft or transformers is building a model around a prepared one."""
    if name == "base_layer" and _peft.is_adapter(parent):
        _peft.adapt(parent, child)
    elif name == "base_model" and isinstance(parent, _peft_models()):
        parent.register_load_state_dict_pre_hook(_load_adapter)
    if hasattr(type(parent), "save_pretrained") and isinstance(parent, _savers()):
        _BUILT.add(parent)
        if child is not None and _is_prepared(child) and "save_pretrained" not in vars(parent):
            vars(parent)["save_pretrained"] = functools.partial(_save, parent, None)


def _register() -> None:
    from . import _transformers_quantizer  # noqa: F401


class _Waiting(MetaPathFinder):
    """Registers with transformers once somebody imports it, which takes seconds."""

    is_searching = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != _REGISTRY or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec: Any = find_spec(name)
        finally:
            self.is_searching = False
        if spec is not None:
            spec.loader.exec_module = functools.partial(self._run, spec.loader.exec_module)
        return spec

    def _run(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        execute(module)
        if self in sys.meta_path:
            sys.meta_path.remove(self)
            _register()


MODELS.followers.append(_follow)
warnings.filterwarnings("ignore", re.escape(f"Unexpected keyword arguments {[_ENTRY]}"))
register_module_module_registration_hook(_on_new_sublayer)
if _REGISTRY in sys.modules:
    _register()
else:
    sys.meta_path.insert(0, _Waiting())
