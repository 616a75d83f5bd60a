"""What a function under `tw.jit` is given and what it finds, from one call to the next."""

import argparse
import array
import collections
import concurrent.futures
import dataclasses
import gc
import inspect
import math
import pickle
import threading
import types
import weakref

import numpy as np
import pytest
from same import assert_alike, assert_as_numpy
from support import fetch, put, sample

import tilewise as tw

pytestmark = pytest.mark.usefixtures("either_mode")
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
def test_a_subclass_keeps_its_own_operators(make):
    assert_as_numpy(tw.jit(lambda x: np.sqrt(abs(x)) * 2 + 1), make(sample(200_000)))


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


def test_a_call_keeps_no_argument_alive():
    owner, codes = Filter(0.5), sample(9, np.uint8)
    gc.disable()
    try:
        references = [weakref.ref(each) for each in (owner, codes, owner.table, owner.step(codes))]
        del owner, codes
        assert [each() for each in references] == [None] * 4
    finally:
        gc.enable()


def test_a_bound_method_behaves_as_one():
    owner = Filter(0.5)
    assert owner.step == owner.step != Filter(0.5).step and owner.step.__self__ is owner
    assert owner.step.__name__ == "step" and list(inspect.signature(owner.step).parameters) == ["codes"]
    assert pickle.loads(pickle.dumps(owner.step)).__self__.rate == 0.5


def test_what_classes_hold_is_never_stale():
    class Config:
        class Optimiser:
            rate = 1.0

    class Scale:
        gain = 1.0

        def __call__(self, x):
            return x * self.gain

    curve = np.vectorize(lambda t: t * Scale.gain)
    compiled = tw.jit(lambda x, span: Scale()(x * Config.Optimiser.rate) + curve(np.ones(3)) * span.stop)
    for n in (5, 6):
        Config.Optimiser.rate, Scale.gain = n / 2, n / 4
        assert_as_numpy(compiled, sample(3), range(0, n, 2))


def test_effects_happen_at_each_call_and_in_order(capsys):
    options, done, counts = argparse.Namespace(weights=np.ones(3)), [], collections.Counter()

    @tw.jit
    def function(weights, label, k):
        before = weights + k
        options.weights *= 2
        helper.latest = weights * 2
        print(label)
        done.append(label)
        counts[k] += 1
        return before, weights + 0

    found = [function(options.weights, label, 1)[n][0] for label in "aab" for n in (0, 1)]
    assert found == [2, 4, 5, 16, 17, 64] and vars(helper).pop("latest")[0] == 128
    assert done == capsys.readouterr().out.split() == list("aaaabb") and counts == {1: 6}


def test_threads_share_a_function_and_their_locks_hold():
    lock, slots, state = threading.Lock(), [None] * 4, types.SimpleNamespace(count=0)

    @tw.jit
    def function(place, x):
        with lock:
            state.count += int((x * 0 + 1).max())
        slots[place] = (x * 2 + place).sum()

    def work(place):
        for _ in range(20):
            function(place, np.ones(100_000 + place))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert state.count == 80 and slots == [(100_000 + n) * (2 + n) for n in range(4)]


def test_memory_is_read_and_written_as_an_array(engine):
    def function(x, gain):
        x[1:] *= gain
        return {"same": x, "peak": x.max()}

    memory, expected = put(engine, sample((3, 40)), "ba"), function(sample((3, 40)), 2)
    found = tw.jit(function)(memory, gain=2)
    assert found["same"] is memory and found["peak"].engine is engine
    assert_alike([fetch(memory), fetch(found["peak"])[()]], list(expected.values()))
