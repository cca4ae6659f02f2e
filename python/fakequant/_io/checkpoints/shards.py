"""Finds the files of a checkpoint that is a file, an index of shards or a folder."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from ..entries import Entry
from .files import READERS, check_file, read_file, reading
from .limits import Refusal

# What stands for a folder, best first.
_ENDINGS = (".safetensors.index.json", ".safetensors", ".index.json", tuple(READERS))
# What trainers save beside a model.
_BESIDE = re.compile(
    r"^(training_args|optimizer|scheduler|scaler|sampler|rng_state|master_weights)([-_]\w*\d|-of)*\."
    r"|\.pd(opt|ema)\b|(?<!\.pth)(?<!\.pt)\.tar$",
    re.IGNORECASE,
)
_SHARD = re.compile(r"-\d+-of-(\d+)(?=\.\w+$)")


class Checkpoint(NamedTuple):
    files: list[Path]
    entries: list[Entry]


def _in_folder(folder: Path) -> list[Path]:
    visible = sorted(each for each in folder.iterdir() if not each.name.startswith("."))
    files = [each for each in visible if not (each.is_dir() or _BESIDE.search(each.name))]
    for ending in _ENDINGS:
        found = [each for each in files if each.name.lower().endswith(ending)]
        if len({_SHARD.sub("", each.name) for each in found}) > 1 and ending != ".safetensors":
            names = ", ".join(each.name for each in found[:5])
            raise ValueError(f"{folder} holds {len(found)} checkpoints, so name one: {names}")
        for each in found:
            numbered = _SHARD.search(each.name)
            if numbered and int(numbered[1]) > len(found):
                raise ValueError(f"{folder} holds {len(found)} of {int(numbered[1])} shards")
        if found:
            return found
    others = [each.name for each in visible if each.is_dir() or each.suffix.lower() in READERS]
    advice = f"no name ends in {', '.join(READERS)}"
    if others:
        advice = f"name one of the files or folders in it, such as {', '.join(others[-5:])}"
    raise ValueError(f"{folder} holds no checkpoint of a model: {advice}")


def _index(path: Path) -> dict[str, Path]:
    """The shard of each tensor."""
    check_file(path)
    with reading(path):
        document = json.loads(path.read_bytes())
        shards = document.get("weight_map") if isinstance(document, dict) else None
        if not isinstance(shards, dict):
            raise Refusal("it has no weight_map, so it is not an index of shards")
        for shard in shards.values():
            if Path(shard).is_absolute() or ".." in Path(shard).parts:
                raise Refusal(f"its shard {shard!r} lies outside its folder")
    return {name: path.parent / shard for name, shard in shards.items()}


def open_checkpoint(path: Path, limit: int) -> Checkpoint:
    """Checks every header, and reads no tensor unless its format leaves no choice."""
    named = _in_folder(path) if path.is_dir() else [path]
    index = _index(named[0]) if named[0].suffix.lower() == ".json" else None
    shards = named if index is None else sorted(set(index.values()))
    homes: dict[str, Path] = {}
    entries = []
    for shard in shards:
        for entry in read_file(shard, limit):
            # An index settles which copy counts.
            if index and index.get(entry.name, shard) != shard:
                continue
            if (home := homes.setdefault(entry.name, shard)) != shard:
                raise ValueError(f"{home} and {shard} both hold {entry.name!r}, so name one file")
            entries.append(entry)
    for name, shard in (index or {}).items():
        if name not in homes:
            raise ValueError(f"{shard} lacks {name!r}, which {named[0].name} lists")
    if not entries:
        raise ValueError(f"{path} holds no tensors")
    return Checkpoint([*named, *shards], entries)
