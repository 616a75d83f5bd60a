"""Programs of complex numbers under `tw.jit` give NumPy's answer, in few kernels."""

import numpy as np
import pytest
from same import assert_alike, assert_as_numpy, defined, largest
from support import sample

import tilewise as tw
from benchmarks.workloads.programs import PROGRAMS
from tilewise.jit.regions.region import _RegionGraph
from tilewise.memory.desc import desc_from_byte_strides
from tilewise.memory.dtypes import array_type
from tilewise.primitives.planning import planner

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def complex_sample(shape, dtype=np.complex64, seed=0):
    return (sample(shape, float, seed) + 1j * sample(shape, float, seed + 100) + 0.5).astype(dtype)


def operands(shape=(6, 35), dtype=np.complex64):
    return complex_sample(shape, dtype), complex_sample(shape, dtype, 1), sample(shape, seed=2)


def jitted(body):
    return tw.jit(defined(f"def f(a, b, x, k=0.5 - 2j):\n    {body}\n"))


def strides_of(arrays):
    return [x.strides for x in (arrays if type(arrays) is tuple else [arrays]) if type(x) is np.ndarray]


IN_ONE_REGION = [
    "return a * b - k / a, -a.conj(), np.square(b) + np.reciprocal(a), +a",
    "return x[0] + 1j * x[:, :1], x - a[0], np.complex128(k) * x, complex(k.imag, 2) + x.astype(np.int8)",
    "return x.astype(complex), a.astype('D') * b, (a * 2).astype('F'), (a - b).astype(bool)",
    "return np.where(x > 0, a, k), np.where(x > 0, x, 1j), a == b, a != a.real, x == k",
    "return np.angle(a * b, deg=True), np.angle(x), abs(a), np.isclose(abs(b), 3)",
    "return (a * b).real, np.imag(a + b)[1:].T, a.real * b.imag",
    "w = a * b; r = w.imag; w += 1j; r *= 2; w.real[1:] = x[1:]; return w, r",
    "w = np.empty(x.shape, complex); w.real = x; w.imag = x * 2; return w * 2",
    "w = np.zeros_like(a); w[1:, ::2] = b[1:, ::2] * 2; w.T[2:30] += k; return w, np.ones_like(x, 'F') * k",
    "return np.full(x.shape, k) * x, np.full_like(a, 2j) + b, np.zeros_like(a, 'f') + x",
    "a *= b; a += 1",
    "a[1:-1] = a[2:] * a[:-2]",
    "a.T[::-2, None] -= b.T[::2, None] * k",
    "a.imag *= x; a.real += a.imag",
    "a.real, a.imag = a.imag * 1, a.real * 1",
    "a[:] = x * 2; b[..., 2:] = k",
    "np.multiply(a, b, out=b); np.abs(b, out=x); a **= 2",
    "w = a * 1; m = x > 0; w[m] = w[m] ** 2 + b[m]; w[x < -9] = k; return w",
    "m = x > 0; a[m] = a[m] * b[m] + 1",
    "return (a.T * 2 + b.T), (a * b).reshape(-1, 7)[::-1] + 1, (a + b).T.copy()",
    "return np.concatenate([a * 2, x]), np.stack([a, b], -1) * 2, np.roll(a * b, 3, 1), np.diff(a)",
    "return np.tile(a, 2) * 2, np.repeat(a + 1, 2, 0), a[0][x.astype(int)] * 2, np.outer(a[0], b[1])",
    "return np.polyval([1, k, 3], a), np.trapezoid(a * b)",
    "return (a * b.conj()).sum(), (a * b).mean(), a.sum(0), b.mean(1, keepdims=True), a.sum(dtype='D')",
    "return a - a.mean(), a.var(), b.std(1, ddof=1), (a * b).sum().real, abs(a.sum()), a.sum() ** 2",
    "return (a * b)[x > 0].sum(), (a * b)[x > 0].mean()",
]


@pytest.mark.parametrize("body", IN_ONE_REGION)
def test_kernels_give_numpys_answer(body, forced, regions):
    compiled = jitted(body)
    found = assert_as_numpy(compiled, *operands(), scale=largest)
    assert len(regions) == 1, compiled.explain(*operands())
    assert strides_of(found) == strides_of(compiled.__wrapped__(*operands()))


LEFT_TO_NUMPY = [
    "w = a * b; return w < a, np.maximum(w, a), w.max(), w.prod(), np.sin(w / 99), np.sign(w), w.round(1)",
    "w = a * b; return np.nan_to_num(w), np.isclose(w, a), np.linalg.norm(w), w[0] @ a[0], np.clip(w, 0, 1)",
    "w = a * b; return w[x > 0].var(), w[x > 0].max(), np.nanvar(w), np.where(w, 1, 0), w.any()",
    "return (a * b).view('d') + 1, (x * 2).astype('d').view('F') * 2, (x * 2).imag",
    "return k * x.astype(float).sum(), k == x.astype(float).sum()",
    "return a.astype(np.clongdouble) * 2, (a * 2).astype('>c8') * 2",
]


@pytest.mark.parametrize("body", LEFT_TO_NUMPY)
def test_what_has_no_rule_is_still_right(body, forced):
    assert_as_numpy(jitted(body), *operands((2, 4)), scale=largest)


@pytest.mark.parametrize(
    "body",
    [
        "return (a * b).astype('f')",
        "x[:] = a * b",
        "x *= 2; x[:] = np.complex64(k)",
        "(a * b).sum(dtype='f')",
    ],
)
def test_dropping_the_imaginary_part_warns_once(body, forced):
    with pytest.warns(np.exceptions.ComplexWarning) as caught:
        jitted(body)(*operands())
    assert len(caught) == 1


