"""The operations on complex tensors, each of which is a pair of real tensors of one shape and type.

In memory the two parts are *interleaved*: they lie along one more axis, the last, of extent 2. So a vector of
5 complex64 numbers is an f32 tensor of shape (5, 2).

>>> from tilewise import MemoryDesc
>>> from tilewise.primitives.ops import GraphBuilder
>>> z = split(GraphBuilder().input(MemoryDesc((5, 2), "f32")))
>>> absolute(z).shape, interleave(multiply(z, z)).shape
((5,), (5, 2))
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from ...memory.errors import Unimplemented
from ..graph import views
from ..graph.formulas import Formula
from ..graph.pointwise import Pointwise
from ..scalar.expression import Value
from ..scalar.functions import complex_parts as parts
from .elementwise import binary, unary
from .movement import concat
from .tensor import T
from .views import strided_slice

Complex = tuple[T, T]  # the real part, and the imaginary part


class ComplexPart(Pointwise):
    """Stands for `.real` or `.imag` in a chain of views. It picks a component, and never enters a graph."""

    kind = "part"
    index: int  # 0 for the real part


def _formula(
    name: str, function: Callable[..., Value], *operands: T, options: tuple[Hashable, ...] = ()
) -> T:
    return operands[0].add_node(Formula(f"complex_{name}", function, options), *operands)


def _both_parts(
    name: str, function: Callable[..., Value], *operands: T, options: tuple[Hashable, ...] = ()
) -> Complex[T]:
    """Apply a function whose last parameter says whether to give the imaginary part."""
    real, imag = (_formula(name, function, *operands, options=(*options, flag)) for flag in (False, True))
    return real, imag


def split(interleaved: T) -> Complex[T]:
    """Return the parts of an interleaved tensor, as views."""
    return strided_slice(interleaved, (..., 0)), strided_slice(interleaved, (..., 1))


def interleave(z: Complex[T]) -> T:
    return concat([strided_slice(x, (..., None)) for x in z], -1)


def interleaved_views(chain: Sequence[Pointwise]) -> tuple[Pointwise, ...]:
    """Return the views of an interleaved tensor that give the same bytes as these give of a complex one.

    For `z[1:].T.imag`, with z of rank 2, they are `[1:, :]`, the transpose (1, 0, 2), and `[..., 1]`.
    """
    if not chain:
        return ()
    node, *later = chain
    if isinstance(node, ComplexPart):
        return views.Slice((..., node.index)), *later
    if isinstance(node, views.Slice):
        node = views.Slice((*node.key, views.SliceItem()))
    elif isinstance(node, views.Transpose):
        node = views.Transpose((*node.order, len(node.order)))
    elif isinstance(node, views.Reshape):
        node = views.Reshape(node.shape, node.before, node.after + 1)
    else:
        raise Unimplemented(f"no kernel writes complex numbers through the view {node.kind!r}")
    return node, *interleaved_views(later)


def part(z: T, index: int) -> T:
    """Return one part as a view, for a front end whose tensor `z` holds both. 0 is the real part."""
    return z.add_view(ComplexPart(index))


def from_real(x: T) -> Complex[T]:
    return x, _formula("zero", parts.zero, x)


def add(z: Complex[T], w: Complex[T]) -> Complex[T]:
    return binary("add", z[0], w[0]), binary("add", z[1], w[1])


def subtract(z: Complex[T], w: Complex[T]) -> Complex[T]:
    return binary("sub", z[0], w[0]), binary("sub", z[1], w[1])


def negative(z: Complex[T]) -> Complex[T]:
    return unary("neg", z[0]), unary("neg", z[1])


def conjugate(z: Complex[T]) -> Complex[T]:
    return z[0], unary("neg", z[1])


def scale(z: Complex[T], factor: float) -> Complex[T]:
    """Multiply each part by a real number, so that an infinity in one does not reach the other."""
    return binary("mul", z[0], factor), binary("mul", z[1], factor)


def multiply(z: Complex[T], w: Complex[T]) -> Complex[T]:
    return _formula("mul", parts.product_real, *z, *w), _formula("mul", parts.product_imag, *z, *w)


def divide(z: Complex[T], w: Complex[T]) -> Complex[T]:
    return _formula("div", parts.quotient_real, *z, *w), _formula("div", parts.quotient_imag, *z, *w)


def reciprocal(z: Complex[T]) -> Complex[T]:
    return _formula("div", parts.reciprocal_real, *z), _formula("div", parts.reciprocal_imag, *z)


def absolute(z: Complex[T]) -> T:
    return binary("hypot", *z)


def angle(z: Complex[T]) -> T:
    return binary("atan2", z[1], z[0])


def exp(z: Complex[T]) -> Complex[T]:
    x, y = z
    modulus = _formula("exp", parts.exp_modulus, x)
    real = _formula("exp", parts.exp_real, x, modulus, unary("cos", y))
    return real, _formula("exp", parts.exp_imag, x, y, modulus, unary("sin", y))


def log(z: Complex[T]) -> Complex[T]:
    return _formula("log", parts.log_modulus, *z), angle(z)


def sqrt(z: Complex[T]) -> Complex[T]:
    x, y = z
    larger = _formula("sqrt", parts.sqrt_larger_part, x, y)
    smaller = _formula("sqrt", parts.sqrt_smaller_part, y, larger)
    real = _formula("sqrt", parts.sqrt_real, x, larger, smaller)
    return real, _formula("sqrt", parts.sqrt_imag, x, y, larger, smaller)


def fixed_power(z: Complex[T], exponent: int) -> Complex[T]:
    """Multiply out a power. The exponent is not 0, and is at most `MAX_MULTIPLIED_POWER` in magnitude."""
    return _both_parts("pow", parts.fixed_power, *z, options=(exponent,))


def power(z: Complex[T], w: Complex[T]) -> Complex[T]:
    """Return exp(w * log(z)), except that an exponent that is a small integer is multiplied out."""
    general = exp(_both_parts("pow", parts.power_exponent, *w, *log(z)))
    real, imag = (_formula("pow", parts.power, *z, *w, general[n], options=(bool(n),)) for n in range(2))
    return real, imag


# The minimum of two bools is their logical and, and the maximum is their logical or.


def equal(z: Complex[T], w: Complex[T]) -> T:
    return binary("min", binary("eq", z[0], w[0]), binary("eq", z[1], w[1]))


def not_equal(z: Complex[T], w: Complex[T]) -> T:
    return binary("max", binary("ne", z[0], w[0]), binary("ne", z[1], w[1]))


def is_nonzero(z: Complex[T]) -> T:
    return binary("max", binary("ne", z[0], 0), binary("ne", z[1], 0))


def is_nan(z: Complex[T]) -> T:
    return binary("max", unary("isnan", z[0]), unary("isnan", z[1]))


def is_infinite(z: Complex[T]) -> T:
    return binary("max", unary("isinf", z[0]), unary("isinf", z[1]))


def is_finite(z: Complex[T]) -> T:
    return binary("min", unary("isfinite", z[0]), unary("isfinite", z[1]))
