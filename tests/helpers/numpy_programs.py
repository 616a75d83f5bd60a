"""Random NumPy programs. Each is grown by running it, so NumPy accepts every statement.

Values are small multiples of a quarter, and statements round at most once, so that results can be compared
closely even after a comparison or a cast.
"""

import math

import numpy as np
from hypothesis import strategies as st

TYPES = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
TYPES += ["float16", "float32", "float64", "float32", "float64"]
_OPERATORS = ["+", "-", "*", "/", "//", "%", "&", "|", "^", "<<", ">>", "<", "==", ">="]
_PAIRS = ["minimum", "maximum", "fmod", "logical_and", "logical_xor", "fmax", "subtract"]
_SINGLES = ["negative", "abs", "floor", "trunc", "rint", "sign", "square", "invert", "isnan", "logical_not"]
_MODES = ["constant", "constant", "constant", "edge", "wrap", "reflect", "symmetric"]
_NUMBERS = [
    "0",
    "1",
    "2",
    "3",
    "-1",
    "7",
    "200",
    "0.5",
    "-2.25",
    "True",
    "np.float32(1.5)",
    "np.int16(-3)",
    "k",
    "k",
]
_EXACT_REDUCTIONS = ["max", "min", "argmax", "argmin", "any", "all", "count_nonzero", "nanmax", "ptp"]
_ROUNDING = [
    "np.sum({a}, {axis})",
    "np.mean({a}, {axis})",
    "np.nansum({a}, {axis})",
    "np.tanh({a})",
    "np.sqrt(abs({a}))",
]


def array(rng, shape, dtype, layout):
    values = rng.integers(-40, 41, shape) / (4 if dtype[0] == "f" else 1)
    values = np.asarray(
        values > 0 if dtype == "bool" else values.astype(int) if dtype[0] != "f" else values
    ).astype(dtype)
    return (
        np.array(values, order="F")
        if layout == "F"
        else np.flip(np.flip(values).copy())
        if layout == "R" and shape
        else values
    )


