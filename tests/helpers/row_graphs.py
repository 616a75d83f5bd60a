"""Random graphs of scans, windows, scatters, reductions, lookups and views, each with NumPy's answer.

All values are small whole numbers, which every order of arithmetic gets exactly.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import scan_oracle
from support import put

from tilewise.graphs.runnable import Runnable
from tilewise.memory.dtypes import F32, S32, data_type
from tilewise.primitives import ops
from tilewise.primitives.graph.promotion import scalar_type
from tilewise.primitives.graph.views import SliceItem

_UFUNCS = {"sum": np.add, "wrapping_sum": np.add, "min": np.minimum, "max": np.maximum}
_MAX_SIZE, _MAX_MAGNITUDE = 6000, 2000


class Known(NamedTuple):
    """A value of the graph, and what NumPy says that it holds."""

    value: Any
    array: np.ndarray


class CallableGraph(ops.GraphBuilder):
    """A builder that keeps the operand of each of its inputs, so that it can run."""

    def __init__(self, engine, min_compute_type=None):
        super().__init__(min_compute_type)
        self.engine, self.operands = engine, []

    def tensor(self, array, layout=None):
        self.operands.append(put(self.engine, array, layout))
        return self.input(self.operands[-1].desc)

    def _add_constant(self, number):
        self.operands.append(number)
        return self.input(scalar_type(number))

    def run(self, outputs, updated=()):
        """Return the outputs. The first few are written over the inputs at the places `updated`."""
        wanted = [(output.node, ops.ResultOptions()) for output in outputs]
        graph = Runnable(
            self.flow, [None] * len(self.operands), wanted, None, updates=dict(enumerate(updated))
        )
        results = graph.run_general_path(None, self.operands, [self.operands[n] for n in updated])
        return list(results) if len(outputs) > 1 else [results]


def _positions(shape, indices, place):
    """The row-major position of each element that `gather` reads, or -1 where an index is out of range."""
    axes, arrays = list(indices), np.broadcast_arrays(*indices.values())
    inside = np.all(
        [(-shape[axis] <= i) & (i < shape[axis]) for axis, i in zip(axes, arrays, strict=True)], 0
    )
    table = np.moveaxis(np.arange(math.prod(shape)).reshape(shape), axes, range(len(axes)))
    picked = table[tuple(np.where(inside, i, 0) for i in arrays)]
    picked = np.where(inside.reshape(inside.shape + (1,) * (len(shape) - len(axes))), picked, -1)
    return np.moveaxis(picked, range(inside.ndim), range(place, place + inside.ndim))


class RandomGraph:
    """Draws a graph. Each step takes a recent value, and gives a new one or None."""

    def __init__(self, random, engine, layouts):
        self.random, self._layouts = random, layouts
        self._rng = np.random.default_rng(random.getrandbits(32))
        self.graph = CallableGraph(engine, random.choice((None, F32)))
        self.dtype = random.choice(("f32", "f32", "f64", "s32", "s64"))
        extents = (1, 2, 3, 8, 8, 17, 32, 70, 300)
        shape = tuple(random.choice(extents) for _ in range(random.choice((1, 2, 2, 2, 3))))
        self.shape = next(shape[n:] for n in range(3) if math.prod(shape[n:]) < _MAX_SIZE)
        self.values = [self._input(self.shape), self._input(self.shape)]
        self._written = self.values[:]  # the first two inputs, after the writes into them

    def _input(self, shape, low=-9, high=10, dtype=None):
        array = np.asarray(self._rng.integers(low, high, shape), data_type(dtype or self.dtype).numpy)
        return Known(self.graph.tensor(array, self._layouts(self.random, shape)), array.astype(np.int64))

    def _recent(self):
        return self.values[-1 - min(int(self.random.expovariate(0.5)), len(self.values) - 1)]

    def _axis(self, x):
        return self.random.choice((x.array.ndim - 1, self.random.randrange(x.array.ndim)))

    def _fitting(self, shape):
        """A value that broadcasts to a shape, and is an earlier one if there is such a one."""
        fitting = [
            x
            for x in self.values
            if x.array.ndim <= len(shape)
            and all(n in (1, m) for n, m in zip(x.array.shape[::-1], shape[::-1], strict=False))
        ]
        return (
            self.random.choice(fitting[-3:]) if fitting and self.random.random() < 0.8 else self._input(shape)
        )

    def _indices(self, extent, like=None, beyond=0):
        """Indices that are an input, a counter, or computed from another value."""
        random, kind = self.random, self.random.random()
        if kind < 0.4:
            x = self._recent() if like is None else self._fitting(like)
            whole = ops.convert(x.value, S32)
            return Known(ops.binary("remainder", whole, extent + beyond), x.array % (extent + beyond))
        if kind < 0.5 and like is None:
            count = random.randint(1, extent)
            return Known(ops.iota(self.values[0].value, count), np.arange(count))
        shape = random.choice(((), (1,), (5,), (extent,), (45,), (3, 7))) if like is None else like
        return self._input(shape, -extent - beyond, extent + beyond, random.choice(("s32", "s64")))

    def _indexing(self, x, beyond=0):
        """The indices into one or two axes, their place, and the positions that they name."""
        shape, random = x.array.shape, self.random
        first, *others = axes = sorted(
            random.sample(range(len(shape)), min(random.choice((1, 1, 2)), len(shape)))
        )
        indices = {first: self._indices(shape[first], None, beyond)}
        indices |= {axis: self._indices(shape[axis], indices[first].array.shape, beyond) for axis in others}
        place = random.choice((first, random.randint(0, len(shape) - len(axes))))
        place = min(place, len(shape) - len(axes))
        positions = _positions(shape, {axis: i.array for axis, i in indices.items()}, place)
        return {axis: i.value for axis, i in indices.items()}, place, positions

    def arithmetic(self, x):
        other, name = self._fitting(x.array.shape), self.random.choice(("sub", "max"))
        function = np.subtract if name == "sub" else np.maximum
        return Known(ops.binary(name, x.value, other.value), function(x.array, other.array))

    def scan(self, x):
        name, axis = self.random.choice(("sum", "sum", "max", "min")), self._axis(x)
        flipped = (axis,) if self.random.random() < 0.3 else ()
        expected = np.flip(_UFUNCS[name].accumulate(np.flip(x.array, flipped), axis), flipped)
        return Known(ops.scan(name, x.value, axis, reverse=bool(flipped)), expected)

    def rolling(self, x):
        name, axis = self.random.choice(("sum", "max")), self._axis(x)
        window = self.random.choice((1, 3, 3, 5, 20))
        expected, _ = scan_oracle.rolled(name, np.moveaxis(x.array * 1.0, axis, -1), window, 1, 0, "f64")
        found = ops.rolling(name, x.value, window, axis, min_count=1)
        return Known(found, np.moveaxis(expected, -1, axis).astype(np.int64))

    def reduce(self, x):
        name, keepdims = self.random.choice(("sum", "max", "argmin")), self.random.random() < 0.7
        axis = self._axis(x) if self.random.random() < 0.8 else None
        expected = getattr(x.array, name)(axis, keepdims=keepdims)
        return Known(ops.reduce(name, x.value, axis, keepdims=keepdims), np.asarray(expected))

    def view(self, x):
        (value, array), axis = x, self._axis(x)
        widths = [(1, 2) if dim == axis else (0, 0) for dim in range(array.ndim)]
        return self.random.choice(
            (
                lambda: Known(ops.flip(value, [axis]), np.flip(array, axis)),
                lambda: Known(ops.swap_axes(value, 0, axis), array.swapaxes(0, axis)),
                lambda: Known(ops.reshape(value, array.shape[::-1]), array.reshape(array.shape[::-1])),
                lambda: Known(ops.reshape(value, (-1,)), array.ravel()),
                lambda: Known(ops.slice_axis(value, 0, SliceItem(step=2)), array[::2]),
                lambda: Known(ops.slice_axis(value, axis, -1), array.take(-1, axis)),
                lambda: Known(ops.broadcast_to(value, (3, *array.shape)), np.stack([array] * 3)),
                lambda: Known(ops.roll(value, [2], [axis]), np.roll(array, 2, axis)),
                lambda: Known(ops.repeat(value, 2, axis), array.repeat(2, axis)),
                lambda: Known(ops.pad(value, widths, 3), np.pad(array, widths, constant_values=3)),
            )
        )()

    def concat(self, x):
        other, axis = (
            self.random.choice([y for y in self.values if y.array.shape == x.array.shape]),
            self._axis(x),
        )
        return Known(ops.concat([x.value, other.value], axis), np.concatenate([x.array, other.array], axis))

    def gather(self, x):
        indices, place, positions = self._indexing(x)
        return Known(ops.gather(x.value, indices, place), np.asarray(x.array.ravel()[positions]))

    def search(self, x):
        table = np.sort(self._rng.integers(-20, 20, self.random.choice((1, 4, 11)))).astype(np.float32)
        return Known(ops.search_sorted(self.graph.tensor(table), x.value), np.searchsorted(table, x.array))

    def count(self, x):
        extent = x.array.shape[-1]
        return Known(ops.binary("sub", x.value, ops.iota(x.value, extent)), x.array - np.arange(extent))

    def scatter(self, x):
        checks = self.random.random() < 0.7
        indices, place, positions = self._indexing(x, beyond=0 if checks else 2)
        if positions.size > 4 * _MAX_SIZE:
            return None
        src = self._fitting(positions.shape)
        in_integers = not (x.value.info.compute_type.is_float or src.value.info.compute_type.is_float)
        name = self.random.choice((*scan_oracle.SCATTERS, "wrapping_sum" if in_integers else "set"))
        expected, inside = x.array.flatten(), positions >= 0
        terms = np.broadcast_to(src.array, positions.shape)[inside]
        if name == "set":
            for position, term in zip(positions[inside], terms, strict=True):
                expected[position] = term
        else:
            _UFUNCS[name].at(expected, positions[inside], terms)
        found = ops.scatter_into(name, x.value, indices, place, src.value, checks=checks)
        return Known(found, expected.reshape(x.array.shape))

    def overlay(self, x):
        """Assign to a slice. The patch may be a scan of the slice itself, or a scatter into it."""
        start, step = self.random.choice(((0, 1), (0, 2), (len(x.array) // 2, 1), (None, -1)))
        expected, key = x.array.copy(), (SliceItem(start, None, step),)
        old = Known(ops.strided_slice(x.value, key), x.array[start::step])
        patch = self.random.choice((self.scan, self.rolling, self.scatter, lambda _: None))(old)
        patch = patch or self._fitting(old.array.shape)
        expected[start::step] = patch.array
        return Known(ops.overlay(x.value, key, ops.convert(patch.value, x.value.info.dtype)), expected)

    def _add_step(self, steps):
        step, target = getattr(self, self.random.choice(steps)), self.random.randrange(2)
        is_write = self.random.random() < (0.7 if step in (self.scatter, self.overlay) else 0.1)
        x = self._written[target] if is_write else self._recent()
        new = step(x) if x.array.ndim else None
        if new is None or new.array.size > _MAX_SIZE or new.array.ndim > 4:
            return
        assert new.value.shape == new.array.shape
        if abs(new.array).max() > _MAX_MAGNITUDE // 4:
            new, is_write = Known(ops.clip(new.value, -40, 40), np.asarray(new.array.clip(-40, 40))), False
        self.values.append(new)
        if is_write and new.array.shape == self.shape and new.value.info.dtype == self.dtype:
            self._written[target] = new

    def draw(self, steps, count):
        """Add some steps. Return the outputs, and the places of the inputs that the first few update."""
        for _ in range(count):
            self._add_step(steps)
        random = self.random
        updated = [n for n in range(2) if self._written[n] is not self.values[n] and random.random() < 0.7]
        others = [self.values[-1], *random.sample(self.values, random.randint(0, 2))]
        outputs = [self._written[n] for n in updated]
        for value, array in others[bool(updated) and random.random() < 0.3 :]:
            outputs.append(Known(ops.copy(value), array))
        return outputs, updated
