"""Records elementwise work on Dask's arrays, and turns each live result into one task for each chunk.

The work is written out as a function in NumPy, which `tasks.py` jits where the chunks are. For
`np.exp(x * 2)`, it is:

    def chunk(x0, c0, exp_1):
        r0 = x0 * c0
        r0 = exp_1(r0)
        return r0
"""

from __future__ import annotations

import collections
import functools
import math
import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..python.attributes import UserObject
from ..regions import layouts, sizes
from ..regions.labelled import Labelled
from ..regions.prologue import PythonTerm
from ..regions.tracer import Tracer
from ..regions.values import Number, NumPyType, Traced, TracedArray
from .stand_ins import Dims, FieldStructure, is_plain_type
from .tasks import run_on_chunks

if TYPE_CHECKING:
    from ..regions.epilogue import Epilogue

_MAX_OPERATIONS = 200  # of one region
_WARNING_FACTOR = 10  # Dask warns if a result has this many times the chunks of any operand.
_UNARY = {operator.neg: "-", operator.pos: "+", operator.invert: "~"}
_BINARY = {
    **{operator.add: "+", operator.sub: "-", operator.mul: "*", operator.truediv: "/", operator.pow: "**"},
    **{operator.floordiv: "//", operator.mod: "%", operator.lshift: "<<", operator.rshift: ">>"},
    **{operator.and_: "&", operator.or_: "|", operator.xor: "^", operator.eq: "==", operator.ne: "!="},
    **{operator.lt: "<", operator.le: "<=", operator.gt: ">", operator.ge: ">="},
}
_TEMPLATES: dict[object, str] = {
    **{function: f"{symbol}{{0}}" for function, symbol in _UNARY.items()},
    **{function: f"{{0}} {symbol} {{1}}" for function, symbol in _BINARY.items()},
    operator.abs: "abs({0})",
    operator.getitem: "{0}[{1}]",
}
_VIEWS = (np.transpose, operator.getitem)


def is_dask_array(value: object) -> bool:
    return type(value) is getattr(sys.modules.get("dask.array.core"), "Array", None)


def lazy_structure(key: Hashable, dims: Dims, array: UserObject) -> FieldStructure | None:
    """Return the structure of a field of Dask's, or None unless its chunks are known and are NumPy's."""
    shape = array.shape
    if type(array._meta) is not np.ndarray or not is_plain_type(array.dtype) or not math.prod(shape) > 0:
        return None
    if sys.modules["dask"].config.get("array_plugins", ()):  # They are called for each new array.
        return None
    ranks = zip(layouts.row_major(len(shape)), shape, strict=True)
    layout = tuple(layouts.UNIT if extent == 1 else rank for rank, extent in ranks)
    return FieldStructure(key, dims, array.dtype, layout, is_lazy=True)


class LazyValue(Labelled):
    """A lazy value stands for a Dask array: an operand, or the result of a NumPy call on each chunk.

    `sources` has the arrays that it is computed from, each with the dimensions along which that lies. Those
    count from the end, as NumPy's broadcasting does. So the source of `x.T[..., None]` has (-2, -3).
    """

    def __init__(
        self,
        example: UserObject,
        function: Callable[..., Any] | None = None,
        args: Sequence[Traced] = (),
    ) -> None:
        self.example = np.asarray(example)  # of one element
        self.function = function  # None for an operand, whose array is its only argument
        self.args = args
        self.sources: dict[tuple[LazyValue, tuple[int, ...]], None] = {}  # an ordered set

    @property
    def dtype(self) -> NumPyType:
        return self.example.dtype

    @property
    def ndim(self) -> int:
        return self.example.ndim

    def rebuild(self, epilogue: Epilogue) -> PythonTerm:
        if self.function is None:
            (array,) = self.args
            return epilogue.input(array)
        source = _ChunkSource(self)
        arrays = [epilogue.input(operand.args[0]) for operand, _ in self.sources]
        axes = tuple(axes for _, axes in self.sources)
        make = functools.partial(_map_over_chunks, source.text, self.dtype, self.ndim, axes)
        return epilogue.call(make, *arrays, *map(epilogue.rebuild, source.constants))


def lazy_array(array: PythonTerm) -> LazyValue:
    """Return the stand-in of a real array that is an operand of lazy work."""
    ndim = array.value.ndim
    value = LazyValue(np.ones((1,) * ndim, array.value.dtype), None, [array])
    value.sources[value, tuple(range(-ndim, 0))] = None
    return value


def _in_memory(array: TracedArray) -> LazyValue:
    """Return a NumPy array as an operand of lazy work. Dask will copy it, and cut it to fit the chunks."""
    if not array.is_real or not is_plain_type(array.dtype):
        array.tracer.operands.defer("Dask needs an array that a kernel computes")
    array.tracer.operands.check_read(array.storage)
    return lazy_array(array.term)


def _fits_together(all_axes: Sequence[tuple[int, ...]], least_size: int, *arrays: UserObject) -> bool:
    """Return whether some arrays broadcast together, into large chunks of which Dask would not warn."""
    chunks: dict[int, tuple[int, ...]] = {}
    for axes, array in zip(all_axes, arrays, strict=True):
        own = array.chunks if is_dask_array(array) else [(extent,) for extent in array.shape]
        for axis, parts in zip(axes, own, strict=True):
            other = chunks.setdefault(axis, parts)
            if other == (1,) or (len(other) == 1 and other[0] == sum(parts)):
                chunks[axis] = parts
            elif parts not in (other, (1,)) and parts != (sum(other),):
                return False
    most = max(getattr(array, "npartitions", 1) for array in arrays)
    is_large = math.prod(map(max, chunks.values())) >= least_size
    return is_large and math.prod(map(len, chunks.values())) < _WARNING_FACTOR * most


