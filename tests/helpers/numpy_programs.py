"""Random NumPy programs. Each is grown by running it, so NumPy accepts every statement.

Values are small multiples of a quarter, and statements round at most once, so that results can be compared
closely even after a comparison or a cast.
"""

import contextlib
import math
import textwrap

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
_ROUNDING = ["np.sum({a}, {axis})", "np.mean({a}, {axis})", "np.nansum({a}, {axis})"]
_ROUNDING += ["np.tanh({a})", "np.sqrt(abs({a}))"]


def doubled(x, other):
    return x + x


def shifted(x, other, by=1):
    for _ in range(by):
        x = x[1:] - x[:-1]
    return x if x.ndim > other.ndim else -x


def in_place(x, other):
    other[...] = other * other > 4
    return x


class Holder:
    def __init__(self, x, other):
        self.parts = [x, other]

    @property
    def value(self):
        return np.maximum(*self.parts)


HELPERS = {each.__name__: each for each in (doubled, shifted, in_place, Holder)}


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


def _indices(pick, source, extent):
    """An expression for indices into an axis, some of them equal and some negative."""
    return f"({source}.astype(int) % {max(extent, 1)} - {pick([0, 0, 1])})"


def _scan_or_count(pick, a, b, shape):
    """An expression with a scan, a window, a count or a product. No sum in it rounds."""
    axis = pick(range(-len(shape), len(shape)) or [0])
    whole = f"{a}.astype('{pick(TYPES[:9])}')"
    summed = pick([whole, f"np.floor({a} * 1.0).astype(float)"])
    window = f"np.lib.stride_tricks.sliding_window_view({summed}, {pick([2, 3, 9, 11])}, {axis})"
    bins = _indices(pick, f"{a}.ravel()", 9)
    return pick(
        [
            f"np.{pick(['cumsum', 'nancumsum'])}({summed}, {pick([axis, None])})",
            f"{whole}.{pick(['cumsum', 'cumprod'])}({axis}, '{pick(TYPES[:9])}')",
            f"np.{pick(['minimum', 'maximum', 'fmax', 'logical_or'])}.accumulate({a}, {axis})",
            f"np.{pick(_PAIRS)}.outer({a}, {b})",
            f"np.bincount({bins}, {pick(['None', f'{summed}.ravel()'])}, {pick([0, 5, 12])})",
            f"np.histogram({a}, {pick([4, 7, [-3, 0, 2.5]])}, {pick([None, (-4, 6), '(-2, k + 3)'])})[0]",
            f"np.isin({a}, {pick([b, '[1, -2, 7]', '[k, 0.5]'])}, invert={pick([True, False])})",
            f"{window}.{pick(['sum', 'min', 'max'])}(-1)",
            f"np.{pick(['convolve', 'correlate'])}({summed}.ravel(), [1, -2, 3], {pick(['full', 'same'])!r})",
            f"np.einsum('...i,...i->{pick(['...', 'i...'])}', {summed}, {b}.astype(int))",
            f"{summed} @ {b}.astype(int)",
        ]
    )


def _indexed_write(pick, scope, a, b):
    """A statement that writes `a`, or a view of it, at indices that come from `b`."""
    view = pick([a, a, f"{a}.T", f"{a}[::-1]", f"{a}[1:]"])
    shape = np.shape(scope[a])
    shape = {f"{a}.T": shape[::-1], f"{a}[1:]": (shape[0] - 1, *shape[1:]) if shape else ()}.get(view, shape)
    first, last = (_indices(pick, b, shape[axis] if shape else 1) for axis in (0, -1))
    key = pick([first, first, f"(..., {last})", f"({first}, ..., {last})", f"({first}, 0)"])
    sliced = pick([key, key, f"{first}, 1:", f"::-2, ..., {last}"])
    value = pick([b, b, f"{view}[{key}]", pick(_NUMBERS)])
    terms = f"np.floor({value})" if np.result_type(scope[a]) == np.float64 else f"np.greater({value}, 0)"
    return pick(
        [
            f"{view}[{sliced}] = {value}",
            f"{view}[{sliced}] {pick('+*')}= {value}",
            f"np.{pick(['minimum', 'maximum'])}.at({view}, {key}, {value})",
            f"np.{pick(['add', 'subtract'])}.at({view}, {key}, {terms})",
        ]
    )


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
            *[lambda: _scan_or_count(pick, a, b, shape)] * 4,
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
            *[_indexed_write(pick, scope, a, b)] * 4,
        ]
    )


