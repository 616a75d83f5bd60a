"""Two native functions that Python calls as it does its own, in a tenth of the time that ctypes takes."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from ....memory import cpython
from ....primitives.scalar.expression import Value, at_least, at_most, select
from ...codegen.llvm import Variable, typed
from .. import compiler
from ..target import Target
from .driver import Driver
from .threads import POOL, get_num_threads

MAX_OUTLINED = 24  # arrays
_MAX_RANK = 64  # of NumPy's arrays
_WIDEST = 8  # bytes of an element


class _Builtins(Driver):
    def entry(self, name: str) -> AbstractContextManager[list[Value]]:
        return self.function(name, "own", "args", "count", returns="i64", attributes="")

    def give(self, result: Value) -> None:
        self.line(f"ret {typed(result)}")

    def integer(self, args: Value, index: Value | int) -> Value:
        return self.call("i64", "PyLong_AsUnsignedLongLongMask", self.word(args, index))

    def emit_run(self) -> None:
        self.declare("@pool.UNIQUE = global i64 0")
        with self.function("set_pool", "pool") as (pool,):
            self.line(f"store {typed(pool)}, ptr @pool.UNIQUE")
        with self.entry("run") as (ndarray, args, count):
            words = self.call("i64", "malloc", count * 8)
            with self.when(words.eq(0)):
                self.give(self.call("i64", "PyBool_FromLong", self.number(1)))
            with self.loop(1, count) as n:
                with self.when(is_array := self.word(self.word(args, n), cpython.TYPE).eq(ndarray)):
                    self.put(words, n, self.word(self.word(args, n), cpython.DATA))
                with self.when(~is_array):
                    self.put(words, n, self.integer(args, n))
            job = self.call("i64", "PyBytes_AsString", self.word(args, 0))
            pool = self.assign("i64", "load i64, ptr @pool.UNIQUE")
            with self.when(self.call("i64", "PyErr_Occurred").eq(0)):
                state = self.call("i64", "PyEval_SaveThread")
                failed = self.call(
                    "i32", "launch.UNIQUE", pool, job, words + 16, self.word(words, 1), defined=True
                )
                self.call("void", "PyEval_RestoreThread", state)
                self.call("void", "free", words)
                self.give(self.call("i64", "PyBool_FromLong", failed.resized("i64")))
            self.call("void", "free", words)

    def emit_outline(self) -> None:
        with self.entry("outline") as (ndarray, args, count):
            words, ends = (
                self.scratch(8 * MAX_OUTLINED * (2 * _MAX_RANK + 2)),
                self.scratch(24 * (MAX_OUTLINED + 1)),
            )
            cursor, inputs = Variable(self, words), self.integer(args, 0)

            def note(word: Value) -> None:
                self.put(cursor.get(), 0, word)
                cursor.set(cursor.get() + 8)

            def refuse_if(condition: Value) -> None:
                with self.when(condition):
                    self.give(self.call("i64", "PyBytes_FromStringAndSize", words, words.like(0)))

            with self.loop(1, count) as n:
                refuse_if(~self.word(array := self.word(args, n), cpython.TYPE).eq(ndarray))
                refuse_if((n > inputs) & (self.word(array, cpython.FLAGS) & cpython.WRITEABLE).eq(0))
                start, rank = self.word(array, cpython.DATA), self.word(array, cpython.RANK) & 0xFFFFFFFF
                low, high, same = (
                    Variable(self, start),
                    Variable(self, start + _WIDEST),
                    Variable(self, n.like(0)),
                )
                with self.loop(1, select(n > inputs, n, 0)) as other:
                    same.set(same.get() | self.word(ends, 3 * other).eq(start).resized("i64") << other)
                note(self.word(array, cpython.DTYPE))
                note(rank | same.get() << 8)
                with self.loop(0, rank) as dim:
                    extent, stride = (
                        self.word(self.word(array, field), dim) for field in (cpython.SHAPE, cpython.STRIDES)
                    )
                    note(extent)
                    note(stride)
                    low.set(low.get() + at_most((extent - 1) * stride, 0))
                    high.set(high.get() + at_least((extent - 1) * stride, 0))
                with self.loop(1, select(n > inputs, n, 0)) as other:
                    first, below, above = (self.word(ends, 3 * other + field) for field in range(3))
                    refuse_if((below < high.get()) & (low.get() < above) & ~first.eq(start))
                for field, value in enumerate((start, low.get(), high.get())):
                    self.put(ends, 3 * n + field, value)
            self.give(self.call("i64", "PyBytes_FromStringAndSize", words, cursor.get() - words))


class _BuiltinsRoutine(NamedTuple):
    """The driver and the two functions. Their code depends on where an object's fields start."""

    header_bytes: int = cpython.HEADER_BYTES

    def source(self, target: Target) -> str:
        code = _Builtins(target)
        code.emit_driver()
        code.emit_run()
        code.emit_outline()
        return code.source()


def _builtin(name: str) -> Callable[..., Any]:
    return cpython.new_builtin(name, compiler.load(_BuiltinsRoutine(), name), np.ndarray)


@functools.cache
def runner() -> Callable[..., bool]:
    """`run(job, team, *words)`, in which an ndarray stands for its address.

    It releases the GIL, and is true if it lacked memory.
    """
    get_num_threads()
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(compiler.load(_BuiltinsRoutine(), "set_pool"))(POOL)
    return _builtin("run")


@functools.cache
def outliner() -> Callable[..., bytes]:
    """`outline(inputs, *arrays)`, where the arrays after so many are to be written.

    It gives the address of each one's dtype, its shape and strides, and which outputs start where an earlier
    array does. It gives no bytes if one is not a plain ndarray, or an output is read-only or may overlap.
    """
    return _builtin("outline")
