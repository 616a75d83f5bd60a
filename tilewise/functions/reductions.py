"""The array functions that reduce. Their operands and results are as for the others."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ..engines.calls.arguments import Arguments, named
from ..engines.executable import Executable
from ..memory.arrays import Array
from ..memory.dtypes import TypeName
from ..memory.errors import InvalidArguments
from ..primitives.descriptors import operations as ops
from ..primitives.descriptors.attributes import tensor
from ..primitives.descriptors.operation import resolve, wanted
from ..primitives.graph.compositions import (
    DynamicQuantization,
    Normalizing,
    Reducing,
    Sharing,
    checked_eps,
    flag,
)
from ..primitives.graph.dataflow import Dataflow
from ..primitives.graph.reductions import as_axes
from ..primitives.planning import planner
from .calling import (
    FUNCTIONS,
    ArrayFunction,
    Symbolic,
    TensorLike,
    TensorOrNumber,
    block_option,
    call,
    checked,
    destination,
    filled,
    generally,
    outs_of,
    refuse_out,
    run,
)

Axis = int | Sequence[int] | None


def _normalization(name: str) -> ArrayFunction:
    def operation(dst: Any, terms: Sequence[Any], axis: Any, given: Sequence[bool]) -> ops.Normalization:
        weight, bias = filled(terms[2:], given)
        return ops.Normalization(name, terms[0], weight, bias, dst, axis=axis, eps=terms[1])

    return ArrayFunction(
        lambda _, axis, given: named("src", "eps", *["weight"] * given[0], "bias"),
        operation,
        lambda rank, axis, given: Normalizing(name, axis, given=given),
    )


FUNCTIONS |= {
    "reduce": ArrayFunction(
        lambda *_: named("src"),
        lambda dst, terms, name, axis, keepdims, block, ddof: ops.Reduction(
            name, terms[0], axis, dst, keepdims=keepdims, block=block, ddof=ddof
        ),
        lambda rank, *options: Reducing.checked(*options),
    ),
    "softmax": ArrayFunction(
        lambda *_: named("src"),
        lambda dst, terms, axis, log: ops.Softmax(terms[0], axis, dst, log=log),
        lambda rank, axis, log: Sharing(axis, flag(log, "log")),
    ),
    "layer_norm": _normalization("layer_norm"),
    "rms_norm": _normalization("rms_norm"),
}


def _axes(function: str, axis: Any) -> Any:
    return axis if axis is None or type(axis) is int else checked(function, as_axes, axis)


def reduce(
    name: str,
    src: TensorLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    block: Sequence[int] | None = None,
    ddof: float = 0,
    dtype: TypeName | None = None,
    layout: str | None = None,
    out: Array | None = None,
) -> Any:
    """Reduce `src` along `axis`, which is all of them by default, or within each `block`.

    The names are sum, prod, mean, var, std, min, max, absmax, argmin, argmax, any, all, norm and logsumexp.

    >>> reduce("max", np.array([[1, 5, 2], [7, 3, 4]]), block=(2,))
    array([[5, 2],
           [7, 4]])
    """
    head = "reduce", dtype, layout, name, _axes("reduce", axis), keepdims, block_option("reduce", block), ddof
    return run(head, (src,), out, generally)


def softmax(
    src: TensorLike,
    axis: Axis = -1,
    *,
    log: bool = False,
    dtype: TypeName | None = None,
    layout: str | None = None,
    out: Array | None = None,
) -> Any:
    """`exp(src)` over its sum along `axis`, or with `log` the logarithm of that.

    >>> softmax(np.array([1, 1, -np.inf], np.float32))
    array([0.5, 0.5, 0. ], dtype=float32)
    """
    return run(("softmax", dtype, layout, _axes("softmax", axis), log), (src,), out, generally)


def _normalized(name: str, src: Any, weight: Any, bias: Any, axis: Any, eps: Any, *result: Any) -> Any:
    if isinstance(eps, Symbolic):
        eps = eps.checked(checked_eps)
    elif type(eps) is not float or not 0 <= eps <= 1:
        checked(name, checked_eps, eps)
    dtype, layout, out = result
    given = weight is not None, bias is not None
    operands = (src, eps, weight, bias)[: 2 + given[0]] + (bias,) * given[1]
    return run((name, dtype, layout, _axes(name, axis), given), operands, out, generally)


def layer_norm(
    src: TensorLike,
    weight: TensorOrNumber | None = None,
    bias: TensorOrNumber | None = None,
    *,
    axis: Axis = -1,
    eps: TensorOrNumber = 1e-5,
    dtype: TypeName | None = None,
    layout: str | None = None,
    out: Array | None = None,
) -> Any:
    """`(src - mean) / sqrt(var + eps) * weight + bias`, with the mean and the variance along `axis`.

    A weight or a bias has the extents of those axes, or another rank and a shape that broadcasts.
    """
    return _normalized("layer_norm", src, weight, bias, axis, eps, dtype, layout, out)


def rms_norm(
    src: TensorLike,
    weight: TensorOrNumber | None = None,
    *,
    axis: Axis = -1,
    eps: TensorOrNumber = 1e-6,
    dtype: TypeName | None = None,
    layout: str | None = None,
    out: Array | None = None,
) -> Any:
    """`src / sqrt(mean(src ** 2) + eps) * weight`, along `axis`. The weight is as for `layer_norm`."""
    return _normalized("rms_norm", src, weight, None, axis, eps, dtype, layout, out)


def _dynamically(head: tuple[Any, ...], operands: Sequence[Any], out: Any) -> Any:
    (_, dtype, layout, *options), (src,) = head, operands
    quantization, outs = DynamicQuantization.checked(*options), outs_of(out)
    if isinstance(src, Symbolic):
        refuse_out(out)
        dtype, layout = destination(dtype, layout)
        return src.extend(
            functools.partial(quantization.add, dtype=dtype, layout=None if layout == "any" else layout)
        )
    if len(outs) > 3 - quantization.symmetric:
        raise InvalidArguments(
            "out has the codes, then perhaps the scales and, unless symmetric, the zero points"
        )
    arguments = Arguments(operands, outs, named("src"))

    def build(terms: list[Any], devices: list[Any]) -> Executable:
        flow, dsts = Dataflow(), [destination(dtype, layout, *terms[1:2]), *terms[2:]]
        if dsts[1:] and dsts[1].dtype.canonical is not quantization.scale_dtype:
            raise InvalidArguments(f"scale_dtype is {quantization.scale_dtype}, but out has {dsts[1].dtype}")
        nodes = quantization.add(flow, flow.input(tensor(terms[0], "src")), wanted(dsts[0]).dtype, None)
        outputs = [
            (node, resolve(dst, flow.infos[node]))
            for node, dst in zip(nodes, [*dsts, None, None], strict=False)
        ]
        engine = arguments.engine(devices)
        return engine.generate(planner.plan(flow, outputs, engine.machine), "quantize_dynamic")

    return call(head, arguments, build)


def quantize_dynamic(
    src: TensorLike,
    *,
    axis: int | None = None,
    block: Sequence[int] | None = None,
    symmetric: bool = True,
    scale_dtype: TypeName = "f32",
    scale_rounding: str | None = None,
    dtype: TypeName | None = None,
    layout: str | None = None,
    out: Array | Sequence[Array | None] | None = None,
) -> tuple[Any, Any, Any]:
    """Find scales and apply them in one pass. Gives codes (s8 by default), scales and zero points.

    There is one scale, a vector along `axis`, or one for each `block`, as `quantize` takes them. Symmetric
    scales have no zero points, and give None. `out` is the codes, or a tuple with the others too.

    >>> quantize_dynamic(np.array([[127, -64], [2, 254]], np.float32), block=(-1,))[:2]
    (array([[127, -64],
           [  1, 127]], dtype=int8), array([[1.],
           [2.]], dtype=float32))
    """
    options = (
        _axes("quantize_dynamic", axis),
        block_option("quantize_dynamic", block),
        symmetric,
        scale_dtype,
        scale_rounding,
    )
    if isinstance(out, list | tuple):
        given = tuple(out)
        while given and given[-1] is None:  # so that a result can be passed back
            given = given[:-1]
        out = given if given[1:] else given[0] if given else None
    found = run(("quantize_dynamic", dtype, layout, *options), (src,), out, _dynamically)
    return found[0], found[1], found[2] if len(found) > 2 else None
