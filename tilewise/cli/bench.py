"""`python -m tilewise bench` checks and times one problem on every implementation."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ..engines.engine import Engine, PrimitiveDesc, verdicts
from ..engines.factories import engine as engine_for
from ..functions.calling import result_options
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
_ARITHMETIC_TOLERANCE = 2e-6  # allowed for the error of floating arithmetic, both relative and absolute


class TensorOption(NamedTuple):
    """A `--src` or a `--dst` of the command line. Whatever it leaves out is None."""

    dtype: str | None = None
    layout: str | None = None
    shape: tuple[int, ...] | None = None


def engine_named(text: str) -> Engine:
    """Return the engine that `--engine` names."""
    kind, _, index = text.partition(":")
    if index and not index.isdecimal():
        raise InvalidArguments(f"{text!r} is not an engine such as cpu or cuda:1")
    return engine_for(kind, int(index or 0))


class _OperationSyntax(NamedTuple):
    """The syntax of an operation is what the command line may give it."""

    make: Callable[..., Operation]  # takes the sources' descriptors, `dst=` and the options
    sources: int
    options: tuple[str, ...] = ()


def _syntax_table(source_count: int, scale_count: int) -> dict[str, _OperationSyntax]:
    """Return the syntax of each operation but the eltwise ones. Some take as many sources as are given."""
    table = {name: _OperationSyntax(functools.partial(Binary, name), 2) for name in BINARY}
    table["reorder"] = _OperationSyntax(Reorder, 1)
    table["concat"] = _OperationSyntax(
        lambda *descs, **options: Concat(descs, **options), source_count or 2, ("axis",)
    )
    table["sum"] = _OperationSyntax(
        lambda *descs, **options: Sum(descs, **options), scale_count or source_count or 2, ("scales",)
    )
    table["select"] = _OperationSyntax(Select, 3)
    table["softmax"] = _OperationSyntax(Softmax, 1, ("axis",))
    table["log_softmax"] = _OperationSyntax(functools.partial(Softmax, log=True), 1, ("axis",))
    norm_sources = min(max(source_count, 1), 3)  # the source, and then perhaps a weight and a bias
    for name in ("layer_norm", "rms_norm"):
        table[name] = _OperationSyntax(functools.partial(Normalization, name), norm_sources, ("axis",))
    for name in REDUCTIONS:
        table[f"reduce_{name}"] = _OperationSyntax(functools.partial(Reduction, name), 1, ("axis", "block"))
    return table


def _syntax_of(name: str, source_count: int, scale_count: int) -> _OperationSyntax:
    """Look an operation up by name. With fewer than two sources, "pow" is the eltwise function."""
    if name.startswith("reduce_"):
        reduction_name(name.removeprefix("reduce_"))  # This refuses an unknown one, and lists the known.
    table = _syntax_table(source_count, scale_count)
    if name in table and (name != "pow" or source_count >= 2):
        return table[name]
    try:
        return _OperationSyntax(functools.partial(Eltwise, unary_name(name)), 1, ("alpha", "beta"))
    except InvalidArguments as error:
        raise InvalidArguments(f"{error}; the other operations are {' '.join(table)}") from None


def parse_operation(
    name: str,
    shape: tuple[int, ...],
    srcs: Sequence[TensorOption],
    dst: TensorOption,
    options: dict[str, Any],
) -> Operation:
    """Return the operation that a command line describes. Sources that it leaves out repeat the last one."""
    syntax = _syntax_of(name, len(srcs), len(options["scales"] or ()))
    given = {option: value for option, value in options.items() if value is not None}
    for option in given:
        if option not in syntax.options:
            raise InvalidArguments(f"{name} takes no --{option}")
    if len(srcs) > syntax.sources:
        raise InvalidArguments(f"{name} takes {syntax.sources} --src, not {len(srcs)}")
    last = srcs[-1] if srcs else TensorOption()
    sources = list(srcs) + [last] * (syntax.sources - len(srcs))
    descs = [MemoryDesc(src.shape or shape, src.dtype or "f32", src.layout) for src in sources]
    op = syntax.make(*descs, dst=result_options(dst.dtype, dst.layout), **given)
    if dst.shape not in (None, op.dst.shape):
        raise InvalidArguments(f"--dst has shape {dst.shape}, but the result has {op.dst.shape}")
    return op


def _random_memory(desc: MemoryDesc, seed: int) -> Memory:
    """Return host memory with normally distributed values. Integers are spread wider, so that they differ."""
    memory = engine_for().create_memory(desc)
    normal = np.random.default_rng(seed).standard_normal(desc.shape, np.float32)
    deviation = 2 if desc.dtype.is_float else 8
    reorder(normal > 0 if desc.dtype == "bool" else normal * deviation, out=memory)
    return memory


def _copy_to(engine: Engine, memory: Memory) -> Memory:
    copy: Memory = reorder(memory, out=engine.create_memory(memory.desc))
    engine.stream.synchronize()
    return copy


def _tolerances(op: Operation) -> tuple[float, float]:
    """Return by how much a result may differ from the reference's: the relative and the absolute error."""
    dtype = op.dst.dtype
    gives_indices = getattr(op, "name", "").startswith("arg")
    if isinstance(op, Reorder | Concat | Select) or dtype == "bool" or gives_indices:
        return 0.0, 0.0
    if dtype.is_float:  # It may be off by the error of the arithmetic, and by one step of its own type.
        limits = ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]
        relative_step, smallest_step = float(limits.eps), float(limits.smallest_subnormal)
        return relative_step + _ARITHMETIC_TOLERANCE, smallest_step + _ARITHMETIC_TOLERANCE
    # An integer that is rounded from a float may be off by one.
    has_float_input = any(desc.dtype.is_float for desc in op.inputs)
    is_rounded = has_float_input or isinstance(op, Eltwise | Sum | Softmax | Normalization)
    return 0.0, 1.0 if is_rounded else 0.0


