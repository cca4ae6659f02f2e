"""Chooses the command, prints its result, and turns each failure into a line and a status."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence

from .. import __version__
from .._io.text import printable
from . import analyze, formats, quantize


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fakequant",
        description="Shows what number formats would do to a model, and quantizes it.",
    )
    parser.add_argument("--version", action="version", version=f"fakequant {__version__}")
    commands = parser.add_subparsers(title="commands", required=True)
    for name, command in ("formats", formats), ("analyze", analyze), ("quantize", quantize):
        subparser = commands.add_parser(name, help=command.SUMMARY, description=command.SUMMARY)
        command.add_arguments(subparser)
        subparser.add_argument("--json", action="store_true", help="print JSON, for scripts")
        subparser.set_defaults(run=command.run)
    return parser


def _print(text: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        print(text, flush=True)
    except OSError as error:
        # Or Python would try again as it exits, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise type(error)(f"cannot write the standard output: {error.strerror}") from None


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        _print(arguments.run(arguments))
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (ValueError, OSError, RuntimeError, MemoryError, ImportError) as error:
        print(f"fakequant: {printable(str(error) or 'out of memory')}", file=sys.stderr)
        return 1
    return 0