def _line(pick, scope, names, name):
    """An assignment to `name`, or a write."""
    return (
        _write(pick, scope, names) if pick(range(4)) == 0 else f"{name} = {_expression(pick, scope, names)}"
    )


def _compound(pick, scope, names, name):
    """Some lines with control flow, a helper, an exception or a library's function, which assign `name`."""
    a, b = pick(names[::-1]), pick(names)
    first, second = (_line(pick, scope, names, name) for _ in range(2))
    value, write = _expression(pick, scope, names), _write(pick, scope, names)
    test = pick(["k > 2", "k < 0", f"np.sum({a} > 1) % 2", f"np.ndim({b}) > 1 and np.any({b} == 3)"])
    failing = pick(
        ["1 // (k - 3)", f"{a}[99]", f"{a}.reshape(1009)", f"np.take({a}, {b}.astype(int))", f"~{b}"]
    )
    step = f"{name} = {name} {pick('+-')} {pick([b, 'n', f'np.roll({name}, 1)'])}"
    leave = pick(["break", "continue"])
    library = pick(
        ["np.sort({}, None)", "np.argsort({} > 0, kind='stable')", "np.unique({})", "np.array({}.tolist())"]
    )
    return pick(
        [
            f"{name} = {a}\nif {test}:\n    {first}\nelse:\n    {second}",
            f"{name} = {a}\nfor n in range({pick([0, 2, 3, 18])}):\n    {step}\n    {pick([write, 'pass'])}",
            f"{name} = {a}\nfor n in range(3):\n    {first}\n    if {test}:\n        {leave}\n    {step}",
            f"{name}, n = {a}, 0\nwhile n < 3 and np.any({name} > n):\n    {step}\n    n += 1",
            f"{name} = {a}\ntry:\n    {first}\n    {failing}\n    {write}\nexcept Exception:\n    {second}",
            f"{name} = {a}\nwith np.errstate(all='ignore'):\n    {first}\n    {write}",
            f"def helper():\n    return {value}\n{name} = helper()",
            f"{name} = (lambda {a}, *, {b}={b}: {value})({a} + {a})" if a != b else f"{name} = {a}",
            f"{name} = [{value} for _ in range(2)][1]",
            f"{name} = {pick(list(HELPERS))}({value}, {b}){pick(['', '.value'])}",
            f"{name} = {library.format(f'({value})')}",
        ]
    )


def _is_tame(value):
    """Infinities, huge values and NaN have no one integer to be cast to."""
    value = np.asarray(value)
    return (
        value.dtype.kind in "biuf"
        and value.size < 5000
        and value.ndim < 7
        and (value.dtype.kind != "f" or (abs(value.astype(float)) < 2e4).all())
    )


@st.composite
def programs(draw):
    """The source of a function `f(a, b, k)`, and a function from a seed to its arguments.

    It returns values that are exact, then one that is rounded, and then the magnitude of that one's terms.
    """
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
        scope = dict(zip("abk", arguments(seed), strict=True), np=np, **HELPERS)
        with np.errstate(all="ignore"):
            for line in lines:
                exec(line, scope)
        return scope

    lines, names, wanted = [], ["a", "b"], draw(st.integers(2, 9))
    for _ in range(60):
        scope, name = run(lines, 0), f"v{len(lines)}"
        line = pick([_line, _line, _compound])(pick, scope, names, name)
        grown = [*names, *[name] * (name in line)]
        with contextlib.suppress(TypeError, ValueError, IndexError, ArithmeticError, AttributeError):
            scopes = [run([*lines, line], seed) for seed in (0, 1)]
            if all(_is_tame(scope[each]) for scope in scopes for each in grown):
                lines, names = [*lines, line], grown
        if len(lines) == wanted:
            break
    rounding, axis = pick(_ROUNDING), pick([0, -1, None])
    rounded = ", ".join(
        rounding.format(a=a, axis=axis) for a in (names[-1], f"np.abs({names[-1]}, dtype=float)")
    )
    try:
        run([*lines, rounded], 0), run([*lines, rounded], 1)
    except (TypeError, ValueError):
        rounded = "0.0, 0.0"
    body = "\n".join([*lines, f"return ({names[-1]}, {pick(names)}), {rounded}"])
    return f"def f(a, b, k):\n{textwrap.indent(body, '    ')}\n", arguments
