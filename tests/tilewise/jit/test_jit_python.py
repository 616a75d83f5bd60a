"""Under `tw.jit`, Python's own questions about a value get the answers that the real value would give."""

import argparse
import array
import collections
import datetime
import enum
import functools
import json
import math
import types
from collections.abc import Sized

import numpy as np
import pytest
from same import assert_alike, assert_as_numpy
from support import sample

import tilewise as tw

pytestmark = pytest.mark.usefixtures("either_mode")
X, M, FACTOR = sample(12, np.float64), sample((4, 5), np.float64), 2.0


def is_single(dtype):
    return dtype is np.float32


def by_class(a, k=2):
    match k:
        case int():
            return a + 1
    return a


@functools.lru_cache
def window(count):
    return np.hanning(count)


def through_the_same(a):
    for same in (a.conj(), np.float64(a), a.astype(a.dtype, copy=False)):
        same += 1


SAME = {
    "a class": lambda a, dtype=np.float32: a * 2 if dtype is np.float32 else a,
    "a class in a helper": lambda a: a * 2 if is_single(np.float32) else a,
    "a class in a dict": lambda a, o={"t": float}: a * 2 if o["t"] is float else a,
    "a function": lambda a, op=np.mean: a.mean() if op is np.mean else a.sum(),
    "a constant": lambda a, k=np.inf, n=np.nan: a * 2 if k is np.inf and n in (np.nan,) else a,
    "a case": by_class,
    "hasattr": lambda a, k=2.0: (hasattr(k, "__iter__"), hasattr(a.sum(), "__len__"), hasattr(a, "shape")),
    "an abstract class": lambda a: (isinstance(a.sum(), Sized), isinstance(a, Sized)),
    "a counter": lambda a: collections.Counter(n=a.sum()),
    "a defaultdict": lambda a: collections.defaultdict(float, n=a.sum()),
    "the standard library": lambda a, k=2: a * datetime.timedelta(days=k).days + len(json.dumps({"k": k})),
    "a cached helper": lambda a, n=12: a * window(n),
    "the same array": through_the_same,
    "r_ and c_": lambda a: (np.r_[0, a, a[:2]], np.c_[a, a * 2], np.r_[a.astype("f4"), 1.5]),
    "codes of types": lambda a: (a.mean(dtype="f4"), a.sum(0, "<f8"), np.nansum(a, dtype="d")),
    "where and initial": lambda a: (a.sum(where=a > 0), np.max(a, initial=99), a.min(where=a > 0, initial=9)),
    "selections": lambda a: (a[a > 0].prod(), np.nanmean(a[a > 0]), a[a > 0].size),
    "Python's numbers": lambda a: (float(a.max()) ** 2, int((a > 0).sum()) * 3 - 1, round(a.mean(), 2)),
    "short formulas": lambda a: (a.dot(a), np.triu(a.reshape(3, 4), 1), np.tril(a), np.array_equal(a, a + 0)),
}


@pytest.mark.parametrize("name", SAME)
def test_it_gives_what_python_gives(name):
    compiled = tw.jit(SAME[name])
    for turn in range(2):
        assert_as_numpy(compiled, X + turn)


def test_whether_two_arguments_are_one_is_asked_at_each_call():
    compiled = tw.jit(lambda a, self: a * 2 if self is a else a * 3)
    for other, factor in ((X.copy(), 3), (X, 2), (X.copy(), 3)):
        assert_alike(compiled(X, self=other), X * factor)


def test_what_a_class_reads_or_holds_never_goes_stale(monkeypatch):
    class Unit(enum.Enum):
        ONE = 1

        def scale(self):
            return FACTOR

    class Settings:
        gain = 2.0

    compiled = tw.jit(lambda a, name: a * getattr(Settings, name)), tw.jit(lambda a, unit: a * unit.scale())
    for Settings.gain in (2.0, 3.0):
        monkeypatch.setitem(globals(), "FACTOR", Settings.gain)
        assert_alike([compiled[0](X, "gain"), compiled[1](X, Unit.ONE)], [X * Settings.gain] * 2)


def test_no_stand_in_is_left_in_the_callers_objects():
    class Latest:
        pass

    def note(a, queue, groups, options, model):
        queue.append(a.mean())
        groups["loss"].append((a.sum(), 1))
        options.last = Latest.value = a * 2
        model.history.append(float(a.sum()))

    held = collections.deque(), collections.defaultdict(list), argparse.Namespace()
    model = types.SimpleNamespace(history=[0.0] * 100)
    tw.jit(note)(X, *held, model)
    found = [held[0][0], held[1]["loss"], held[2].last, Latest.value, model.history[100:]]
    assert_alike(found, [X.mean(), [(X.sum(), 1)], X * 2, X * 2, [float(X.sum())]])


def clear_the_best_row(a):
    a[np.argmax(a[:, 0])][:] = 0


@pytest.mark.parametrize(
    ("function", "argument"),
    [
        (clear_the_best_row, M),
        (lambda b: np.frombuffer(b, np.uint8).fill(1), bytearray(80)),
        (lambda b: np.asarray(b).fill(1), array.array("d", [0] * 9)),
        (lambda a: (str(a.sum()), np.where(a > 0, None, a), np.r_[0:3, a], math.sqrt(a.var())), X),
        (lambda options: delattr(options, "k"), types.SimpleNamespace(k=1)),
    ],
)
def test_python_sees_real_values(function, argument):
    assert_as_numpy(tw.jit(function), argument)
