"""`.pt`, `.pth`, `.bin` and `.ckpt`, through `torch.load` with `weights_only`."""

import pickle
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

from .._analysis.entries import Entry, entries_in, leaves
from .limits import Refusal, check_limit
from .pickles import STAND_INS, built, refused_call


def read_torch(path: Path, limit: int) -> list[Entry]:
    if not zipfile.is_zipfile(path):
        # Recent versions of torch refuse to read the older format with weights_only.
        raise Refusal("it is truncated, not from torch.save, or in the format before PyTorch 1.6")
    with zipfile.ZipFile(path) as archive:
        records = archive.infolist()
    compressed = [each for each in records if each.compress_type != zipfile.ZIP_STORED]
    for record in compressed:
        check_limit(record.filename, record.file_size, limit)
    sizes = {each.file_size for each in records}

    def on_cpu(storage: Any, location: str) -> Any:
        # A mapped storage would run on into the next record.
        if storage.nbytes() not in sizes:
            raise Refusal(
                f"it is damaged: a tensor claims {storage.nbytes():,} bytes that it lacks"
            )
        return storage

    try:
        import torch
    except ImportError as error:
        raise Refusal(f"reading it needs PyTorch (pip install torch): {error}") from None
    allowed: list[Any] = [(stand_in, name) for name, stand_in in STAND_INS.items()]
    try:
        with torch.serialization.safe_globals(allowed), warnings.catch_warnings(action="ignore"):
            # Mapping would take compressed bytes for values.
            saved = torch.load(path, on_cpu, weights_only=True, mmap=not compressed)
    except pickle.UnpicklingError as error:
        # torch wraps the cause in a page of advice for programmers.
        if call := re.search(r"GLOBAL (\S+)", str(error)):
            raise refused_call(call[1]) from None
        # FRAME, with which protocols 4 and 5 begin.
        if "Unsupported operand 149" in str(error):
            raise Refusal("PyTorch cannot safely read its pickle_protocol; use 2") from None
        raise error.__context__ or error from None
    return entries_in((name or path.stem, built(leaf)) for name, leaf in leaves(saved))
