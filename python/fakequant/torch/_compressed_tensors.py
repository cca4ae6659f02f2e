"""A folder for vLLM, SGLang and transformers."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from torch import Tensor

from .._export.deployed import DeployedSite
from .._io import bits
from .._scheme import Scheme
from .._tensors.functional import Quantized
from .._tensors.scales import Scales
from . import _checkpoints, _compat
from ._served import Job

_EXPERTS = r"re:.*\.experts\.\d+\..*"
_SCALE_DTYPES = {"float8_e4m3fn": torch.float8_e4m3fn, "float8_e8m0fnu": torch.uint8}


def _arguments(site: DeployedSite) -> QuantizationArgs:
    scheme, is_weight = site.scheme, site.role == "weight"
    format, block = scheme._native.format, scheme.block
    layout: dict[str, Any] = {"strategy": "tensor"}
    if isinstance(block, tuple):
        layout = {"strategy": "block", "block_structure": list(block)}
    elif block and block > 0:
        layout = {"strategy": "tensor_group" if scheme._has_two_levels else "group"}
        layout |= {"group_size": block, "scale_dtype": _SCALE_DTYPES.get(scheme.scale_format)}
    elif block or scheme.axis is not None:
        layout = {"strategy": "channel" if is_weight else "token"}
    is_dynamic = not (is_weight or site.quantizer._keeps_range())
    return QuantizationArgs(
        num_bits=format.bits,
        type="int" if format.is_integer else "float",
        symmetric=scheme.symmetric,
        dynamic="local" if scheme._has_two_levels and not is_weight else is_dynamic,
        **layout,
    )


def _format(scheme: Scheme, has_inputs: bool) -> str:
    format = scheme._native.format
    if format.is_integer:
        return "int-quantized" if has_inputs else "pack-quantized"
    if format.bits == 8:
        return "float-quantized"
    return "nvfp4-pack-quantized" if scheme._has_two_levels else "mxfp4-pack-quantized"


def _exact(values: Any, dtype: torch.dtype) -> Tensor:
    wide = torch.from_numpy(np.array(values, np.float32))
    if not torch.equal((narrow := wide.to(dtype)).float(), wide):
        raise ValueError(
            f"{dtype} cannot hold its scales. Was the model cast, or were they pinned?"
        )
    return narrow


def _global(tensor_scale: Any) -> Tensor:
    """The engine divides by it, which gives our product's bits for a power of two."""
    if np.frexp(tensor_scale)[0].item() != 0.5:
        raise ValueError("its tensor scale is pinned to another number than a power of two")
    return 1 / _exact(np.reshape(tensor_scale, 1), torch.float32)


