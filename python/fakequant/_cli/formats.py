"""`fakequant formats`."""

import argparse
import json
import textwrap
from typing import Any

from .. import _core
from .._formats import finfo, native_format
from .._io.text import table

SUMMARY = "List the number formats with their limits."

_HEADINGS = {
    "name": "Format",
    "specials": "Specials",
    "bits": "Bits",
    "exponent_bits": "Exponent",
    "mantissa_bits": "Mantissa",
    "bias": "Bias",
    "min": "Lowest",
    "max": "Largest",
    "smallest_normal": "Least normal",
    "smallest_subnormal": "Least positive",
    "eps": "Epsilon",
}
_FOOTER = """
float8_e8m0fnu is for scales only. Names such as int8_narrow, e5m3b15_ieee and codebook(-1,0,0.5)
give other formats. A scheme is a format with options, such as int4:block=32, or one of these names:
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="FORMAT", help="only these formats")


def _limits(name: str) -> dict[str, Any]:
    format, info = native_format(name), finfo(name)
    limits = dict.fromkeys(_HEADINGS) | {"name": format.name}
    if format.is_code_book:
        limits["values"] = format.values
    if format.is_float:
        layout = "specials", "exponent_bits", "mantissa_bits", "bias"
        limits |= {key: getattr(format, key) for key in layout}
    return limits | {key: value for key, value in vars(info).items() if key in _HEADINGS}


def _cell(value: object) -> str:
    return "" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)


def run(arguments: argparse.Namespace) -> str:
    formats = [_limits(name) for name in arguments.names or _core.Format.names()]
    if arguments.json:
        return json.dumps(formats, indent=2, allow_nan=False)
    rows = [[_cell(each[key]) for key in _HEADINGS] for each in formats]
    text = table([list(_HEADINGS.values()), *rows], left=2)
    schemes = textwrap.fill(", ".join(_core.Scheme.names()), 100)
    return text if arguments.names else f"{text}\n{_FOOTER}{schemes}"