def _type_of_result(function: Callable[..., Any], *args: object) -> NumPyType:
    return function(*args).dtype


def _moved(axes: tuple[int, ...], function: object, ndim: int, option: Traced) -> tuple[int, ...]:
    """Return where some dimensions of an array lie after a transposition, or after new axes are put in."""
    if function is np.transpose:
        return tuple(option.index(ndim + axis) - ndim for axis in axes)
    kept = [place - len(option) for place, item in enumerate(option) if item is not None]
    return tuple(kept[axis] for axis in axes)


def lazy_call(tracer: Tracer, function: Callable[..., Any], args: Sequence[Traced]) -> LazyValue:
    """Return the result of an elementwise call, of `np.transpose`, or of a key of only `:` and None."""
    args = [_in_memory(arg) if type(arg) is TracedArray else arg for arg in args]
    prologue, lazy = tracer.prologue, [arg for arg in args if type(arg) is LazyValue]
    examples = [x.example if type(x) is LazyValue else x.term if type(x) is Number else x for x in args]
    if any(type(example) is PythonTerm for example in examples):  # A number may be out of range.
        prologue.calls_numpy = True
        prologue.guard(_type_of_result, function, *examples)
    example = function(*(x.value if type(x) is PythonTerm else x for x in examples))
    result = LazyValue(example, function, args)
    if function in _VIEWS:
        (viewed,) = lazy
        for source, axes in viewed.sources:
            result.sources[source, _moved(axes, function, viewed.ndim, args[1])] = None
        return result
    for value in lazy:
        result.sources |= value.sources
    least_size = 0 if tracer.is_forced else sizes.LARGE
    arrays = [source.args[0] for source, _ in result.sources]
    if not prologue.guard(_fits_together, tuple(axes for _, axes in result.sources), least_size, *arrays):
        tracer.operands.defer("its chunks are small, or differ from another operand's")
    if tracer.lazy_work == _MAX_OPERATIONS:
        tracer.operands.defer("the region has grown too long")
    tracer.lazy_work += 1
    return result


class _ChunkSource:
    """This is the source of the function that computes one chunk of a lazy value.

    Its parameters are a chunk for each of the value's `sources`, and then the `constants`.
    """

    def __init__(self, result: LazyValue) -> None:
        self.constants: list[Traced] = []
        self._parameters = [f"x{n}" for n in range(len(result.sources))]
        self._names = {source: f"x{n}" for n, (source, _) in enumerate(result.sources)}
        steps: dict[LazyValue, None] = {}
        _add_steps(result, steps)
        uses = collections.Counter(arg for step in steps for arg in step.args if type(arg) is LazyValue)
        free = [f"r{n}" for n in reversed(range(len(steps)))]
        lines = []
        for step in steps:
            expression = self._expression(step)
            # A name is used again, so that NumPy frees its temporaries if it should run the function.
            for arg in step.args:
                if type(arg) is LazyValue and arg.function:
                    uses[arg] -= 1
                    if not uses[arg]:
                        free.append(self._names[arg])
            self._names[step] = free.pop()
            lines.append(f"    {self._names[step]} = {expression}\n")
        header = f"def chunk({', '.join(self._parameters)}):\n"
        self.text = "".join([header, *lines, f"    return {self._names[result]}\n"])

    def _constant(self, value: Traced, prefix: str = "c") -> str:
        self._parameters.append(f"{prefix}{len(self.constants)}")
        self.constants.append(value)
        return self._parameters[-1]

    def _expression(self, step: LazyValue) -> str:
        args = [self._names[arg] if type(arg) is LazyValue else self._constant(arg) for arg in step.args]
        if step.function in _TEMPLATES:
            return _TEMPLATES[step.function].format(*args)
        assert step.function is not None
        return f"{self._constant(step.function, f'{step.function.__name__}_')}({', '.join(args)})"


def _add_steps(value: LazyValue, steps: dict[LazyValue, None]) -> None:
    """Add the calls that give a value to an ordered set, each after its arguments."""
    if value.function and value not in steps:
        for arg in value.args:
            if type(arg) is LazyValue:
                _add_steps(arg, steps)
        steps[value] = None


def _map_over_chunks(
    text: str, dtype: NumPyType, ndim: int, all_axes: Sequence[tuple[int, ...]], *values: UserObject
) -> UserObject:
    """Return the Dask array whose chunks a function gives. `values` are arrays, and then constants."""
    arrays, constants = values[: len(all_axes)], values[len(all_axes) :]
    task = functools.partial(run_on_chunks, text, constants)
    pairs = [item for pair in zip(arrays, all_axes, strict=True) for item in pair]
    meta = np.empty((0,) * ndim, dtype)
    blockwise = sys.modules["dask.array"].blockwise
    return blockwise(task, tuple(range(-ndim, 0)), *pairs, dtype=dtype, meta=meta, token="tilewise")