@pytest.mark.parametrize(
    "body", ["x += a * b", "x *= 2; x[:] = k", "return (a * b) // 2", "(x * 2).imag = 1"]
)
def test_errors_are_numpys(body, forced):
    with pytest.raises(TypeError):
        jitted(body)(*operands())


def unaligned(array):
    result = np.ndarray(array.shape, array.dtype, np.zeros(array.nbytes + 1, np.uint8), 1)
    result[...] = array
    return result


HELD_AS = {
    "reversed": lambda z: z[::-1, ::-3],
    "column-major": np.asfortranarray,
    "unaligned": unaligned,
    "broadcast": lambda z: np.broadcast_to(z[:1], z.shape),
    "swapped": lambda z: z.astype(z.dtype.newbyteorder()),
    "empty": lambda z: z[:0],
    "one column": lambda z: z[:, :1],
    "rank 0": lambda z: z[1, 1, ...],
}


@pytest.mark.parametrize("name", HELD_AS)
def test_arrays_as_users_hold_them(name, forced):
    compiled = jitted("w = a * k + x; b *= w; return w, w.imag * a.real")
    outcomes = []
    for function in (compiled, compiled.__wrapped__):
        a, b, x = map(HELD_AS[name], operands((70, 70), np.complex128))
        b = b if b.flags.writeable else b.copy()
        outcomes.append((*function(a, b, x), b))
    assert_alike(*outcomes, 0)
    assert [np.asarray(x).flags.f_contiguous for x in outcomes[0]] == [
        np.asarray(x).flags.f_contiguous for x in outcomes[1]
    ]


def test_an_array_that_overlaps_a_part_of_another_sees_its_writes(forced):
    compiled = jitted("a *= b; return x * 2 + 1")
    outcomes = []
    for function in (compiled, compiled.__wrapped__):
        a, b, _ = operands()
        outcomes.append((function(a, b, a.imag), a))
    assert_alike(*outcomes, 0)


def test_complex_numbers_may_change_without_a_new_region(forced, regions):
    compiled = jitted("return a * k + b")
    for k in (1j, 2 - 3j, complex(0, np.inf)):
        assert_as_numpy(compiled, *operands(), k)
    assert len(regions) == 3
    assert_as_numpy(compiled, *operands(), np.complex128(2j))


@pytest.fixture
def stages(monkeypatch):
    """The stages of each region that runs, as the planner gives them for its operands."""
    noted, run = [], _RegionGraph.run

    def spec_of(value):
        return desc_from_byte_strides(value.shape, array_type(value.dtype), value.strides)

    def note(graph, arrays, outs):
        runnable, passed = graph.runnable, dict(zip(graph.runnable.passed_inputs, arrays, strict=True))
        inputs = runnable.flow.inputs.items()
        flow = runnable.infer(
            [spec_of(passed[n]) if type(passed.get(n)) is np.ndarray else x for n, x in inputs]
        )
        descs = runnable.output_descs(flow, list(map(spec_of, outs)))
        outputs = [(node, desc) for (node, _), desc in zip(runnable.outputs, descs, strict=True)]
        noted.extend(planner.plan(flow, outputs, updates=runnable.updates).stages)
        return run(graph, arrays, outs)

    monkeypatch.setattr(_RegionGraph, "run", note)
    return noted


def boxes_in(stages):
    return sum(str(stage).count(" over args ") for stage in stages)


@pytest.mark.parametrize(
    "body",
    [
        "return 10 * np.log10(np.abs(a) ** 2)",
        "return a * a + b",
        "return a * np.exp(1j * x)",
        "return np.sqrt(a / b)",
        "a.real = x * 2 + 1",
    ],
)
def test_a_formula_is_one_kernel_of_one_box(body, stages):
    assert_as_numpy(jitted(body), *operands(100_003), scale=largest)
    assert len(stages) == boxes_in(stages) == 1


def test_both_parts_of_a_sum_come_from_one_kernel(forced, stages):
    assert_as_numpy(jitted("return (a * b.conj()).sum()"), *operands(5000))
    assert len(stages) == boxes_in(stages) == 1


def test_a_write_to_a_slice_leaves_the_rest_alone(forced, stages):
    assert_as_numpy(jitted("a[5000:-7] = b[5000:-7] * k"), *operands(10_000))
    assert len(stages) == boxes_in(stages) == 1


@pytest.mark.parametrize(
    ("body", "size", "pays"),
    [
        ("return a * b", 300_000, False),
        ("a += b", 300_000, False),
        ("return a.conj()", 300_000, False),
        ("return a * b + a", 2000, False),
        ("return np.exp(a)", 10_000, True),
        ("return a / b", 100_000, True),
    ],
)
def test_kernels_run_where_they_pay(body, size, pays, regions):
    jitted(body)(*operands(size))
    assert bool(regions) == pays


def test_an_escape_time_fractal_runs_as_kernels(stages):
    axes = np.linspace(-2.01, 0.7, 500), np.linspace(-1.21, 1.2, 400)
    assert_as_numpy(tw.jit(PROGRAMS["mandelbrot"].function), *axes, 20)
    assert all(sum(step in stage.name for stage in stages) >= 20 for step in ("complex_mul", "hypot"))


def test_a_spectrum_goes_to_decibels_in_kernels(stages):
    program = PROGRAMS["spectrogram"]
    args = program.make(np.random.default_rng(0), "cache")
    assert_as_numpy(tw.jit(program.function), *args, slack=4096, scale=largest)  # A quiet bin cancels.
    assert any("hypot" in stage.name for stage in stages)
