from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

_R = TypeVar("_R")
_Array: TypeAlias = Any
_Scales: TypeAlias = tuple[_Array | None, ...]
_Random: TypeAlias = tuple[int, _Array | None, int, int]
_Queue: TypeAlias = tuple[int, Callable[[int], tuple[object, int]]] | None

# Whether each has a window: see funcs/observer/observer.h.
OBSERVERS: dict[str, bool]
DEFAULT_MOVING_RATE: float
NOTHING_PENDING: float

class Format:
    name: str
    is_integer: bool
    is_float: bool
    is_code_book: bool
    is_signed: bool
    is_narrow: bool
    bits: int
    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: str
    max: float
    min: float
    values: list[float]
    code_dtype: str
    @staticmethod
    def parse(name: str, /) -> Format: ...
    @staticmethod
    def names() -> list[str]: ...
    @staticmethod
    def integer(bits: int, signed: bool, narrow: bool, /) -> Format: ...
    @staticmethod
    def floating(exponent: int, mantissa: int, bias: int | None, specials: str, /) -> Format: ...
    @staticmethod
    def code_book(values: Sequence[float], /) -> Format: ...
    def packed_size(self, count: int, /) -> int: ...
    def float_info(self) -> dict[str, Any]: ...

class Scheme:
    text: str
    format: Format
    axis: int | str | None
    block: list[int]
    symmetric: bool
    rounding: str
    scale_format: str
    scale_rule: str | None
    arithmetic: str | None
    has_tensor_scale: bool
    has_negative_scales: bool
    has_zero_scales: bool
    range_level: float
    @staticmethod
    def names() -> list[str]: ...
    @staticmethod
    def parse(text: str, /) -> Scheme: ...
    def scale_shape(self, shape: Sequence[int], /) -> list[int]: ...

class Calibration:
    method: str
    percentile: float
    @staticmethod
    def make(scheme: Scheme, method: str, percentile: float | None, /) -> Calibration: ...
    def histogram_shape(self, shape: Sequence[int], /) -> list[int]: ...
    def merge(self, source: _Array, target: _Array, /) -> None: ...
    def search(self, histograms: _Array, low: _Array, high: _Array, /) -> bool: ...

def histogram(
    x: _Array, calibration: Calibration, histograms: _Array, queue: _Queue, /
) -> None: ...
def abs_percentile(
    x: _Array, axis: int | None, percentile: float, out: _Array, queue: _Queue, /
) -> None: ...
def rounding_name(text: str, /) -> str: ...
def solve_uniform(low: float, high: float, format: Format, /) -> tuple[float, int]: ...
def in_default_float_environment(function: Callable[..., _R], /, *arguments: Any) -> _R: ...
def set_num_threads(count: int, /) -> None: ...
def get_num_threads() -> int: ...
def isa() -> str: ...
def supported_isas() -> list[str]: ...
def cuda_status() -> tuple[bool, int]: ...
def hip_status() -> tuple[bool, int]: ...
def measure_error(
    x: _Array, scheme: Scheme, scratch: _Array, /
) -> tuple[float, float, int, int, int]: ...
def count_on_grid(
    x: _Array, scheme: Scheme, scales: _Scales, low: float, high: float, bins: int, log: bool, /
) -> list[int]: ...
def cast(
    x: _Array,
    format: Format,
    rounding: str,
    saturate: bool,
    random: _Random,
    out: _Array,
    queue: _Queue,
    /,
) -> None: ...
def fake_quantize(
    x: _Array,
    scheme: Scheme,
    given: _Scales,
    random: _Random,
    keep_non_finite: bool,
    out: _Array,
    mask: _Array | None,
    queue: _Queue,
    /,
) -> None: ...
def masked_gradient(out_grad: _Array, mask: _Array, x_grad: _Array, queue: _Queue, /) -> None: ...
def scales_fit(shape: Sequence[int], scheme: Scheme, given: _Scales, /) -> bool: ...
def permute(source: _Array, order: Sequence[int], target: _Array, /) -> None: ...
def fingerprint(x: _Array, /) -> int: ...
def advise_huge_pages(fresh: _Array, /) -> None: ...
def clipped_gradient(
    x: _Array,
    out_grad: _Array,
    scheme: Scheme,
    given: _Scales,
    random: _Random,
    x_grad: _Array,
    queue: _Queue,
    /,
) -> None: ...
def learned_gradient(
    x: _Array,
    out_grad: _Array,
    scheme: Scheme,
    given: _Scales,
    random: _Random,
    clipped: bool,
    x_grad: _Array,
    scale_grads: _Scales,
    queue: _Queue,
    /,
) -> None: ...
def quantize(
    x: _Array,
    scheme: Scheme,
    given: _Scales,
    random: _Random,
    codes: _Array,
    used: _Scales,
    queue: _Queue,
    /,
) -> None: ...
def dequantize(
    codes: _Array, scheme: Scheme, scales: _Scales, out: _Array, queue: _Queue, /
) -> None: ...
def pack(codes: _Array, format: Format, stream: _Array, queue: _Queue, /) -> None: ...
def unpack(stream: _Array, format: Format, codes: _Array, queue: _Queue, /) -> None: ...
def observe(
    x: _Array,
    scheme: Scheme,
    observer: str,
    mode: str,
    state: tuple[_Array, ...],
    first: _Array,
    zero_point: _Array,
    sample: _Array | None,
    queue: _Queue,
    /,
) -> None: ...
def recall(
    x: _Array,
    scheme: Scheme,
    observer: str,
    state: tuple[_Array, ...],
    out: _Array,
    mask: _Array | None,
    queue: _Queue,
    /,
) -> None: ...
def starting_count(observer: str, /) -> float: ...
def fold(extremes: _Array, observer: str, state: tuple[_Array, ...], queue: _Queue, /) -> None: ...

# A scale, a zero point, and the lowest and the highest code.
_Grid: TypeAlias = tuple[float, int, int, int]

def fold_into_layer(
    factor: _Array,
    bias: _Array,
    input_scale: float,
    codes: _Array,
    scales: _Array,
    bias_codes: _Array,
    /,
) -> None: ...
def requantize(
    sums: _Array,
    axis: int,
    bias: _Array,
    scales: _Array,
    input_scale: float,
    grid: _Grid | None,
    out: _Array,
    /,
) -> None: ...
def add_is_exact(a: _Grid, b: _Grid, sum: _Grid, /) -> bool: ...
def mean_is_exact(x: _Grid, count: int, mean: _Grid, /) -> bool: ...
def search_scales(
    weight: _Array, importance: _Array, scheme: Scheme, scales: tuple[_Array | None, ...], /
) -> None: ...
def gptq(
    weight: _Array,
    order: _Array,
    gains: _Array,
    scheme: Scheme,
    scales: tuple[_Array | None, ...],
    out: _Array,
    /,
) -> None: ...
def hadamard(x: _Array, axis: int, block: int, out: _Array, /) -> None: ...
def round_rotated(x: _Array, block: int, scheme: Scheme, out: _Array, /) -> None: ...
