"""Arithmetic is exact on integers and correctly rounded on floats, in the types that the rules give."""

import itertools

import numpy as np
import oracle
import pytest
from conftest import need
from harness import (
    assert_same,
    budget,
    get,
    put,
    sample,
)
from values import (
    SPECIALS,
    WHOLE,
    all_pairs,
    check,
    edges,
    interpreter,
    random_codes,
)

import tilewise as tw

BINARY = [*oracle.ARITHMETIC, *oracle.COMPARISONS]


def check_integer_binary(choose, name, left, right, target, overflow):
    a, b = all_pairs(edges(left), edges(right))
    wrap = overflow == "wrap" and target != "bool"
    exact = oracle.binary(name, a, b, wrap=wrap)
    descs = (tw.MemoryDesc(a.shape, dtype) for dtype in (left, right, target))
    pd = choose(tw.Binary(name, *descs, overflow=overflow))
    check(pd, [(a, left), (b, right)], (oracle.wrapped if wrap else oracle.convert)(exact, target))


@pytest.mark.parametrize("name", BINARY)
def test_integer_binary_is_exact_for_every_pair_of_types(name):
    rng = np.random.default_rng(BINARY.index(name))
    for left, right in itertools.product(WHOLE, WHOLE):
        if name == "pow" and oracle.bits_of(right) > 16 and rng.random() < 0.8:  # long to interpret
            continue
        target = rng.choice([left, right, "s64", "u64", rng.choice(WHOLE)])
        check_integer_binary(interpreter, name, left, right, str(target), rng.choice(["saturate", "wrap"]))


@pytest.mark.parametrize("name", BINARY)
def test_integer_binary_is_exact_in_kernels(engine, name):
    rng = np.random.default_rng(BINARY.index(name))
    cases = [("u64", "s64", "s64", "saturate"), ("s32", "s32", "s32", "saturate"), ("u8", "s8", "u8", "wrap")]
    if engine.kind != "cpu":
        cases = cases[: 2 if name == "div" else name in ("add", "mul", "pow", "lt")]
    for _ in range(budget(engine, 2, 1) - 1):
        cases.append((*rng.choice(WHOLE, 3).tolist(), rng.choice(["saturate", "wrap"])))
    for case in cases:
        check_integer_binary(engine.primitive_desc, name, *case)


def test_python_integers_are_exact_operands(engine):
    cases = itertools.product(["u8", "s4", "s64", "u64"], ["add", "mul", "lt"], [-1, 300, 2**31, 2**64 - 1])
    for dtype, name, number in sample(engine, list(cases), 8, 2):
        result = tw.binary(name, put(engine, edges(dtype), dtype), number)
        assert result.dtype == ("bool" if name == "lt" else dtype)
        expected = oracle.convert(oracle.binary(name, edges(dtype), oracle.number(number)), result.dtype)
        assert_same(get(result), expected, f"{dtype} {name} {number}")


def test_exact_functions_of_integers_are_exact(engine):
    functions = [("relu", ()), ("abs", ()), ("square", ()), ("round", ())]
    functions += [("clip", (-(2**31) - 1, 2**53 + 1)), ("clip", (-5, 0))]
    cases = list(itertools.product(functions, WHOLE, ["s64", "u64", "s32", "u8", "bool"]))
    compiled = sample(engine, cases, 10, 3)
    for case in cases if engine.kind == "cpu" else compiled:
        (name, given), source, target = case
        values = edges(source)
        op = tw.Eltwise(name, *(tw.MemoryDesc(values.shape, dtype) for dtype in (source, target)), *given)
        pd = engine.primitive_desc(op) if case in compiled else interpreter(op)
        check(
            pd, [(values, source)], oracle.convert(oracle.eltwise(name, values, given, "f32", True), target)
        )


def test_only_the_total_of_an_integer_sum_saturates(engine):
    cases = [
        (("s64", "s64", "s64"), None, "s64"),
        (("u64", "s64", "u64"), (2**63 - 1, -(2**63), -(2**63 - 1)), "u64"),
        (("s8", "u8", "s8"), None, "u64"),
        (("u8", "u8", "u8"), (1, 1, -1), "u8"),
        (("s32", "u32", "s32"), (2**31 - 1, 3, -(2**40)), "s32"),
        (("u64", "u64", "s4"), (1, -1, 1), "s8"),
    ]
    for types, scales, target in cases[: budget(engine, 6, 2)]:
        few = [[*values[:3], *values[3:-3:7], *values[-3:]] for values in map(edges, types)]
        columns = np.array(list(itertools.product(*few)), object).T
        *srcs, dst = (tw.MemoryDesc(columns[0].shape, dtype) for dtype in (*types, target))
        exact = oracle.weighted_sum(columns, scales or [1] * 3, "f32", True)
        pd = engine.primitive_desc(tw.Sum(srcs, scales, dst))
        check(pd, list(zip(columns, types, strict=True)), oracle.convert(exact, target))


@pytest.mark.parametrize("real", ["f32", "f64"])
def test_floating_binary_is_correctly_rounded(engine, real):
    values = np.concatenate([edges(real)[::7], SPECIALS, oracle.decode(random_codes(real, 100), real)])
    a, b = all_pairs(values, values)
    names = [
        "div",
        "min",
        "max",
        "prelu",
        "ne",
        "add",
        "sub",
        "mul",
        "squared_diff",
        "eq",
        "lt",
        "le",
        "gt",
        "ge",
    ]
    for name in names[: budget(engine, len(names), 5 if real == "f32" else 1)]:
        found = get(tw.binary(name, put(engine, a, real), put(engine, b, real)))
        signed = name not in ("min", "max", "prelu")
        assert_same(found, oracle.binary(name, a, b, real), name, signed, a=a, b=b)


def test_arithmetic_is_in_f32_unless_something_is_f64(engine):
    one, tiny = put(engine, [1.0], "f32"), put(engine, [2.0**-30], "f32")
    assert get(tw.binary("add", one, tiny, dtype="f64")) == 1 + 2.0**-30
    assert get(tw.sum([one, tiny, one], [1, 1, -1])) == 0
    assert get(tw.sum([put(engine, [1.0], "f64"), tiny, one], [1, 1, -1], dtype="f32")) == 2.0**-30
    large, small = put(engine, [256.0], "bf16"), put(engine, [1.0], "bf16")
    assert get(tw.sum([large, small, small])) == 258  # in bf16, each 1 would be lost


def test_result_types_follow_pytorch():
    torch = need("torch")
    names = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
    tensors = [torch.ones(shape, dtype=getattr(torch, name)) for name in names for shape in ((2,), ())]
    for a, b in itertools.product(tensors, [*tensors, True, 3, 2.5]):
        terms = [tw.MemoryDesc(x.shape, x.dtype) if torch.is_tensor(x) else x for x in (a, b)]
        assert tw.Binary("mul", *terms).dst.dtype == tw.MemoryDesc((), torch.result_type(a, b)).dtype, terms
        assert tw.Binary("lt", *terms).dst.dtype == "bool"
