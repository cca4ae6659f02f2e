"""What every result must be, written apart from the product and sharing nothing with it.

`exact` states rounding with fractions, one value at a time. `rounding` gives the same answers on
arrays, using only float64 operations that are exact; test_reference.py holds it to that.
"""

from .formats import FLOAT_NAMES, INT_NAMES, FloatFormat, IntFormat, parse_format
from .rounding import MODES, cast
from .schemes import fake_quantize, parse_scheme, simulate
from .uniform import solve_uniform

__all__ = [
    "FLOAT_NAMES",
    "INT_NAMES",
    "MODES",
    "FloatFormat",
    "IntFormat",
    "cast",
    "fake_quantize",
    "parse_format",
    "parse_scheme",
    "simulate",
    "solve_uniform",
]
