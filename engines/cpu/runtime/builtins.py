"""Two native functions that Python calls as it does its own built-ins, in a tenth of the time of ctypes.

`run` launches a job. `outline` sums up some NumPy arrays as bytes, by which a shortcut finds a repeated call.
Both read the fields of an ndarray directly.
"""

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
from ..kernels.code import WORD
from ..target import Target
from .driver import Driver
from .threads import POOL_ADDRESS, get_num_threads

MAX_OUTLINED = 24  # arrays
_MAX_RANK = 64  # of NumPy's arrays
_MAX_ELEMENT_BYTES = 8
_SPAN_WORDS = 3  # An array's span is the address of its first element, its lowest address, and its end.


class _BuiltinsCode(Driver):
    """Writes the two functions, in one module with the driver."""

    # `emit_outline` sets these.
    _outline: Value  # the address of the outline's words
    _cursor: Variable  # the address of the next of them
    _spans: Value  # the address of a span for each argument

    def _builtin_function(self, name: str) -> AbstractContextManager[list[Value]]:
        """Define a METH_FASTCALL function, whose `self` is the type ndarray. It returns NULL at its end."""
        return self.function(name, "own", "args", "count", returns="i64", attributes="")

    def _integer_argument(self, args: Value, index: Value | int) -> Value:
        return self.call("i64", "PyLong_AsUnsignedLongLongMask", self.load_word(args, index))

    def emit_run(self) -> None:
        """Define `run`, and `set_pool`, which tells it where the pool of threads is."""
        self.declare("@pool.UNIQUE = global i64 0")
        with self.function("set_pool", "pool") as (pool,):
            self.line(f"store {typed(pool)}, ptr @pool.UNIQUE")
        with self._builtin_function("run") as (ndarray, args, count):
            words = self.call("i64", "malloc", count * WORD)  # one for each argument
            with self.when(words.eq(0)):
                self.emit_return(self.call("i64", "PyBool_FromLong", self.number(1)))
            with self.loop(1, count) as n:
                is_array = self.load_word(self.load_word(args, n), cpython.TYPE).eq(ndarray)
                with self.when(is_array):
                    self.store_word(words, n, self.load_word(self.load_word(args, n), cpython.DATA))
                with self.when(~is_array):
                    self.store_word(words, n, self._integer_argument(args, n))
            job = self.call("i64", "PyBytes_AsString", self.load_word(args, 0))
            pool = self.assign("i64", "load i64, ptr @pool.UNIQUE")
            with self.when(self.call("i64", "PyErr_Occurred").eq(0)):
                thread_state = self.call("i64", "PyEval_SaveThread")
                stage_words, team = words + 2 * WORD, self.load_word(words, 1)
                failed = self.call_local("i32", "launch", pool, job, stage_words, team)
                self.call("void", "PyEval_RestoreThread", thread_state)
                self.call("void", "free", words)
                self.emit_return(self.call("i64", "PyBool_FromLong", failed.resized("i64")))
            self.call("void", "free", words)

    def emit_outline(self) -> None:
        """Define `outline`. The arrays are its arguments from 1 on, and each appends a few words."""
        with self._builtin_function("outline") as (ndarray, args, count):
            self._outline = self.stack_buffer(WORD * MAX_OUTLINED * (2 + 2 * _MAX_RANK))
            self._spans = self.stack_buffer(WORD * _SPAN_WORDS * (MAX_OUTLINED + 1))
            self._cursor = Variable(self, self._outline)
            input_count = self._integer_argument(args, 0)
            with self.loop(1, count) as n:
                array = self.load_word(args, n)
                self._refuse_if(~self.load_word(array, cpython.TYPE).eq(ndarray))
                self._outline_array(array, n, input_count)
            self._return_outline(self._cursor.get() - self._outline)

    def _outline_array(self, array: Value, n: Value, input_count: Value) -> None:
        """Append the words of argument `n`, and refuse it if it is an output that cannot be written."""

        def earlier_arrays_if_output() -> AbstractContextManager[Value]:
            return self.loop(1, select(n > input_count, n, 0))

        self._refuse_if((n > input_count) & (self.load_word(array, cpython.FLAGS) & cpython.WRITEABLE).eq(0))
        start = self.load_word(array, cpython.DATA)
        rank = self.load_word(array, cpython.RANK) & 0xFFFFFFFF
        low, high = Variable(self, start), Variable(self, start + _MAX_ELEMENT_BYTES)
        aliases = Variable(self, self.number(0))  # a bit for each earlier array that starts where this does
        with earlier_arrays_if_output() as other:
            aliases.set(
                aliases.get()
                | (self.load_word(self._spans, _SPAN_WORDS * other).eq(start).resized("i64") << other)
            )
        self._append(self.load_word(array, cpython.DTYPE))
        self._append(rank | (aliases.get() << 8))
        with self.loop(0, rank) as dim:
            extent = self.load_word(self.load_word(array, cpython.SHAPE), dim)
            stride = self.load_word(self.load_word(array, cpython.STRIDES), dim)
            self._append(extent)
            self._append(stride)
            low.set(low.get() + at_most((extent - 1) * stride, 0))
            high.set(high.get() + at_least((extent - 1) * stride, 0))
        with earlier_arrays_if_output() as other:
            other_start, other_low, other_high = (
                self.load_word(self._spans, _SPAN_WORDS * other + field) for field in range(_SPAN_WORDS)
            )
            self._refuse_if((other_low < high.get()) & (low.get() < other_high) & ~other_start.eq(start))
        for field, value in enumerate((start, low.get(), high.get())):
            self.store_word(self._spans, _SPAN_WORDS * n + field, value)

    def _append(self, word: Value) -> None:
        self.store_word(self._cursor.get(), 0, word)
        self._cursor.set(self._cursor.get() + WORD)

    def _refuse_if(self, condition: Value) -> None:
        with self.when(condition):
            self._return_outline(self.number(0))

    def _return_outline(self, nbytes: Value) -> None:
        self.emit_return(self.call("i64", "PyBytes_FromStringAndSize", self._outline, nbytes))


class _BuiltinsRoutine(NamedTuple):
    """The routine of the driver and the two functions, whose code depends on the size of an object's head."""

    header_bytes: int = cpython.HEADER_BYTES

    def source(self, target: Target) -> str:
        code = _BuiltinsCode(target)
        code.emit_driver()
        code.emit_run()
        code.emit_outline()
        return code.source()


def _load_builtin(name: str) -> Callable[..., Any]:
    return cpython.new_builtin(name, compiler.load(_BuiltinsRoutine(), name), np.ndarray)


@functools.cache
def run_function() -> Callable[..., bool]:
    """Return the function `run(job, team, *words)`, in which an ndarray stands for its address.

    That function releases the GIL, and returns true if it lacked memory.
    """
    get_num_threads()  # This sets the pool's limit.
    set_pool = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(compiler.load(_BuiltinsRoutine(), "set_pool"))
    set_pool(POOL_ADDRESS)
    return _load_builtin("run")


@functools.cache
def outline_function() -> Callable[..., bytes]:
    """Return the function `outline(input_count, *arrays)`. The arrays after the inputs are outputs.

    An outline holds the address of each array's dtype, its shape and strides, and which outputs start where
    an earlier array does. It is empty if an array is not exactly an ndarray, or if an output is read-only or
    may overlap another array in any other way.
    """
    return _load_builtin("outline")
