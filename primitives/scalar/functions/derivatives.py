"""The derivatives of the catalogue's functions other than their slopes, which are in their own entries.

Where a function has a kink, the derivative is the one that PyTorch takes.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from ..expression import Value, fma, select
from . import activations, division, hyperbolic, maths, powers, trigonometry
from .error_function import erf_slope
from .exponentials import exp, exp2, logistic, logistic_slope
from .logarithms import log1p_of_fraction

Derivative = Callable[..., Value]
_LN_2 = math.log(2)


def _one_if(condition: Value, like: Value) -> Value:
    return select(condition, like.like(1.0), 0.0)


def _over_hypot(x: Value, a: Value, b: Value, *, twice: bool = False) -> Value:
    """Return x over `hypot(a, b)`, or over its square, which need not be in range. The origin gives 0."""
    length = powers.hypot(a, b)
    return select(length.eq(0.0), 0.0, x / length / length if twice else x / length)


def _share_of_sum(a: Value, b: Value, log_of_base: float) -> Value:
    """Return the share that `base ** a` has in `base ** a + base ** b`. Equal infinities have half each."""
    return logistic(select(a.eq(b), 0.0, a - b) * log_of_base)


def _copysign_slope(a: Value, b: Value) -> Value:
    return activations.abs_slope(a) * maths.copy_sign(a.like(1.0), b)


def _fmod_quotient(a: Value, b: Value) -> Value:
    """Return the integer that `fmod` used, which the rounded `a / b` may exceed."""
    return ((a - division.fmod(a, b)) / b).op("rint")


# The derivatives of a binary function f(a, b) by a and by b. None is that of a step function. Arithmetic and
# the extremes are not here, since their rules are simpler in tensors.
BINARY_SLOPES: dict[str, tuple[Derivative | None, Derivative | None]] = {
    "pow": (powers.base_slope, powers.exponent_slope),
    "squared_diff": (lambda a, b: (a - b) * 2.0, lambda a, b: (b - a) * 2.0),
    "prelu": (activations.relu_slope, lambda a, b: select(a > 0.0, 0.0, a)),
    "atan2": (lambda a, b: _over_hypot(b, a, b, twice=True), lambda a, b: _over_hypot(-a, a, b, twice=True)),
    "hypot": (lambda a, b: _over_hypot(a, a, b), lambda a, b: _over_hypot(b, a, b)),
    "logaddexp": (lambda a, b: _share_of_sum(a, b, 1.0), lambda a, b: _share_of_sum(b, a, 1.0)),
    "logaddexp2": (lambda a, b: _share_of_sum(a, b, _LN_2), lambda a, b: _share_of_sum(b, a, _LN_2)),
    "copysign": (_copysign_slope, None),
    "heaviside": (None, lambda a, b: _one_if(a.eq(0.0), a)),
    "nextafter": (lambda a, b: a.like(1.0), None),
    "fmod": (lambda a, b: a.like(1.0), lambda a, b: -_fmod_quotient(a, b)),
    "remainder": (lambda a, b: a.like(1.0), lambda a, b: -division.floor_divide(a, b)),
    "floor_divide": (None, None),
}


def _is_ramp(x: Value, alpha: Value, beta: Value) -> Value:
    """Return whether x lies on the ramp of a hard sigmoid."""
    below, above = activations.saturated_ends(x, alpha, beta)
    return ~(below | above)


def _soft_relu_by_alpha(x: Value, alpha: Value) -> Value:
    """Return `(x * logistic(alpha * x) - soft_relu(x)) / alpha`, in a form in which nothing cancels."""
    z = abs(alpha * x)
    tail = logistic(-z)
    return -(select(tail.eq(0.0), 0.0, z * tail) + log1p_of_fraction(exp(-z))) / (alpha * alpha)


def _clip_by_low(x: Value, low: Value, high: Value) -> Value:
    return _one_if((x <= low) & (low <= high), x)


# The derivatives of a unary function f(x, *parameters) by each of its parameters.
PARAMETER_SLOPES: dict[str, tuple[Derivative, ...]] = {
    "clip": (_clip_by_low, lambda x, low, high: _one_if((x > high) | (low > high), x)),
    "clip_v2": (_clip_by_low, lambda x, low, high: _one_if((x >= high) | (low > high), x)),
    "elu": (lambda x, alpha: select(x > 0.0, 0.0, activations.elu(x, 1.0)),),
    "hardsigmoid": (
        lambda x, alpha, beta: select(_is_ramp(x, alpha, beta), x, 0.0),
        lambda x, alpha, beta: _one_if(_is_ramp(x, alpha, beta), x),
    ),
    "hardswish": (
        lambda x, alpha, beta: select(_is_ramp(x, alpha, beta), x * x, 0.0),
        lambda x, alpha, beta: select(_is_ramp(x, alpha, beta), x, 0.0),
    ),
    "linear": (lambda x, alpha, beta: x, lambda x, alpha, beta: x.like(1.0)),
    "pow": (
        lambda x, alpha, beta: powers.power(x, beta),
        lambda x, alpha, beta: alpha * powers.exponent_slope(x, beta),
    ),
    "relu": (lambda x, alpha: select(x > 0.0, 0.0, x),),
    "soft_relu": (_soft_relu_by_alpha,),
    "swish": (lambda x, alpha: logistic_slope(alpha * x) * x * x,),
}


def _cube(x: Value) -> Value:
    return x * x * x


def _logistic_curvature(x: Value) -> Value:
    return -logistic_slope(x) * hyperbolic.tanh(x * 0.5)


def _gated_curvature(x: Value, z: Value, z_slope: Value, z_curvature: Value) -> Value:
    """Return the second derivative of `x * logistic(z)`, given the first two derivatives of z."""
    slope = logistic_slope(z)
    factor = z_slope * 2.0 + x * (z_curvature - hyperbolic.tanh(z * 0.5) * z_slope * z_slope)
    return select(slope.eq(0.0), 0.0, slope * factor)


def _gelu_tanh_curvature(x: Value) -> Value:
    linear, cubic = activations.GELU_LINEAR, activations.GELU_CUBIC
    return _gated_curvature(x, x * fma(x * x, cubic, linear), fma(x * x, 3 * cubic, linear), x * (6 * cubic))


def _gelu_curvature(x: Value) -> Value:
    density = exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return select(density.eq(0.0), 0.0, density * fma(x, -x, 2.0))


def _mish_curvature(x: Value) -> Value:
    gate, slope = activations.mish_gate(x)
    return select(slope.eq(0.0), 0.0, slope * (x * (logistic(-x) - gate * logistic(x) * 2.0) + 2.0))


# The second derivative of each unary function f(x, *parameters) that is not piecewise linear.
CURVATURES: dict[str, Derivative] = {
    "elu": lambda x, alpha: select(x > 0.0, 0.0, exp(x) * alpha),
    "exp": exp,
    "gelu_erf": _gelu_curvature,
    "gelu_tanh": _gelu_tanh_curvature,
    "hardswish": lambda x, alpha, beta: select(_is_ramp(x, alpha, beta), alpha * 2.0, 0.0),
    "log": lambda x: -1.0 / x / x,
    "log10": lambda x: -1 / math.log(10) / x / x,
    "log2": lambda x: -1 / _LN_2 / x / x,
    "logistic": _logistic_curvature,
    "mish": _mish_curvature,
    "pow": lambda x, alpha, beta: select(beta.eq(0.0), 0.0, alpha * beta * powers.base_slope(x, beta - 1.0)),
    "soft_relu": lambda x, alpha: logistic_slope(alpha * x) * alpha,
    "sqrt": lambda x: -0.25 / x.op("sqrt") / x,
    "square": lambda x: x.like(2.0),
    "swish": lambda x, alpha: _gated_curvature(x, alpha * x, alpha, x.like(0.0)),
    "tanh": lambda x: hyperbolic.tanh(x) * hyperbolic.tanh_slope(x) * -2.0,
    "sin": lambda x: -trigonometry.sin(x),
    "cos": lambda x: -trigonometry.cos(x),
    "tan": lambda x: trigonometry.tan(x) * trigonometry.tan_slope(x) * 2.0,
    "asin": lambda x: x * _cube(trigonometry.asin_slope(x)),
    "acos": lambda x: -x * _cube(trigonometry.asin_slope(x)),
    "atan": lambda x: x * trigonometry.atan_slope(x) * trigonometry.atan_slope(x) * -2.0,
    "sinh": hyperbolic.sinh,
    "cosh": hyperbolic.cosh,
    "asinh": lambda x: -x * _cube(hyperbolic.asinh_slope(x)),
    "acosh": lambda x: -x * _cube(hyperbolic.acosh_slope(x)),
    "atanh": lambda x: x * hyperbolic.atanh_slope(x) * hyperbolic.atanh_slope(x) * 2.0,
    "exp2": lambda x: exp2(x) * _LN_2**2,
    "expm1": exp,
    "log1p": lambda x: -1.0 / (x + 1.0) / (x + 1.0),
    "cbrt": lambda x: powers.cbrt_slope(x) / x * (-2 / 3),
    "erf": lambda x: x * erf_slope(x) * -2.0,
    "erfc": lambda x: x * erf_slope(x) * 2.0,
    "reciprocal": lambda x: _cube(1.0 / x) * 2.0,
}
# The derivative by y of each `slope_from_dst(y, *parameters)` that is not a step function.
CURVATURES_FROM_DST: dict[str, Derivative] = {
    "elu": lambda y, alpha: _one_if(y <= 0.0, y),
    "exp": lambda y: y.like(1.0),
    "logistic": lambda y: fma(y, -2.0, 1.0),
    "sqrt": lambda y: -0.5 / y / y,
    "tanh": lambda y: y * -2.0,
}
