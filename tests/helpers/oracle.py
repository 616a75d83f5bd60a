"""What every operation should give, worked out with nothing from the library.

Floating values are float64 arrays. Integers and bools are object arrays of Python integers.
"""

import math
import operator
import re
from typing import NamedTuple

import ml_dtypes
import mpmath
import numpy as np
import scipy.special


class Float(NamedTuple):
    numpy: type
    bits: int
    mantissa: int
    least_exponent: int  # of a normal number
    largest: float
    has_infinity: bool = True


FLOATS = {
    "f64": Float(np.float64, 64, 52, -1022, float(np.finfo(np.float64).max)),
    "f32": Float(np.float32, 32, 23, -126, float(np.finfo(np.float32).max)),
    "f16": Float(np.float16, 16, 10, -14, 65504.0),
    "bf16": Float(ml_dtypes.bfloat16, 16, 7, -126, 255 * 2.0**120),
    "f8_e5m2": Float(ml_dtypes.float8_e5m2, 8, 2, -14, 57344.0),
    "f8_e4m3": Float(ml_dtypes.float8_e4m3fn, 8, 3, -6, 448.0, False),
    "f4_e2m1": Float(ml_dtypes.float4_e2m1fn, 4, 1, 0, 6.0, False),
    "e8m0": Float(ml_dtypes.float8_e8m0fnu, 8, 0, -127, 2.0**127, False),
}
INTEGERS = [f"{sign}{bits}" for sign in "su" for bits in (64, 32, 16, 8, 4)]
TYPES = [*FLOATS, *INTEGERS, "bool"]
quietly = np.errstate(all="ignore")


def bits_of(dtype):
    return FLOATS[dtype].bits if dtype in FLOATS else 8 if dtype == "bool" else int(dtype[1:])


def code_type(dtype):
    return np.dtype(f"u{max(bits_of(dtype) // 8, 1)}")


