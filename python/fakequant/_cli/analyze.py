"""`fakequant analyze`."""

import argparse
import re
import tempfile
from decimal import Decimal
from fnmatch import fnmatchcase

from tqdm import tqdm

from .._analysis.probe import labelled
from .._analysis.result import check_page_path
from .._analysis.tensors import probes_for, run_probes
from .._io.checkpoints.files import READERS
from .._io.checkpoints.limits import DEFAULT_LIMIT
from .._io.checkpoints.shards import open_checkpoint
from .._io.files import as_path

SUMMARY = "Measure the error of each tensor of a checkpoint under each scheme."

_DEFAULT_SCHEMES = ("int8", "float8_e4m3fn", "int4:block=32", "mxfp4")


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?b)?|b)?", text.strip().lower())
    if not match:
        raise argparse.ArgumentTypeError(f"expected a size such as 500MB or 8GiB, got {text!r}")
    number, prefix, unit = match.groups()
    power = " kmgt".index(prefix or " ")
    return int(Decimal(number) * (1000 if unit == "b" else 1024) ** power)


def nonempty(text: str) -> str:
    # What an unset shell variable gives, which Path takes for the current folder.
    if not text:
        raise argparse.ArgumentTypeError("expected a path, got ''")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        type=nonempty,
        metavar="MODEL",
        help=f"a file ({', '.join(READERS)}), the index.json of its shards, or their folder",
    )
    parser.add_argument(
        "--scheme",
        action="append",
        help="such as int8:axis=out, int4:block=32 or nvfp4; repeat it to compare several "
        f"(default: {', '.join(_DEFAULT_SCHEMES)})",
    )
    parser.add_argument(
        "--only",
        action="append",
        metavar="PATTERN",
        help="only the tensors whose names match, such as '*.weight'; may be repeated",
    )
    parser.add_argument(
        "--max-tensor-size",
        type=_size,
        default=DEFAULT_LIMIT,
        metavar="SIZE",
        help=f"refuse a file that holds a larger tensor (default: {DEFAULT_LIMIT // 2**30}GiB)",
    )
    parser.add_argument(
        "--report", type=nonempty, metavar="PAGE", help="also write a self-contained HTML page"
    )


def _check_report(typed: str) -> None:
    """So that no work is done for a page that cannot be saved."""
    report = as_path(typed)
    if report.suffix.lower() in (*READERS, ".json"):
        raise ValueError(f"cannot write {report}: it is an HTML page, so end its name in .html")
    check_page_path(typed)
    try:
        tempfile.TemporaryFile(dir=report.resolve().parent).close()
    except OSError as error:
        raise ValueError(f"cannot write {report}: {error.strerror}") from None


def run(arguments: argparse.Namespace) -> str:
    schemes = labelled(arguments.scheme or _DEFAULT_SCHEMES)
    model = as_path(arguments.model)
    report = None if arguments.report is None else as_path(arguments.report)
    if report:
        _check_report(arguments.report)
    files, entries = open_checkpoint(model, arguments.max_tensor_size)
    if report and report.exists() and any(map(report.samefile, files)):
        raise ValueError(f"cannot write {report}: it is part of the checkpoint")

    patterns = arguments.only or ["*"]
    for pattern in patterns:
        if not any(fnmatchcase(entry.name, pattern) for entry in entries):
            raise ValueError(f"--only {pattern!r} matches no name, such as {entries[0].name!r}")
    # Of all the tensors, since a bias tells how its weight is laid out.
    probes = probes_for(entries, schemes).items()
    chosen = [each for each in probes if any(fnmatchcase(each[0].name, p) for p in patterns)]
    # Shown only on a terminal.
    with tqdm(chosen, unit="tensor", disable=None, delay=1, leave=False) as bar:
        analysis = run_probes(bar, schemes, histograms=report is not None)
    if report:
        analysis.save_report(report, title=model.absolute().name)
    return analysis.to_json() if arguments.json else str(analysis)