def _key(pick, shape):
    items = []
    for extent in shape[: pick(range(len(shape) + 1))] if pick([0, 1]) else shape:
        ends = ["", "", "", "1", "-1", "2", "-3", str(extent // 2)]
        step = pick(["", "", "", "2", "-1", "3", "-2"])
        items.append(
            f"{pick(ends)}:{pick(ends)}:{step}"
            if pick([0, 1, 1]) or not extent
            else str(pick(range(-extent, extent)))
        )
        items += ["None"] * (pick(range(8)) == 7)
    return ", ".join(items or ["..."])


def _factors(pick, size):
    first = pick([n for n in range(1, size + 1) if size % n == 0] or [1])
    second = pick([n for n in range(1, size // first + 1) if size // first % n == 0] or [1])
    return pick([(-1,), (first, -1), (first, second, -1)])


def view_of(pick, a, b, shape):
    """An expression that rearranges `a`, which has this shape."""
    axis = pick(range(-len(shape), len(shape)) or [0])
    return pick(
        [
            lambda: f"{a}[{_key(pick, shape)}]",
            lambda: f"{a}[{_key(pick, shape)}]",
            lambda: pick([f"{a}.T", f"np.moveaxis({a}, {axis}, 0)", f"np.flip({a}, {axis})", f"{a}.copy()"]),
            lambda: f"{a}.reshape({_factors(pick, math.prod(shape))})",
            lambda: f"np.{pick(['roll', 'repeat'])}({a}, {pick([1, 2, 5])}, {axis})",
            lambda: f"np.tile({a}, {pick([2, (2, 1), (1, 3)])})",
            lambda: f"np.pad({a}, {pick([1, (0, 2), (3, 1)])}, {pick(_MODES)!r})",
            lambda: f"np.{pick(['stack', 'concatenate'])}([{a}, {pick([a, b])}, {a} + {a}], {axis})",
            lambda: f"np.broadcast_to({a}, {(2, *shape)})",
        ]
    )()


def _expression(pick, scope, names):
    a, b = pick(names[::-1]), pick(names)
    shape = np.shape(scope[a])
    axis, number = pick(range(-len(shape), len(shape)) or [0]), pick(_NUMBERS)
    other = pick([b, b, number])
    return pick(
        [
            lambda: f"{a} {pick(_OPERATORS)} {other}",
            lambda: f"{other} {pick(_OPERATORS)} {a}",
            lambda: f"np.{pick(_PAIRS)}({a}, {other})",
            lambda: f"np.{pick(_SINGLES)}({a})",
            lambda: f"np.where({b} > 1, {a}, {other})",
            lambda: f"np.clip({a}, {number}, 9)",
            lambda: f"{a}.astype('{pick(TYPES)}')",
            *[lambda: view_of(pick, a, b, shape)] * 9,
            lambda: f"np.take({a}, {b}.astype(int) % {shape[axis] if shape else 1} - {pick([0, 1])}, {axis})",
            lambda: (
                f"np.{pick(_EXACT_REDUCTIONS)}({a}, {pick([axis, None])}, keepdims={pick([True, False])})"
            ),
            lambda: f"{a}.astype('{pick(TYPES[:9])}').{pick(['sum', 'prod'])}({pick([axis, None])})",
            lambda: f"np.diff({a}, axis={axis})",
        ]
    )()


def _write(pick, scope, names):
    a, b = pick(names[::-1]), pick(names)
    key, other = _key(pick, np.shape(scope[a])), pick([b, pick(_NUMBERS)])
    return pick(
        [
            f"{a}[{key}] = {other}",
            f"{a}[{key}] {pick('+-*')}= {other}",
            f"{a}[1:] = {a}[:-1]",
            f"{a} {pick(['+', '*', '^', '//'])}= {other}",
            f"{a}[{a} > 2] = {pick(_NUMBERS)}",
            f"{a}[{b} < 1] += {a}[{b} < 1]",
            f"np.maximum({a}, {other}, out={a})",
        ]
    )


def _is_tame(value):
    """Infinities, huge values and NaN have no one integer to be cast to."""
    value = np.asarray(value)
    return (
        value.size < 5000
        and value.ndim < 7
        and (value.dtype.kind != "f" or (abs(value.astype(float)) < 2e4).all())
    )


@st.composite
def programs(draw):
    """The source of a function `f(a, b, k)`, and a function from a seed to its arguments."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))

    def pick(choices):
        return choices[rng.integers(len(choices))]

    shape = tuple(pick([1, 2, 3, 4, 6, 7, 12, 37] if n < 2 else [2, 3]) for n in range(pick([1, 2, 2, 3])))
    forms = [(own, pick(TYPES), pick("CCFR")) for own in (shape, pick([shape, shape, shape[1:], shape[-1:]]))]
    numbers = pick([(2, 3), (0.25, -1.5)])

    def arguments(seed):
        values = np.random.default_rng(seed)
        return *(array(values, *form) for form in forms), numbers[seed % 2]

    def run(lines, seed):
        scope = dict(zip("abk", arguments(seed), strict=True), np=np)
        with np.errstate(all="ignore"):
            for line in lines:
                exec(line, scope)
        return scope

    lines, names, wanted = [], ["a", "b"], draw(st.integers(2, 9))
    for _ in range(60):
        scope, name, last = run(lines, 0), f"v{len(lines)}", len(lines) + 1 == wanted
        if last and pick([0, 1]):
            line = f"{name} = " + pick(_ROUNDING).format(a=names[-1], axis=pick([0, -1, None]))
        else:
            line = (
                _write(pick, scope, names)
                if pick(range(4)) == 0
                else f"{name} = {_expression(pick, scope, names)}"
            )
        grown = [*names, *[name] * line.startswith(f"{name} =")]
        try:
            if all(
                _is_tame(each[n]) for each in (run([*lines, line], seed) for seed in (0, 1)) for n in grown
            ):
                lines, names = [*lines, line], grown
        except (TypeError, ValueError, IndexError, OverflowError, AttributeError):
            pass
        if len(lines) == wanted:
            break
    returned = ", ".join(dict.fromkeys([names[-1], pick(names)]))
    return "\n    ".join(["def f(a, b, k):", *lines, f"return {returned}"]), arguments