def _count_mismatches(op: Operation, actual: Memory, expected: Memory) -> int:
    relative, absolute = _tolerances(op)
    a, b = (reorder(memory, dtype="f64").numpy() for memory in (actual, expected))
    return int(np.count_nonzero(~np.isclose(a, b, relative, absolute, equal_nan=True)))


def _seconds_per_call(run: Callable[[], None], engine: Engine) -> float:
    """Return the best time of a call, over batches that grow until the wait for the device is negligible."""
    best = float("inf")
    spent = 0.0
    batch = 1
    while spent < _SECONDS:
        started = time.perf_counter()
        for _ in range(batch):
            run()
        engine.stream.synchronize()
        elapsed = time.perf_counter() - started
        best = min(best, elapsed / batch)
        spent += elapsed
        if elapsed < _SECONDS / 10:
            batch *= 2
    return best


def report(op: Operation, engine: Engine) -> bool:
    """Print a line for each implementation, and return whether all that accept the problem were right."""
    print(f"{op!r}\non {engine!r}, {engine.name}\n", flush=True)
    host = engine_for()
    sources = [_random_memory(desc, seed) for seed, desc in enumerate(op.inputs)]
    expected = host.create_memory(op.dst)
    *_, reference = host.primitive_descs(op)  # The reference implementation is the last in a list.
    reference.create().execute(*sources, dst=expected)
    inputs = [_copy_to(engine, source) for source in sources]
    # Each run starts from the answer with all its bits inverted, so an element that is not written is wrong.
    poison = host.create_memory(op.dst, ~np.frombuffer(expected.tobytes(), np.uint8))
    nbytes = sum(desc.nbytes for desc in (*op.inputs, op.dst))

    passed = []
    for implementation, reason in verdicts(op, engine):
        print(f"{implementation.name:<22}", end="", flush=True)
        if reason is not None:
            print(f"declines: {reason}")
            continue
        dst = _copy_to(engine, poison)
        run = PrimitiveDesc(op, engine, implementation).create().bind(*inputs, dst=dst)
        run()
        wrong = _count_mismatches(op, _copy_to(host, dst), expected)
        passed.append(not wrong)
        if wrong:
            print(f"WRONG in {wrong} elements")
        else:
            seconds = _seconds_per_call(run, engine)
            print(f"correct {seconds * 1e6:>14,.1f} us {nbytes / seconds / 1e9:>10.2f} GB/s")
    if not passed:
        raise Unimplemented(f"no implementation of {engine!r} accepts this problem")
    return all(passed)