def _entries(q: Quantized, format: str, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """By the ends of their names."""
    native, scale = q.scheme._native.format, q.scale
    scale = scale.reshape(len(scale), -1) if scale.ndim else scale.reshape(1)
    if format.endswith("fp4-pack-quantized"):
        yield "_packed", torch.from_numpy(bits.pack(q.codes, native).reshape(len(q.codes), -1))
        if q.tensor_scale is None:
            yield "_scale", _exact(scale, torch.float8_e8m0fnu).view(torch.uint8)
            return
        yield "_scale", _exact(scale / q.tensor_scale, torch.float8_e4m3fn)
        yield "_global_scale", _global(q.tensor_scale)
        return
    yield "_scale", _exact(scale, dtype)
    if format != "pack-quantized":
        yield (
            "",
            torch.from_numpy(q.codes).view(
                torch.int8 if native.is_integer else torch.float8_e4m3fn
            ),
        )
        return
    # Its codes are signed.
    shift = 0 if native.is_signed else 2 ** (native.bits - 1)
    codes = (q.codes.astype(np.int16) - shift).astype(np.int8)
    yield "_packed", pack_to_int32(torch.from_numpy(codes), native.bits)
    yield "_shape", torch.tensor(codes.shape)
    if q.zero_point is not None:
        zero_point = torch.from_numpy((q.zero_point - shift).astype(np.int8).reshape(scale.shape))
        yield "_zero_point", pack_to_int32(zero_point, native.bits, packed_dim=0).contiguous()


def _matrices(job: Job, name: str) -> Iterator[tuple[str, Quantized]]:
    """By the file's names, in which each projection of each expert is a weight of its own."""
    parts = [each.codes().quantized for each in job.sites[name]]
    count = len(parts[0].codes)
    # The numbers of the rows show where transformers puts each.
    rows = torch.arange(len(parts) * count).reshape(len(parts), count, 1)
    rows = rows[0] if job.sites[name][0].row.part is None else rows
    for key, taken in _compat.checkpoint_entries(job.model, {name: rows}).items():
        q, own = parts[int(taken.min()) // count], taken.flatten().numpy() % count
        is_whole = np.array_equal(own, np.arange(count))
        if taken.shape[1:] != (1,) or (isinstance(q.scheme.block, tuple) and not is_whole):
            raise ValueError("transformers' files have it in another layout. Exclude it.")
        by_row = {
            k: each[own] for k, each in Scales.of(q).given().items() if each.ndim and not is_whole
        }
        yield key, q if is_whole else replace(q, codes=q.codes[own], **by_row)


def _range(site: DeployedSite, dtype: torch.dtype) -> tuple[str, Tensor] | None:
    with site.naming():
        scales = site.scales()
        if scales.tensor_scale is not None:
            return "_global_scale", _global(scales.tensor_scale)
        return None if scales.scale is None else ("_scale", _exact(scales.scale, dtype))


def _cache(job: Job, entries: dict[str, Tensor]) -> QuantizationArgs | None:
    sites = {name: own[0] for name, own in job.sites.items() if name.endswith("_cache")}
    kinds = {type(job.model.get_submodule(name.rpartition(".")[0])).__name__ for name in sites}
    for name, each in job.model.named_modules():
        if (
            type(each).__name__ in kinds
            and not {f"{name}.key_cache", f"{name}.value_cache"} <= sites.keys()
        ):
            raise ValueError(f"cannot export {name}: the engine rounds every cache or none")
    for name, site in sites.items():
        layer, _, kind = name.rpartition(".")
        _, scale = _range(site, job.model.dtype) or ("", torch.ones(1))
        entries |= _compat.checkpoint_entries(job.model, {f"{layer}.{kind[0]}_scale": scale})
    return next(map(_arguments, sites.values()), None)


def write(job: Job) -> None:
    entries: dict[str, Tensor] = {}
    groups: dict[str, QuantizationScheme] = {}
    for name, (site, *_) in job.sites.items():
        if site.role != "weight":
            continue
        layer, dtype = name.rpartition(".")[0], site.row.weight().dtype
        inputs = job.sites.get(f"{layer}.input", [None])[0]
        format = _format(site.scheme, inputs is not None)
        kept = inputs and _range(inputs, dtype)
        with site.naming():
            for key, q in _matrices(job, name):
                entries |= {key + end: each for end, each in _entries(q, format, dtype)}
                if kept:
                    entries[f"{key.removesuffix('weight')}input{kept[0]}"] = kept[1].clone()
        new = QuantizationScheme(
            targets=[],
            weights=_arguments(site),
            input_activations=inputs and _arguments(inputs),
            format=format,
        )
        targets = groups.setdefault(new.model_dump_json(), new).targets
        if (target := layer if site.row.part is None else _EXPERTS) not in targets:
            targets.append(target)
    if sum(_EXPERTS in each.targets for each in groups.values()) > 1:
        raise ValueError("cannot export experts that have different schemes")
    ignored = _checkpoints.float_layers(job)
    if len(groups) == 1:
        next(iter(groups.values())).targets = ["Linear"]
        # To vLLM, experts and routers are linear layers too.
        matrices = {k: each for k, each in _checkpoints.float_entries(job).items() if each.ndim > 1}
        stored = _compat.checkpoint_entries(
            job.model, {k: each.to("meta") for k, each in matrices.items()}
        )
        ignored = list(dict.fromkeys([*ignored, *(each.rpartition(".")[0] for each in stored)]))
    formats = {each.format for each in groups.values()}
    config = QuantizationConfig(
        config_groups={f"group_{index}": each for index, each in enumerate(groups.values())},
        format=formats.pop() if len(formats) == 1 else "mixed-precision",
        quantization_status="compressed",
        ignore=ignored,
        kv_cache_scheme=_cache(job, entries),
    )
    _checkpoints.save(job, entries, config.model_dump(mode="json"))
