"""A short sample of the whole CPU engine. `.ci/platforms` also runs it on other systems and older packages.

It needs no long double, and nothing of POSIX.
"""

import ctypes
import math
import operator
import pickle
import threading
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from children import python, script
from support import Written, assert_same, sample

import tilewise as tw
from tilewise.engines.cpu import array_evaluators, compiler, launcher
from tilewise.engines.cpu.kernels.code import CpuCode
from tilewise.engines.cpu.runtime import builtins
from tilewise.engines.cpu.target import Target, current_target


@pytest.fixture(autouse=True)
def three_threads():
    tw.set_num_threads(3)
    yield
    tw.set_num_threads(None)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_conversions(dtype):
    x = np.float32(np.random.default_rng(0).standard_normal(5000) * 2.0 ** np.linspace(-26, 6, 5000))
    assert tw.reorder(x, dtype=dtype).tobytes() == x.astype(dtype).tobytes()
    assert_same(tw.reorder(x.astype(dtype), dtype="f32"), x.astype(dtype).astype(np.float32))


def test_moves():
    image = sample((131, 203, 3), np.uint8)
    for view in (image[..., ::-1], image[:, ::-1], image.swapaxes(0, 1), image.transpose(2, 0, 1)):
        assert_same(tw.reorder(view, layout="abc"), view)
    assert_same(tw.reorder(tw.reorder(image % 16, dtype="u4", layout="aBc8b"), dtype="u8"), image % 16)


def test_a_large_result_on_several_threads_and_callers():
    x, found = sample((1801, 1803)), []
    callers = [
        threading.Thread(target=lambda: found.append(tw.binary("add", x.T, x.T[0], layout="ab")))
        for _ in "ab"
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        for caller in callers:
            step(caller)
    assert len(found) == 2 and found[0].flags.owndata
    assert all(np.array_equal(each, x.T + x.T[0]) for each in found)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_functions(dtype):
    x = np.linspace(0.01, 30, 301, dtype=dtype)
    for name in ("exp", "sin", "tanh"):
        exact = [getattr(math, name)(each) for each in x.tolist()]
        np.testing.assert_allclose(tw.eltwise(name, x), exact, 5 * np.finfo(dtype).eps)
    for power in (2.0, -0.5, 1.3):
        np.testing.assert_allclose(
            tw.binary("pow", x, power), x.astype(float) ** dtype(power), 9 * np.finfo(dtype).eps
        )


def test_reductions_have_the_bits_of_a_tree_of_pairs():
    x = np.random.default_rng(0).standard_normal((512, 256), np.float32)
    for axis in (0, 1):
        tree = np.moveaxis(x, axis, 0)
        while len(tree) > 1:
            tree = tree[::2] + tree[1::2]
        assert_same(tw.reduce("sum", x, axis), tree[0])
    assert_same(tw.reduce("argmax", x, 1), x.argmax(1))
    np.testing.assert_allclose(tw.softmax(x), np.exp(x) / np.exp(x).sum(1, keepdims=True), 2e-6)
    codes, scales, _ = tw.quantize_dynamic(x, block=(32,))
    assert_same(codes, np.rint(x / scales.repeat(32, 1)).astype(np.int8))


def test_jit_on_changing_shapes():
    def measure(words, table):
        levels = table[words >> 4 & 15]
        levels[1:] += words[:-1] // 1000
        return np.stack([levels, -levels], -1), int(np.sum(words % 7 == 0))

    fast, table = tw.jit(measure), sample(16)
    for count in (5000, 5000, 5000, 5001, 6007):
        words = np.random.default_rng(count).integers(-(2**31), 2**31, count, np.int32)
        (found, total), (expected, wanted) = fast(words, table), measure(words, table)
        assert_same(found, expected)
        assert total == wanted


def test_a_threads_floating_point_mode_changes_nothing():
    code, target = CpuCode(current_target()), current_target()
    with code.function("flush", "on") as (on,):
        if target.is_arm:
            code.call("void", "llvm.aarch64.set.fpcr", on << 24)
        else:
            code.store(place := code.stack_buffer(4), (on * 0x8040 | 0x1F80).resized("i32"))
            code.declare("declare void @llvm.x86.sse.ldmxcsr(ptr)")
            code.line(f"call void @llvm.x86.sse.ldmxcsr({code.pointer(place)})")
    flush = ctypes.CFUNCTYPE(None, ctypes.c_int64)(compiler.load(Written(code.source()), "flush"))
    tiny = np.arange(1, 100, dtype=np.uint32)
    tw.binary("add", *[tiny.view(np.float32)] * 2)
    flush(1)
    try:
        found, theirs = (
            add(*[tiny.view(np.float32)] * 2) for add in (lambda a, b: tw.binary("add", a, b), operator.add)
        )
    finally:
        flush(0)
    assert_same(found.view(np.uint32), 2 * tiny)
    assert not theirs.any()


def test_another_process_finds_the_kernels_on_disk(tmp_path):
    code = script("""
        import pickle, sys, numpy as np, tilewise as tw
        from tilewise.engines.cpu import compiler
        if sys.argv[2] == "again":
            compiler._compile = None
        print(tw.eltwise("relu", pickle.loads(bytes.fromhex(sys.argv[1])), dtype="s8").numpy().tolist())
    """)
    packed = pickle.dumps(tw.reorder(np.int8([-1, 2]), dtype="s4")).hex()
    for turn in ("first", "again"):
        assert python("-c", code, packed, turn, TILEWISE_CACHE_DIR=tmp_path)[0].strip() == "[0, 2]"


def test_the_interpreters_fma_rounds_once():
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, 600)) * 2.0 ** rng.integers(-400, 400, (2, 600))
    c = -a * b * np.resize([1, 1 + 2**-50, 2.0**-53, 2.0**-250, 2.0**-60, 3], 600)
    exact = [float(Fraction(x) * Fraction(y) + Fraction(z)) for x, y, z in zip(a, b, c, strict=True)]
    with np.errstate(all="ignore"):
        assert array_evaluators._fma(a, b, c).tolist() == exact
        ends = np.array([[1e308, 2, -1e308], [1e308, 1e308, -np.inf], [0, 5, -0.0], [1e-300, 1e-300, 7]]).T
        assert array_evaluators._fma(*ends).tolist() == [1e308, -np.inf, 0, 7]


@pytest.mark.parametrize(
    ("triple", "cpu"), [("arm64-apple-darwin", "apple-m1"), ("x86_64-apple-darwin", "haswell")]
)
def test_the_driver_and_kernels_compile_for_macos(triple, cpu, monkeypatch):
    import llvmlite.binding as llvm

    llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
    x = sample((300, 301), np.float16)
    (kernel,) = tw.fuse(lambda x: tw.softmax(x.T)).compile(x).kernels
    target = Target(triple, cpu, frozenset())
    monkeypatch.setattr(launcher, "current_target", lambda: target)
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu, codemodel="default")
    for source in (builtins._BuiltinsRoutine().source(target), kernel.source()):
        assert machine.emit_object(llvm.parse_assembly(source))[:4] == bytes.fromhex("cffaedfe")