def limits(dtype):
    count = 2 if dtype == "bool" else 1 << bits_of(dtype)
    return (-count // 2, count // 2 - 1) if dtype[0] == "s" else (0, count - 1)


def is_integer(values):
    return values.dtype == object


def each(function, *arrays):
    """`function` on Python numbers, broadcast."""
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def number(value):
    return np.array(value, float if isinstance(value, float) else object)


def wrapped(values, dtype):
    low, high = limits(dtype)
    return np.asarray((values - low) % (high - low + 1) + low, object)


@quietly
def decode(codes, dtype):
    if dtype in FLOATS:
        return codes.view(FLOATS[dtype].numpy).astype(float)
    return wrapped(
        np.minimum(codes.ravel(), 1).astype(object) if dtype == "bool" else codes.astype(object), dtype
    ).reshape(codes.shape)


@quietly
def encode(values, dtype):
    """The codes of values that the type holds exactly."""
    if dtype in FLOATS:
        return np.asarray(values, float).astype(FLOATS[dtype].numpy).view(code_type(dtype))
    return np.asarray(np.asarray(values, object) % (1 << bits_of(dtype)), object).astype(code_type(dtype))


def _sticky(n):
    """An integer cut to 50 bits, the last set if any was lost, which later rounding cannot tell from it."""
    lost = max(abs(n).bit_length() - 50, 0)
    kept, rest = divmod(abs(n), 1 << lost)
    return math.copysign((kept | (rest != 0)) << lost, n)


@quietly
def convert(values, dtype):
    """Round once to nearest even, and saturate."""
    if dtype == "bool":
        return np.asarray(values != 0).astype(int).astype(object)
    if dtype not in FLOATS:
        low, high = limits(dtype)
        return each(lambda x: 0 if x != x else round(min(max(x, low), high)), values)
    if is_integer(values):
        values = each(float if dtype == "f64" else _sticky, values).astype(float)
    form = FLOATS[dtype]
    step = ulp(values, dtype)
    rounded = np.rint(values / step) * step
    if dtype == "e8m0":
        rounded = np.where(values > 0, np.maximum(rounded, 2.0**-127), np.nan)
    if dtype == "f4_e2m1":
        rounded = np.where(np.isnan(values), -np.copysign(0.0, values), rounded)
    beyond = np.copysign(np.inf if form.has_infinity else form.largest, values)
    return np.where(abs(rounded) > form.largest, beyond, rounded)


def ulp(values, dtype):
    form = FLOATS[dtype]
    exponent = np.where(values == 0, form.least_exponent, np.frexp(values)[1] - 1)
    return np.ldexp(np.ones_like(values), np.maximum(exponent, form.least_exponent) - form.mantissa)


def parse_tag(tag):
    """The order of the dimensions and the (dimension, size) blocks, both outermost first."""
    outer = re.match("[a-lA-L]*", tag)[0]
    blocks = [(ord(letter) - ord("a"), int(size)) for size, letter in re.findall(r"(\d+)([a-l])", tag)]
    return [ord(letter) - ord("a") for letter in outer.lower()], blocks


def dense_offsets(shape, tag):
    """The offset of every index of the padded shape: number the memory in order, and undo the blocking."""
    order, blocks = parse_tag(tag)
    whole = [math.prod(size for d, size in blocks if d == dim) for dim in range(len(shape))]
    axes = [*((dim, -(-shape[dim] // whole[dim])) for dim in order), *blocks]
    stored = np.arange(math.prod(size for _, size in axes)).reshape([size for _, size in axes])
    by_dimension = stored.transpose(sorted(range(len(axes)), key=lambda axis: axes[axis][0]))
    return by_dimension.reshape([-(-n // size) * size for n, size in zip(shape, whole, strict=True)])


def strided_offsets(shape, strides, offset):
    return np.asarray(sum(map(operator.mul, np.indices(shape), strides), offset))


def _byte_places(offsets, dtype):
    width = bits_of(dtype) // 8
    return offsets.reshape(-1, 1) * width + np.arange(width)


def read(image, offsets, dtype):
    """The codes at these element offsets of a byte array."""
    if bits_of(dtype) == 4:
        return np.asarray(image[offsets // 2] >> offsets % 2 * 4 & 15, np.uint8)
    return image[_byte_places(offsets, dtype)].view(code_type(dtype)).reshape(offsets.shape)


def write(image, offsets, dtype, codes):
    codes, offsets = np.broadcast_to(codes, offsets.shape).astype(code_type(dtype)).ravel(), offsets.ravel()
    if bits_of(dtype) != 4:
        image[_byte_places(offsets, dtype).ravel()] = codes.view(np.uint8)
        return
    for half, kept in enumerate((0xF0, 0x0F)):
        chosen = offsets % 2 == half
        image[offsets[chosen] // 2] = image[offsets[chosen] // 2] & kept | codes[chosen] << 4 * half


def _quotient(a, b):
    return 0 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _power(a, b, wrap):
    if b < 0:
        return a ** (b % 2) if abs(a) == 1 else 0
    return pow(a, b, 1 << 64) if wrap else a ** min(b, 66 + b % 2)  # by then every type has saturated


def _times(factor, x):
    """A zero factor wins over an infinity, as it does in the limit."""
    return np.where((factor == 0) & np.isinf(x), 0, factor * x)


def _nan_power(a, b):
    # NumPy is wrong for (-inf, 0.5), and in long double for (-inf, -2**63).
    of_infinity = np.where(b % 2 == 1, np.sign(a), 1) * np.inf ** np.sign(b)
    power = np.where(np.isinf(a), of_infinity, np.power(a, b))
    return np.where(np.isnan(a) | np.isnan(b), np.nan, power)


COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
# On floats, and on Python integers.
ARITHMETIC = {
    "add": (operator.add, operator.add),
    "sub": (operator.sub, operator.sub),
    "mul": (operator.mul, operator.mul),
    "div": (operator.truediv, _quotient),
    "min": (np.minimum, min),
    "max": (np.maximum, max),
    "pow": (_nan_power, None),
    "squared_diff": (lambda a, b: (a - b) * (a - b), lambda a, b: (a - b) ** 2),
    "prelu": (lambda a, b: np.where((a > 0) & (b == b), a, _times(b, a)), lambda a, b: a if a > 0 else a * b),
}


@quietly
def rounded(function, real, *values):
    """One floating operation in the type `real`."""
    arrays = (convert(value, real).astype(FLOATS[real].numpy) for value in values)
    return np.asarray(function(*arrays), float)


def binary(name, a, b, real="f32", exact=True, wrap=False):
    """`exact` says that the result is an integer, so integer operands stay so."""
    integers = is_integer(a) and is_integer(b)
    if name in COMPARISONS:
        compare = COMPARISONS[name]
        return convert(each(compare, a, b) if integers else rounded(compare, real, a, b), "bool")
    if integers and exact:
        return each(ARITHMETIC[name][1] or (lambda x, y: _power(x, y, wrap)), a, b)
    return rounded(ARITHMETIC[name][0], real, a, b)


def _logistic(x):
    return 1 / (1 + np.exp(-x))


def _softplus(x):
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


def _normal_cdf(x):
    if x.dtype == float:
        return scipy.special.ndtr(x)
    with mpmath.workdps(25):
        texts = [str(mpmath.ncdf(point)) for point in np.clip(x.astype(float), -50, 50).ravel().tolist()]
    return np.where(x < -50, 0, np.array(texts, np.longdouble).reshape(x.shape))


def _gelu_tanh(x):
    one = x.dtype.type(1)
    inner = np.sqrt(one / 2 / np.arctan(one)) * (x + one * 44715 / 1000000 * x**3)
    return _times(_logistic(2 * inner), x)


def _hardsigmoid(x, alpha=1 / 6, beta=0.5):
    return np.clip(_times(alpha, x) + beta, 0, 1)


def _clip(x, alpha=-np.inf, beta=np.inf):
    return np.minimum(np.maximum(x, alpha), beta)


FUNCTIONS = {
    "abs": np.abs,
    "ceil": np.ceil,
    "clip": _clip,
    "clip_v2": _clip,
    "elu": lambda x, alpha=1: np.where(x > 0, x, alpha * np.expm1(x)),
    "exp": np.exp,
    "floor": np.floor,
    "gelu_erf": lambda x: _times(_normal_cdf(x), x),
    "gelu_tanh": _gelu_tanh,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x, *given: _times(_hardsigmoid(x, *given), x),
    "linear": lambda x, alpha=1, beta=0: _times(alpha, x) + beta,
    "log": np.log,
    "log10": np.log10,
    "log2": np.log2,
    "logistic": _logistic,
    "mish": lambda x: _times(np.tanh(_softplus(x)), x),
    "pow": lambda x, alpha=1, beta=1: _times(alpha, _nan_power(x, beta)),
    "relu": lambda x, alpha=0: np.where(x > 0, x, _times(alpha, x)),
    "round": np.rint,
    "soft_relu": lambda x, alpha=1: _softplus(alpha * x) / alpha,
    "sqrt": np.sqrt,
    "square": np.square,
    "swish": lambda x, alpha=1: _times(_logistic(_times(alpha, x)), x),
    "tanh": np.tanh,
}


def _by_mpmath(name):
    def function(x):
        if x.dtype == float:
            return getattr(scipy.special, name)(x)
        with mpmath.workdps(25):
            texts = [
                str(getattr(mpmath, name)(point)) for point in np.clip(x.astype(float), -50, 50).tolist()
            ]
        return np.array(texts, np.longdouble)

    return function


# These are within their bounds of the same function in a wider type.
ELEMENTARY = {
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "exp2", "expm1", "log1p")},
    **{"a" + name: getattr(np, "arc" + name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: getattr(np, name) for name in ("cbrt", "deg2rad", "rad2deg", "reciprocal")},
    **{name: _by_mpmath(name) for name in ("erf", "erfc")},
}
ELEMENTARY_PAIRS = {
    "atan2": np.arctan2,
    **{name: getattr(np, name) for name in ("hypot", "logaddexp", "logaddexp2")},
}
# These give just what NumPy does in the same type.
AS_NUMPY = {
    **{
        name: getattr(np, name)
        for name in ("sign", "trunc", "spacing", "isnan", "isinf", "isfinite", "signbit")
    },
    "neg": np.negative,
    "mantissa": lambda x: np.frexp(x)[0],
    "exponent": lambda x: np.where(np.isfinite(x), np.frexp(x)[1], 0),
}
AS_NUMPY_PAIRS = {
    **{name: getattr(np, name) for name in ("fmod", "remainder", "floor_divide", "fmin", "fmax")},
    **{name: getattr(np, name) for name in ("copysign", "heaviside", "nextafter", "ldexp")},
}
# On Python integers, before the result saturates or wraps.
WHOLE_FUNCTIONS = {
    "neg": operator.neg,
    "sign": lambda n: (n > 0) - (n < 0),
    "trunc": lambda n: n,
    "invert": operator.invert,
    "bitwise_count": int.bit_count,
    **dict.fromkeys(("isnan", "isinf"), lambda n: 0),
    "isfinite": lambda n: 1,
    "signbit": lambda n: int(n < 0),
}
WHOLE_PAIRS = {
    "floor_divide": lambda a, b: b and a // b,
    "remainder": lambda a, b: b and a % b,
    "fmod": lambda a, b: b and a - b * _quotient(a, b),
    "fmin": min,
    "fmax": max,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "left_shift": lambda a, b: a << b if 0 <= b < 64 else 0,
    "right_shift": lambda a, b: a >> (b if 0 <= b < 64 else 64),
    "gcd": math.gcd,
    "lcm": math.lcm,
}
_ON_INTEGERS = {
    "abs": abs,
    "clip": lambda n, low, high: min(max(n, low), high),
    "relu": lambda n: max(n, 0),
    **dict.fromkeys(("ceil", "floor", "round"), lambda n: n),
    "square": lambda n: n * n,
}


@quietly
def precisely(name, x, given, real):
    """A function of values of the type `real`, computed in a wider type."""
    wide = float if real == "f32" else np.longdouble
    return FUNCTIONS[name](*(convert(value, real).astype(wide) for value in (x, *map(number, given))))


def eltwise(name, x, given, real, exact):
    """One of the functions that round at most once."""
    if exact and is_integer(x) and name in _ON_INTEGERS:
        return each(lambda n: _ON_INTEGERS[name](n, *given), x)
    return rounded(FUNCTIONS[name], real, x, *map(number, given))


def weighted_sum(sources, scales, real, exact):
    scales = [number(1 if scale is None else scale) for scale in scales]
    exact = exact and all(map(is_integer, (*sources, *scales)))
    terms = [binary("mul", x, scale, real, exact) for x, scale in zip(sources, scales, strict=True)]
    total = terms[0]
    for term in terms[1:]:
        total = binary("add", total, term, real, exact)
    return total


def spread(values, shape, axis=None, block=None):
    """A scale or a zero point for each element."""
    if values.ndim and block:
        return values[np.ix_(*(np.arange(extent) // size for extent, size in zip(shape, block, strict=True)))]
    if values.ndim and axis is not None:
        return values.reshape([-1 if dim == axis % len(shape) else 1 for dim in range(len(shape))])
    return values


def dequantize(x, scale, zero, real="f32"):
    return rounded(operator.mul, real, x if zero is None else binary("sub", x, zero, real), scale)


def quantize(x, scale, zero, dtype, real="f32"):
    """ONNX's QuantizeLinear."""
    quotient = rounded(operator.truediv, real, x, scale)
    if dtype in FLOATS:
        shifted = quotient if zero is None else rounded(operator.add, real, quotient, zero)
        return convert(np.clip(shifted, -FLOATS[dtype].largest, FLOATS[dtype].largest), dtype)
    if zero is None:
        return convert(quotient, dtype)
    if not is_integer(zero):
        return convert(rounded(operator.add, real, np.rint(quotient), zero), dtype)
    return convert(each(lambda q, z: round(q) + z if math.isfinite(q) else q, quotient, zero), dtype)
