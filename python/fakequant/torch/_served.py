"""Writes a model for an engine that loads its weights as codes."""

import importlib
from contextlib import AbstractContextManager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from .. import _checks
from .._export.deployed import DeployedModel, DeployedSite
from .._io.files import PathLike, as_path, atomic_folder, atomic_path, check_new
from .._model.serving import SERVED
from .._model.sites import table
from ._prepare import MODELS, TORCH


class _Writer(NamedTuple):
    module: str
    # The format's own library, and the extra that brings it.
    library: str
    extra: str
    # The file by which a reader knows the folder.
    first: str


WRITERS = {
    "compressed-tensors": _Writer(
        "_compressed_tensors", "compressed_tensors", "compressed-tensors", "config.json"
    ),
    "bitsandbytes": _Writer("_bitsandbytes", "bitsandbytes", "bitsandbytes", "config.json"),
    "gguf": _Writer("_gguf", "gguf", "gguf", "model.gguf"),
    "onnxruntime": _Writer("_onnx_decoder", "onnxscript", "onnx", "model.onnx"),
}


class Job(NamedTuple):
    """What a writer is given."""

    model: Any
    # By the name of its tensor, each quantizer that evaluation applies, or one for each expert.
    sites: dict[str, list[DeployedSite]]
    # Where `first` is to be written.
    path: Path
    tokenizer: Any
    example: Any
    options: dict[str, Any]


def writer_of(target: str) -> Any:
    writer = WRITERS[target]
    if find_spec(writer.library) is None:
        raise ImportError(
            f"{target} needs {writer.library}: pip install 'fakequant[{writer.extra}]'"
        )
    return importlib.import_module(f".{writer.module}", __package__)


def _is_one_file(target: str, path: PathLike) -> bool:
    suffix = Path(WRITERS[target].first).suffix
    return suffix != ".json" and as_path(path).suffix.lower() == suffix


def draft_of(target: str, path: PathLike) -> AbstractContextManager[Path]:
    """Yields where the target's first file is to be written."""
    first = WRITERS[target].first
    if _is_one_file(target, path):
        return atomic_path(path)
    # Earlier weights in other shards would be loaded in place of the new ones.
    return atomic_folder(path, first, "model*.safetensors*" if first == "config.json" else None)


def _own_tokenizer(model: Any) -> Any:
    if not (source := getattr(model, "name_or_path", "")):
        return None
    from transformers import AutoTokenizer
    from transformers.utils.hub import cached_file

    try:
        cached_file(source, "tokenizer_config.json")
    except OSError:
        return None  # AutoTokenizer would make up an empty one.
    return AutoTokenizer.from_pretrained(source, trust_remote_code=False)


def _sites(model: nn.Module, target: str) -> dict[str, list[DeployedSite]]:
    named, found = MODELS.stored_layers(model), dict[str, list[DeployedSite]]()
    deployed = DeployedModel(TORCH, named)
    for row in table(named):
        site = DeployedSite(deployed, row)
        if not row.quantizer.enabled and row.part is not None:
            raise ValueError(f"cannot export {row.path}: it is turned off")
        if row.quantizer.enabled and site.role != "gradient":
            with site.naming():
                if row.name == row.path or row.quantizer._rotation:
                    raise ValueError(
                        f"{target} has no rotation, and no quantizer that it did not place"
                    )
            found.setdefault(row.name, []).append(site)
    # A GGUF file in float is what llama.cpp's own tools start from.
    if not found and target != "gguf":
        raise ValueError("cannot export the model: all its quantizers are turned off")
    return found


def write(
    model: Any,
    path: PathLike,
    example: Any,
    *,
    tokenizer: Any = None,
    overwrite: bool = False,
    **options: Any,
) -> None:
    target = vars(model)[SERVED]["target"]
    if options and target != "onnxruntime":
        raise TypeError(f"export to {target} takes no option {min(options)!r}")
    check_new(path, _checks.flag("overwrite", overwrite))
    writer, sites = writer_of(target), _sites(model, target)
    tokenizer = _own_tokenizer(model) if tokenizer is None else tokenizer
    with draft_of(target, path) as draft:
        writer.write(Job(model, sites, draft, tokenizer, example, options))
        if target == "gguf" or _is_one_file(target, path):
            return
        if hasattr(model, "config") and target == "onnxruntime":
            model.config.save_pretrained(draft.parent)
        if tokenizer is not None:
            tokenizer.save_pretrained(draft.parent)
