"""One trace of a fused function serves many calls, but never with a stale number or array."""

import enum
import gc
import os
import pickle
import random as randomness
import tracemalloc
import types
import weakref

import ml_dtypes
import numpy as np
import pytest
from conftest import need
from support import assert_same, sample

import tilewise as tw


def shapes_of(fused, sizes, *more):
    return [fused(np.ones(size, np.float32), *more)[0].item() for size in sizes]


def test_a_function_is_traced_again_only_if_it_read_a_shape(traces):
    def scale(x, factor):
        return x * factor * x.ndim + np.float32(WEIGHTS.gain)

    assert shapes_of(tw.fuse(scale), range(2, 40), 3) == [3 + WEIGHTS.gain] * 38 and len(traces) == 1
    for read in (len, lambda x: x.size, lambda x: x.shape[0], lambda x: x.desc.shape[0], np.size):
        assert (
            shapes_of(tw.fuse(lambda x, read=read: x * read(x)), [*range(2, 20)] * 2) == [*range(2, 20)] * 2
        )


def test_a_function_that_catches_an_error_has_learnt_of_a_shape():
    def add_if_it_fits(x, y):
        try:
            return x + y
        except tw.InvalidArguments:
            return x

    assert shapes_of(tw.fuse(add_if_it_fits), [3, 5, 4, 6, 4], np.ones(4, np.float32)) == [1, 1, 2, 1, 2]


GAIN = 2.0
WEIGHTS = types.SimpleNamespace(gain=2.0)


class Settings:
    shared = 2.0

    def __init__(self):
        self.gain = 2.0

    @property
    def doubled(self):
        return self.gain

    def apply(self, x):
        return x * self.gain

    __call__ = apply

    @tw.fuse
    def forward(self, x):
        return self.apply(x)


def helper(x):
    return x * GAIN


FUSED_HELPER = tw.fuse(helper)


def surroundings(patch):
    """Functions that find the number 2, each with what changes it to 3."""
    cell, table, items, small, large = (
        2.0,
        {"a": [2.0]},
        [2.0],
        np.full(3, 2.0),
        np.full((5000, 1), 2, np.float32),
    )
    settings, module, counter = Settings(), types.ModuleType("config"), randomness.Random(0)
    module.gain, counter.random = 2.0, lambda: 2.0

    def rebind():
        nonlocal cell
        cell = 3.0

    def set_gain():
        settings.gain = 3.0

    class Derived(Settings):
        pass

    class Built:
        def __init__(self):
            self.gain = GAIN

    class Labelled(dict):
        pass

    class Level(enum.Enum):
        HIGH = 1
        gain = property(lambda self: GAIN)

    def plain(gain=2.0):
        return gain

    def set_global():
        patch.setitem(globals(), "GAIN", 3.0)

    labelled, records = Labelled(), np.full(1, 2.0, [("gain", "f4")])
    labelled.gain = plain.gain = 2.0
    row, boxed, vectorised = records[0], np.array([table]), np.vectorize(lambda _: GAIN)
    bound = settings.forward

    return {
        "subclass": (lambda x: x * Derived.shared, lambda: setattr(Derived, "shared", 3.0)),
        "constructor": (lambda x: x * Built().gain, set_global),
        "dict's attribute": (lambda x: x * labelled.gain, lambda: setattr(labelled, "gain", 3.0)),
        "enum": (lambda x: x * Level.HIGH.gain, set_global),
        "function's attribute": (lambda x: x * plain.gain, lambda: setattr(plain, "gain", 3.0)),
        "defaults": (lambda x: x * plain(), lambda: setattr(plain, "__defaults__", (3.0,))),
        "code": (lambda x: x * plain(), lambda: setattr(plain, "__code__", (lambda _=0: 3.0).__code__)),
        "record": (lambda x: x * row["gain"], lambda: records.fill(3)),
        "object array": (lambda x: x * boxed[0]["a"][0], lambda: table["a"].insert(0, 3.0)),
        "vectorize": (lambda x: x * float(vectorised(0)), set_global),
        "bound fused method": (lambda x: bound(x), set_gain),
        "global": (lambda x: x * GAIN, lambda: patch.setitem(globals(), "GAIN", 3.0)),
        "helper": (lambda x: helper(x), lambda: patch.setitem(globals(), "GAIN", 3.0)),
        "fused helper": (
            lambda x: FUSED_HELPER(x),
            lambda: patch.setitem(globals(), "GAIN", 3.0),
        ),
        "closure": (lambda x: x * cell, rebind),
        "namespace": (lambda x: x * WEIGHTS.gain, lambda: patch.setattr(WEIGHTS, "gain", 3.0)),
        "module": (lambda x: x * module.gain, lambda: setattr(module, "gain", 3.0)),
        "dict": (lambda x: x * table["a"][0], lambda: table["a"].insert(0, 3.0)),
        "default": (lambda x, found=items: x * found[-1], lambda: items.append(3.0)),
        "property": (lambda x: x * settings.doubled, set_gain),
        "callable": (settings, set_gain),
        "bound": (settings.apply, set_gain),
        "method": (settings.forward, set_gain),
        "getattr": (lambda x, name="gain": x * getattr(settings, name), set_gain),
        "class": (lambda x: x * settings.shared, lambda: patch.setattr(Settings, "shared", 3.0)),
        "hidden": (lambda x: x * settings.shared, lambda: setattr(settings, "shared", 3.0)),
        "small array": (lambda x: x * small[0], lambda: small.fill(3)),
        "large array": (lambda x: x * large.max(), lambda: large.fill(3)),
        "generator": (lambda x: x * counter.random(), lambda: setattr(counter, "random", lambda: 3.0)),
        "environment": (
            lambda x: x * float(os.environ.get("A_GAIN", 2)),
            lambda: patch.setenv("A_GAIN", "3"),
        ),
    }


