"""A repeated call takes a shortcut, and must behave exactly like the first."""

import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from conftest import need
from support import Sevens, assert_same, count_calls, registered, sample

import tilewise as tw
from tilewise.engines.calls.arguments import Arguments

CPU = tw.engine("cpu")


def plus(a, b):
    return a + b


def warm(function, *args, **options):
    """Repeat a call until it takes the shortcut, which never inspects its operands the general way."""
    for _ in range(3):
        function(*args, **options)
    with mock.patch.object(Arguments, "__init__", side_effect=AssertionError("it took the general path")):
        function(*args, **options)


@pytest.fixture(params=["function", "fused"])
def add(request):
    if request.param == "fused":
        return tw.fuse(plus)
    return lambda *args, **options: tw.binary("add", *args, **options)


@pytest.mark.parametrize(
    "change",
    [np.transpose, np.flipud, lambda x: x.astype(np.int32), lambda x: x[0], lambda x: x[:1], lambda x: 2.5],
)
def test_a_changed_operand_is_noticed(add, change):
    x, out = sample((8, 8)), np.empty((8, 8), np.float32)
    warm(add, x, x, out=out)
    assert add(x, change(x), out=out) is out
    np.testing.assert_array_equal(out, x + change(x))


def test_changed_options_are_noticed(add):
    x = sample((8, 8))
    warm(add, x, x)
    assert_same(add(x, x, dtype="f16"), (x + x).astype(np.float16))
    assert add(x, x, layout="ba").flags.f_contiguous
    out = np.zeros_like(x)
    assert add(x, x, out=out) is out
    assert add(x, x) is not out


def test_a_number_may_change_its_class(add):
    x = sample(8, np.int64)
    for number in (1, 2, 70_000, -(2**40), 3, True, np.int8(4)):
        for _ in range(2):
            assert_same(add(x, number), x + number)
    assert add(x, 0.5).dtype.kind == "f"
    warm(add, x, 1)
    with pytest.raises(tw.InvalidArguments, match="64 bits"):
        add(x, 2**64)


def test_an_output_that_became_read_only_is_refused(add):
    x, out = sample(8), np.empty(8, np.float32)
    warm(add, x, x, out=out)
    out.flags.writeable = False
    with pytest.raises(tw.InvalidArguments, match=r"out: .*read-only"):
        add(x, 2 * x, out=out)
    assert_same(out, x + x)


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("shift", [-200, -199, -1, 0, 1, 199, 200])
def test_a_new_overlap_is_noticed(add, shift, step):
    x = sample(600)
    src, out = x[200:400][::step], x[200 + shift : 400 + shift]
    warm(add, src, 1.0, out=np.empty_like(out))
    expected = src + 1
    assert_same(add(src, 1.0, out=out), expected)


def test_operands_are_not_kept_alive(add):
    x, out = sample(11), np.empty(11, np.float32)
    warm(add, x, x, out=out)
    references = weakref.ref(x), weakref.ref(out)
    del x, out
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_threads_with_different_signatures(add):
    def work(dtype):
        x = sample(16, dtype)
        return all(np.array_equal(add(x, n % 9), x + n % 9) for n in range(300))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, [np.float32, np.int32, np.float64, np.int16]))


def test_a_used_function_pickles():
    fused, x = tw.fuse(plus), sample(8)
    warm(fused, x, x)
    assert_same(pickle.loads(pickle.dumps(fused))(x, x), x + x)


def test_a_registration_takes_effect_at_once():
    x = sample(8)
    warm(tw.binary, "add", x, x)
    with registered(CPU, "elementwise", Sevens()):
        assert (tw.binary("add", x, x) == 7).all()
    assert_same(tw.binary("add", x, x), x + x)


def test_the_shortcut_returns_after_a_registration(add):
    x = sample(8)
    warm(add, x, x)
    before = count_calls(lambda: add(x, x))
    with registered(CPU, "elementwise", Sevens()):
        pass
    warm(add, x, x)
    assert count_calls(lambda: add(x, x)) == before


def test_an_error_in_a_repeated_call_names_the_function():
    def run(src, limit, dst, stream):
        if limit < 0:
            raise tw.InvalidArguments("the limit is negative")

    kernel = tw.CustomKernel("limit", lambda src: src, run)

    @tw.fuse
    def limited(x, limit):
        return kernel(x, limit)

    warm(limited, sample(8), 1.0)
    with pytest.raises(tw.InvalidArguments, match=r"^limited: the limit"):
        limited(sample(8), -1.0)


@pytest.mark.parametrize("kind", [float, int, np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", ["relu", "elu"])
@pytest.mark.parametrize("fused", [False, True])
def test_a_later_negative_alpha_is_refused_from_dst(fused, name, kind):
    def gradient(y, alpha):
        return tw.eltwise_backward(name, y, dst=y, alpha=alpha)

    call, y = tw.fuse(gradient) if fused else gradient, sample(8)
    for _ in range(3):
        assert_same(call(y, kind(2)), gradient(y, 2.0))
    with pytest.raises(tw.InvalidArguments, match="negative alpha"):
        call(y, kind(-1))


def test_a_graph_checks_each_alpha_even_after_pickling():
    graph, y = tw.Graph(), sample(8)
    value = graph.input(tw.MemoryDesc(y.shape, "f32"))
    graph.output(graph.add(tw.eltwise_backward, "relu", value, dst=value, alpha=graph.scalar()))
    compiled = pickle.loads(pickle.dumps(graph.compile()))
    assert_same(compiled.execute(y, 0.5), np.where(y > 0, y, y / 2))
    with pytest.raises(tw.InvalidArguments, match="negative alpha"):
        compiled.execute(y, -0.5)


def test_jax_never_narrows_a_repeated_result():
    jax = need("jax")
    x = jax.numpy.ones(3)
    with jax.enable_x64(True):
        assert tw.reorder(x, dtype="f64").dtype == np.float64
    with pytest.raises(tw.InvalidArguments, match="jax_enable_x64"):
        tw.reorder(x, dtype="f64")


def test_a_call_that_is_known_by_its_outline_notices_every_change():
    def add(a, b, out):
        expected = np.add(a, b).astype(out.dtype)
        assert tw.binary("add", a, b, out=out) is out
        np.testing.assert_array_equal(out, expected)

    whole = np.arange(80, dtype=np.float32)
    a, b, out = whole[:16], whole[20:36], whole[40:56]
    for _ in range(4):
        add(a, b, out), add(a, b, a), add(a, 2.0, out)
    add(a, b, whole[1:17]), add(whole[3:19], b, a), add(a, whole[21:53:2], out), add(a[::-1], b, out)
    add(a, b.view(np.int32) >> 24, out), add(a, b[:1], out), add(a, 3.0, out), add(a[:9], b[:9], out[:9])
    with pytest.raises(tw.InvalidArguments, match="masked"):
        tw.binary("add", a, np.ma.array(b), out=out)
    out.flags.writeable = False
    with pytest.raises(tw.InvalidArguments, match="read-only"):
        tw.binary("add", a, b, out=out)
