"""What a function under `tw.jit` is given and what it finds, from one call to the next."""

import array
import collections
import dataclasses
import gc
import inspect
import math
import pickle
import weakref

import numpy as np
import pytest
from same import assert_alike, assert_as_numpy
from support import sample

import tilewise as tw

Pair = collections.namedtuple("Pair", "left right")
GAIN, OFFSETS, LARGE, SETTINGS = 2.0, np.zeros(3), np.zeros(20_000), {"flip": False}


@dataclasses.dataclass(frozen=True)
class Reading:
    values: np.ndarray
    scale: float = 1.0


@tw.jit
def typed(x, dtype=np.float32, *, out=None):
    """Twice."""
    assert isinstance(x, np.ndarray) and type(x) is np.ndarray
    return np.multiply(x.astype(dtype), 2, out=out)


def test_it_keeps_the_functions_own_signature():
    x = sample(9)
    assert_as_numpy(typed, x, dtype=np.int8)
    assert_as_numpy(typed, x, out=np.empty(9))
    assert inspect.signature(typed) == inspect.signature(typed.__wrapped__) and typed.__doc__ == "Twice."
    assert pickle.loads(pickle.dumps(typed)) is typed
    with pytest.raises(TypeError, match="layout"):
        typed(x, layout="a")


def test_arguments_and_results_may_be_nested():
    @tw.jit
    def function(reading, pair, named):
        total = reading.values * reading.scale + pair.left * pair.right + sum(named.values())
        named["total"] = total
        return {
            "a": Reading(total),
            "b": [Pair(-total, pair.right + 1), None, "text"],
            "c": dataclasses.replace(reading, scale=2),
        }

    for seed in range(3):
        x = sample(9, seed=seed)
        assert_as_numpy(function, Reading(x, seed / 2), Pair(x + 1, seed), {"x": x + 2, "k": 1.5})


class Wrapped:
    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return np.array(self.values, dtype)


@pytest.mark.parametrize("size", [3, 30_000])
@pytest.mark.parametrize(
    "holder",
    [
        np.ndarray.tolist,
        lambda x: tuple(x.astype(int).tolist()),
        memoryview,
        lambda x: array.array("f", x),
        lambda x: x.astype(">f4"),
        Wrapped,
    ],
)
def test_whatever_numpy_reads_as_an_array(holder, size):
    compiled = tw.jit(lambda x, y: (np.abs(x) + y, np.asarray(x)[::-1] * 2, y - x))
    for seed in range(2):
        args = holder(sample(size, seed=seed)), sample(size)
        assert_alike(compiled(*args), compiled.__wrapped__(*args))


def test_a_list_is_still_a_list_and_a_swapped_array_is_written():
    for values in ([1, 2], list(range(100))):
        assert tw.jit(lambda x: x * 2)(values) == values * 2
    assert_as_numpy(tw.jit(lambda x: x.__iadd__(1)), sample(9).astype(">i2"))


@pytest.mark.parametrize("make", [np.ma.masked_invalid, lambda x: x.view(type("Own", (np.ndarray,), {}))])
def test_a_container_whose_operators_mean_more_is_refused(make):
    with pytest.raises(tw.Unimplemented, match="operators of its own"):
        tw.jit(lambda x: x * 2)(make(sample(9)))


def test_only_a_number_that_steers_python_is_fixed():
    traces = []

    @tw.jit
    def function(x, gain, axis, flip=False):
        traces.append(None)
        y = x.sum(axis) * math.sqrt(abs(gain)) / (2 * gain)
        return (y[::-1] if flip else y) + (1 if gain > 0 else -1)

    def count(*args, **kwargs):
        before = len(traces)
        assert_as_numpy(function, sample((4 + len(traces) % 3, 6)), *args, **kwargs)
        return len(traces) - before - 1

    assert [count(gain, 0) for gain in (1.0, 2.5, 7.0, -1.0, 3.0, -2.0)] == [1, 0, 0, 1, 0, 0]
    assert [count(1.0, axis) for axis in (1, 0, 1)] == [1, 0, 0]
    assert [count(1.0, 0, flip=flip) for flip in (True, False, True)] == [1, 1, 0]
    with pytest.raises(ZeroDivisionError):
        tw.jit(lambda x, k: x * (1 / k))(sample(3), 0)