@pytest.mark.parametrize("name", surroundings(None))
def test_a_captured_number_is_read_at_each_call(name, monkeypatch):
    function, change = surroundings(monkeypatch)[name]
    fused = function if name == "method" else tw.fuse(function)
    assert shapes_of(fused, [*range(10, 20), 15, 15, 15]) == [2] * 13
    change()
    assert shapes_of(fused, [15, 20, 21, 22, 23, 10, 19, 22, 15, 24]) == [3] * 10


def test_a_captured_array_that_is_also_read_as_a_number_is_read_afresh():
    weights = np.ones(5000, np.float32)
    for function in (
        lambda x: x * weights / float(weights.max()),
        lambda x: x * weights / weights[0],
        lambda x: x if weights @ weights > 5000 else x * weights,
    ):
        fused = tw.fuse(function)
        for rows, value in [(2, 1), (3, 1), (4, 4), (4, 8), (2, 2)]:
            weights.fill(value)
            assert (fused(np.ones((rows, 1), np.float32)) == 1).all()


def test_pytorchs_state_and_tensors_are_read_afresh():
    torch = need("torch")
    scale = torch.tensor(1.0)
    by_mode = tw.fuse(lambda x: x * (2 if torch.is_grad_enabled() else 3))
    by_value = tw.fuse(lambda x: x * scale / scale.item())
    assert shapes_of(by_mode, [2, 3]) == [2, 2] and shapes_of(by_value, [2, 3]) == [1, 1]
    scale.fill_(4)
    with torch.no_grad():
        assert shapes_of(by_mode, [4, 5]) == [3, 3] and shapes_of(by_value, [4, 5]) == [1, 1]
    assert len(set(shapes_of(tw.fuse(lambda x: x + torch.ones(1).uniform_()), range(2, 6)))) > 1


def test_a_function_that_changes_its_surroundings_does_so_at_each_call():
    calls = []
    assert shapes_of(tw.fuse(lambda x: calls.append(0) or x * len(calls)), [2, 3, 4, 2, 2]) == [1, 2, 3, 4, 5]


