"""Random schemes and inputs, drawn from a NumPy generator."""

import ml_dtypes
import numpy as np
import reference
from support import DTYPES, custom_formats, varied

INTEGERS = [*reference.INT_NAMES, "int2_narrow", "int8_narrow", "uint4_narrow"]
CUSTOM = [str(format) for format in custom_formats()]
BOOKS = [
    "nf4_codebook",
    "iq4_nl_codebook",
    "codebook(-1,1)",
    "codebook(-3,0,0.25,0.5,7)",
    "codebook(0.5,1,4)",
    "codebook(-8,-2,-1,0)",
    "codebook(-1e30,-1e-40,1e-30,1,1.0000001,1.0000002,1e5)",
]
LENGTHS = [1, 2, 3, 5, 8, 15, 16, 17, 32, 33, 64, 100, 129]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def random_scheme(rng, rank):
    name = pick(rng, pick(rng, [INTEGERS, reference.FLOAT_NAMES, CUSTOM, BOOKS]))
    format = reference.parse_format(name)
    axis, block = f"axis={rng.integers(-rank, rank)}", f"block={pick(rng, [-1, *LENGTHS])}"
    places = [[], [axis], [block], [axis, block]]
    if rank >= 2:
        places.append([f"block={pick(rng, LENGTHS)}x{pick(rng, LENGTHS)}"])

    stored = f"scale_format={pick(rng, ['float32', 'bfloat16', 'float16'])}"
    order = pick(rng, [[], ["arithmetic=divide"], ["arithmetic=reciprocal"]])
    scales = []
    if format.is_integer:
        rule = f"scale_rule={pick(rng, ['cover', 'nudge'])}"
        scales.append(["symmetric=false", rule, stored, *order])
    if format.min < 0 < format.max:
        scales += [[f"scale_rule={pick(rng, ['full', 'signed', 'mean'])}", stored, *order]] * 2
    if format.min <= 0 or name in BOOKS:
        rules = ["floor", "ceil", "rceil", *([] if name in BOOKS else ["even"])]
        rule = f"scale_rule={pick(rng, rules)}"
        scales.append(["scale_format=float8_e4m3fn", "second_level=none", *order])
        scales += [[stored, *order], ["scale_format=float8_e8m0fnu", rule, *order]]
        if format.max < 2**119:
            level = pick(rng, [[], [], ["second_level=power_of_two"]])
            scales.append(["scale_format=float8_e4m3fn", *level, *order])
        if format.max <= 65535 and name not in BOOKS:
            scales.append(["arithmetic=paddle"])
    rounding = f"rounding={pick(rng, ['nearest_even'] * 3 + reference.MODES)}"
    return f"{name}:{','.join([*pick(rng, places), *pick(rng, scales), rounding])}"


def random_input(rng):
    shape = tuple(pick(rng, LENGTHS) for _ in range(rng.integers(1, 5)))
    while np.prod(shape) > 5000:
        shape = shape[1:]
    dtype = pick(rng, DTYPES)
    info = ml_dtypes.finfo(dtype)
    power = pick(rng, [0, 0, info.minexp, info.maxexp - 4, rng.integers(info.minexp, info.maxexp)])
    x = varied(shape, np.float64, key=int(rng.integers(2**32)))
    with np.errstate(all="ignore"):
        x = np.ldexp(pick(rng, [x, np.round(x * 8) / 8]), power)
        x = np.clip(x, float(info.min), float(info.max)).astype(dtype)
    for _ in range(pick(rng, [0, 0, 3])):
        x.flat[rng.integers(x.size)] = pick(rng, [np.nan, np.inf, -np.inf, -0.0, info.max])
    return x
