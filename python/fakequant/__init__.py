"""Exact, fast fake quantization for NumPy arrays and for Paddle and PyTorch tensors.

Tensors are float16, bfloat16, float32 or float64, of any rank and strides, and a result has x's
kind, dtype and shape. `out` may be x itself, but may not partly overlap it. Sparse, nested, masked,
lazy and freed tensors are refused; in PyTorch a sparse gradient is made dense.

A wrong value raises ValueError and a wrong type TypeError, before `out` is touched. Two faults lie
in the data: a bad given scale, and a NaN that `quantize` has no code for. A GPU would have to wait
to raise them, so it writes NaN for the group.
"""

from importlib.metadata import version as _version

from ._analysis.result import Analysis
from ._analysis.tensors import analyze
from ._calibrator import Calibrated, Calibrator
from ._formats import CodeBook, FloatFormat, FormatInfo, IntFormat, finfo, solve_uniform
from ._io.packed import load_packed, save_packed
from ._scheme import Scheme
from ._settings import backend_info, get_cmake_dir, get_include, get_num_threads, set_num_threads
from ._tensors.functional import (
    Quantized,
    cast,
    dequantize,
    fake_quantize,
    quantize,
    quantize_gradient,
)
from ._tensors.percentile import abs_percentile

__version__ = _version("fakequant")

__all__ = [
    "Analysis",
    "Calibrated",
    "Calibrator",
    "CodeBook",
    "FloatFormat",
    "FormatInfo",
    "IntFormat",
    "Quantized",
    "Scheme",
    "abs_percentile",
    "analyze",
    "backend_info",
    "cast",
    "dequantize",
    "fake_quantize",
    "finfo",
    "get_cmake_dir",
    "get_include",
    "get_num_threads",
    "load_packed",
    "quantize",
    "quantize_gradient",
    "save_packed",
    "set_num_threads",
    "solve_uniform",
]