def test_a_closure_variable_may_be_deleted():
    gain = 2
    fused = tw.fuse(lambda x, scaled=None: x + 1 if scaled is None else x * gain)  # noqa: F821
    assert shapes_of(fused, [3]) == [2]
    del gain
    assert shapes_of(fused, [4]) == [2]


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_an_everyday_layer_is_traced_once(library, traces):
    module = need(library)

    class Layer:
        def __init__(self):
            self.weight, self.bias, self.eps = module.ones(1), None, 1e-6

        @tw.fuse
        def forward(self, x):
            hidden = np.maximum(tw.eltwise("swish", x) * self.weight, self.eps)
            return (hidden if self.bias is None else hidden + self.bias).astype(module.float16)

    shapes_of(Layer().forward, range(2, 12))
    assert len(traces) == 1


def test_an_object_that_refers_to_itself_is_not_kept():
    settings = Settings()
    settings.apply = settings.__call__
    assert shapes_of(settings.forward, [2, 3]) == [2, 2]
    reference = weakref.ref(settings)
    del settings
    gc.collect()
    assert reference() is None


def test_a_captured_array_serves_every_shape_and_is_read_at_each_call(traces):
    weights = sample(5000)
    fused = tw.fuse(lambda x: x * weights + 0.5)
    for rows in range(2, 12):
        weights += 1
        assert_same(fused(np.ones((rows, 1), np.float32)), np.tile(weights + 0.5, (rows, 1)))
    assert len(traces) == 1


def test_a_method_keeps_its_traces_but_not_its_object(plannings):
    settings, x = Settings(), sample(100, ml_dtypes.bfloat16)
    for size in range(50, 100):
        assert_same(settings.forward(x[:size]), x[:size] * 2)
    assert len(plannings) <= 3
    assert_same(Settings.forward(settings, x), pickle.loads(pickle.dumps(settings.forward))(x))
    reference = weakref.ref(settings)
    del settings
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("size", [3, 5000])
def test_a_replaced_array_is_used_at_once_and_the_old_one_is_let_go(size, plannings):
    class Layer:
        @tw.fuse
        def forward(self, x):
            return x * self.weights

    layer, earlier = Layer(), []
    for value in range(1, 6):
        layer.weights = np.full(size, float(value))
        for _ in range(3):
            assert layer.forward(np.ones(size))[0] == value
        earlier.append(weakref.ref(layer.weights))
    gc.collect()
    assert [each() for each in earlier[:-1]] == [None] * 4 and len(plannings) == 1


def test_a_small_array_that_is_only_passed_on_may_change_without_a_new_trace(traces):
    weights = np.zeros(3)
    fused = tw.fuse(lambda x: x * weights)
    for value in range(5):
        weights.fill(value)
        assert fused(np.ones(3))[0] == value
    assert len(traces) == 1


def test_random_numbers_are_drawn_at_each_call(plannings):
    ours, theirs = np.random.default_rng(0), np.random.default_rng(0)
    fused = tw.fuse(lambda x: x * ours.random() + ours.gumbel(size=x.shape))
    for _ in range(4):
        assert_same(fused(np.ones(50)), theirs.random() + theirs.gumbel(size=50))
    assert len(plannings) == 1


def test_a_pytorch_layer_is_traced_again_only_when_it_changes(traces):
    torch = need("torch")

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.LayerNorm(1)
            self.register_buffer("shift", torch.zeros(1))

        @tw.fuse
        def forward(self, x):
            return x * self.norm.weight + self.shift

    layer = Layer().requires_grad_(False)
    assert shapes_of(layer, [2, 3, 3]) == [1, 1, 1]
    layer.norm.weight.fill_(2)
    assert shapes_of(layer, [3]) == [2] and len(traces) == 1
    layer.shift = torch.ones(1)
    assert shapes_of(layer, [3]) == [3]
    layer.norm = torch.nn.LayerNorm(1).requires_grad_(False)
    assert shapes_of(layer, [3, 3]) == [2, 2] and len(traces) == 3


def test_the_tables_that_traces_hold_are_bounded_in_bytes():
    fused, x = tw.fuse(lambda x: np.ones(x.shape) * x), np.ones(400_000, np.float32)
    fused(x)
    tracemalloc.start()
    try:
        for shorter in range(1, 50):
            fused(x[:-shorter])
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 100 << 20
