"""`python -m tilewise bench`: one problem, checked and timed on every implementation."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ..engines.engine import Engine, PrimitiveDesc, answers
from ..engines.factories import engine as engine_for
from ..functions.calling import destination
from ..functions.elementwise import reorder
from ..memory.desc import MemoryDesc
from ..memory.errors import InvalidArguments, Unimplemented
from ..memory.storage import Memory
from ..primitives.descriptors.operation import Operation
from ..primitives.descriptors.operations import (
    Binary,
    Concat,
    Eltwise,
    Normalization,
    Reduction,
    Reorder,
    Select,
    Softmax,
    Sum,
)
from ..primitives.scalar.functions.catalogue import BINARY, unary_name
from ..primitives.scalar.reductions import REDUCTIONS, reduction_name

_SECONDS = 0.1  # spent timing each implementation


class TensorOption(NamedTuple):
    """What the command line says of a tensor."""

    dtype: str | None = None
    layout: str | None = None
    shape: tuple[int, ...] | None = None


def engine_named(text: str) -> Engine:
    kind, _, index = text.partition(":")
    if index and not index.isdecimal():
        raise InvalidArguments(f"{text!r} is not an engine such as cpu or cuda:1")
    return engine_for(kind, int(index or 0))


def operation(
    name: str,
    shape: tuple[int, ...],
    srcs: Sequence[TensorOption],
    dst: TensorOption,
    options: dict[str, Any],
) -> Operation:
    """Sources that are left out repeat the last one. With one source, "pow" is the eltwise function."""
    forms: dict[str, tuple[Callable[..., Operation], int, tuple[str, ...]]] = {
        **{function: (functools.partial(Binary, function), 2, ()) for function in BINARY},
        "reorder": (Reorder, 1, ()),
        "concat": (lambda *descs, **more: Concat(descs, **more), len(srcs) or 2, ("axis",)),
        "sum": (lambda *descs, **more: Sum(descs, **more), len(options["scales"] or srcs) or 2, ("scales",)),
        "select": (Select, 3, ()),
        "softmax": (Softmax, 1, ("axis",)),
        "log_softmax": (functools.partial(Softmax, log=True), 1, ("axis",)),
        **{
            norm: (functools.partial(Normalization, norm), min(max(len(srcs), 1), 3), ("axis",))
            for norm in ("layer_norm", "rms_norm")
        },
        **{
            f"reduce_{each}": (functools.partial(Reduction, each), 1, ("axis", "block"))
            for each in REDUCTIONS
        },
    }
    if name.startswith("reduce_"):
        reduction_name(name.removeprefix("reduce_"))
    if name not in forms or (name == "pow" and len(srcs) < 2):
        try:
            forms[name] = functools.partial(Eltwise, unary_name(name)), 1, ("alpha", "beta")
        except InvalidArguments as error:
            raise InvalidArguments(f"{error}; the other operations are {' '.join(forms)}") from None
    make, count, known = forms[name]
    given = {option: value for option, value in options.items() if value is not None}
    if unknown := [option for option in given if option not in known]:
        raise InvalidArguments(f"{name} takes no --{unknown[0]}")
    if len(srcs) > count:
        raise InvalidArguments(f"{name} takes {count} --src, not {len(srcs)}")
    srcs = [*srcs, *[srcs[-1] if srcs else TensorOption()] * count][:count]
    descs = [MemoryDesc(src.shape or shape, src.dtype or "f32", src.layout) for src in srcs]
    op = make(*descs, dst=destination(dst.dtype, dst.layout), **given)
    if dst.shape not in (None, op.dst.shape):
        raise InvalidArguments(f"--dst has shape {dst.shape}, but the result has {op.dst.shape}")
    return op


def _random(desc: MemoryDesc, seed: int) -> Memory:
    memory, values = engine_for().create_memory(desc), np.random.default_rng(seed)
    normal = values.standard_normal(desc.shape, np.float32)
    reorder(normal > 0 if desc.dtype == "bool" else normal * (2 if desc.dtype.is_float else 8), out=memory)
    return memory


def _copy(memory: Memory, engine: Engine) -> Memory:
    copy: Memory = reorder(memory, out=engine.create_memory(memory.desc))
    engine.stream.synchronize()
    return copy


def _mismatches(op: Operation, found: Memory, expected: Memory) -> int:
    """A move must be exact. Floating arithmetic may be off by its error bound and a step of the result."""
    dtype = op.dst.dtype
    if (
        isinstance(op, Reorder | Concat | Select)
        or dtype == "bool"
        or getattr(op, "name", "").startswith("arg")
    ):
        rtol = atol = 0.0
    elif dtype.is_float:
        limits = ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]
        rtol, atol = float(limits.eps) + 2e-6, float(limits.smallest_subnormal) + 2e-6
    else:
        rounds = isinstance(op, Eltwise | Sum | Softmax | Normalization)
        rtol, atol = 0.0, float(rounds or any(desc.dtype.is_float for desc in op.inputs))
    a, b = (reorder(memory, dtype="f64").numpy() for memory in (found, expected))
    return int(np.count_nonzero(~np.isclose(a, b, rtol, atol, equal_nan=True)))


def _seconds(run: Callable[[], None], engine: Engine) -> float:
    """The best time of a call, over batches that grow until the wait for the device is negligible."""
    best, spent, calls = float("inf"), 0.0, 1
    while spent < _SECONDS:
        started = time.perf_counter()
        for _ in range(calls):
            run()
        engine.stream.synchronize()
        elapsed = time.perf_counter() - started
        best, spent = min(best, elapsed / calls), spent + elapsed
        calls *= 2 if elapsed < _SECONDS / 10 else 1
    return best


def report(op: Operation, engine: Engine) -> bool:
    """Print a line for each implementation, and say whether all that accept were right."""
    print(f"{op!r}\non {engine!r}, {engine.name}\n", flush=True)
    host = engine_for()
    sources = [_random(desc, seed) for seed, desc in enumerate(op.inputs)]
    expected = host.create_memory(op.dst)
    *_, reference = host.primitive_descs(op)
    reference.create().execute(*sources, dst=expected)
    inputs = [_copy(source, engine) for source in sources]
    poison = host.create_memory(op.dst, ~np.frombuffer(expected.tobytes(), np.uint8))
    nbytes = sum(desc.nbytes for desc in (*op.inputs, op.dst))

    verdicts = []
    for entry, reason in answers(op, engine):
        print(f"{entry.name:<22}", end="", flush=True)
        if reason is not None:
            print(f"declines: {reason}")
            continue
        dst = _copy(poison, engine)
        run = PrimitiveDesc(op, engine, entry).create().bind(*inputs, dst=dst)
        run()
        wrong = _mismatches(op, _copy(dst, host), expected)
        verdicts.append(not wrong)
        if wrong:
            print(f"WRONG in {wrong} elements")
        else:
            seconds = _seconds(run, engine)
            print(f"correct {seconds * 1e6:>14,.1f} us {nbytes / seconds / 1e9:>10.2f} GB/s")
    if not verdicts:
        raise Unimplemented(f"no implementation of {engine!r} accepts this problem")
    return all(verdicts)