def helper(x):
    return x * GAIN


def test_a_global_that_changes_is_never_stale(monkeypatch):
    @tw.jit
    def function(x):
        y = helper(x) + OFFSETS / (OFFSETS.sum() + 1) + LARGE[:3] + (LARGE.max() > 0 and math.exp(LARGE[0]))
        return y[::-1] if SETTINGS["flip"] else y

    names = globals()
    for name in ("OFFSETS", "LARGE", "SETTINGS"):
        monkeypatch.setitem(names, name, names[name].copy())
    for change in (
        lambda: None,
        lambda: monkeypatch.setitem(names, "GAIN", 3.0),
        lambda: monkeypatch.setitem(names, "GAIN", np.ones(3)),
        lambda: OFFSETS.fill(2),
        lambda: LARGE.fill(1),
        lambda: SETTINGS.update(flip=True),
        lambda: monkeypatch.setitem(names, "helper", lambda x: x - GAIN),
        lambda: monkeypatch.setitem(names, "OFFSETS", np.float32([1])),
    ):
        change()
        for _ in range(2):
            assert_as_numpy(function, sample(3))


def test_state_in_a_closure_moves_on_at_each_call():
    def make():
        step, total, history = 0, np.zeros(3), []

        def function(x):
            nonlocal step, total
            step += 1
            total += x
            history.append(x * step)
            return total / step

        return function, history

    (ours, found), (theirs, expected) = make(), make()
    compiled = tw.jit(ours)
    for seed in range(4):
        assert_alike(compiled(sample(3, seed=seed)), theirs(sample(3, seed=seed)))
    assert_alike(found, expected)


def test_random_numbers_are_drawn_afresh():
    ours, theirs = (np.random.default_rng(0) for _ in range(2))
    compiled = tw.jit(lambda x, rng: x + rng.normal(size=x.shape))
    for _ in range(3):
        assert_alike(compiled(sample(9), ours), compiled.__wrapped__(sample(9), theirs))
    legacy = tw.jit(lambda x: x + np.random.rand(9))
    assert (legacy(sample(9)) != legacy(sample(9))).all()


class Filter:
    floor = 0.0

    def __init__(self, rate):
        self.rate, self.table, self.state = rate, np.arange(41.0), np.zeros(9)

    @property
    def rest(self):
        return 1 - self.rate

    @tw.jit
    def step(self, codes):
        self.state = self.rest * self.state + self.rate * self.table[codes]
        return np.maximum(self.state, self.floor)


def test_a_method_reads_and_sets_its_own_objects_attributes(monkeypatch):
    pairs = [(Filter(rate), Filter(rate)) for rate in (0.5, 0.25)]
    for seed in range(3):
        monkeypatch.setattr(Filter, "floor", 7.0 * seed)
        for ours, theirs in pairs:
            ours.rate = theirs.rate = ours.rate / 2
            codes = sample(9, np.uint8, seed)
            assert_alike(ours.step(codes), Filter.step.__wrapped__(theirs, codes))
            assert_alike(vars(ours), vars(theirs))


def test_a_trace_keeps_no_argument_alive():
    owner, codes = Filter(0.5), sample(9, np.uint8)
    references = [weakref.ref(each) for each in (owner, codes, owner.table, owner.step(codes))]
    del owner, codes
    gc.collect()
    assert [each() for each in references] == [None] * 4


def test_new_shapes_are_traced_only_if_one_is_read(plannings):
    traces = []
    general = tw.jit(lambda x: traces.append(0) or x[1:] - x[:-1])
    by_shape = tw.jit(lambda x: traces.append(1) or x / len(x))
    for size in [*range(20, 60), 20]:
        for function in (general, by_shape):
            assert_alike(function(x := sample(size)), (x[1:] - x[:-1]) if function is general else x / size)
    assert (traces.count(0), traces.count(1)) == (1, 40) and len(plannings) < 60
