"""Helpers for the tests of the public interface."""

import contextlib
import sys
import tracemalloc
from typing import NamedTuple

import numpy as np

import tilewise as tw


def sample(shape, dtype=np.float32, seed=0):
    """Whole numbers in [-20, 20], or [0, 40] if unsigned, on which short computations are exact."""
    low = 0 if np.dtype(dtype).kind in "ub" else -20
    return np.random.default_rng(seed).integers(low, low + 41, shape).astype(dtype)


def normal(shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def put(engine, array, layout=None):
    memory = engine.create_memory(tw.MemoryDesc(array.shape, array.dtype, layout))
    return tw.reorder(array, out=memory)


def fetch(memory):
    return tw.reorder(memory, out=np.empty(memory.shape, memory.desc.dtype.numpy))


def assert_same(found, expected):
    np.testing.assert_array_equal(
        fetch(found) if isinstance(found, tw.Memory) else found, expected, strict=True
    )


def capturing_into(graph, stream=None):
    """Capture a CUDA graph. Only this thread's calls can spoil it, and not those of JAX's idle threads."""
    import torch

    return torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")


def peak_bytes(call):
    """The most host memory that a repeat of `call` holds at once."""
    call()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def count_calls(call):
    """How many functions `call` calls: a measure of work that no other load on the machine changes."""
    count = 0

    def note(frame, event, arg):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
    return count


@contextlib.contextmanager
def registered(engine, kind, implementation):
    engine.register_implementation(kind, implementation)
    try:
        yield implementation
    finally:
        engine.unregister_implementation(implementation)


class Sevens(tw.Implementation):
    name = "sevens"

    def decline(self, op, engine):
        return None

    def create(self, op, engine):
        return lambda *inputs, dst, stream: dst.numpy().fill(7)


def written_elements(found, arg):
    """How many elements a plan stores into one of its arguments."""
    stores = (
        box.size
        for stage in found.stages
        for program, boxes in stage.map_tasks
        for box in boxes
        for place in box.args[: program.outputs]
        if stage.args[place] == arg
    )
    return sum(stores)


class Written(NamedTuple):
    """A routine for the CPU's compiler, whose source is given."""

    text: str

    def source(self, target):
        return self.text
