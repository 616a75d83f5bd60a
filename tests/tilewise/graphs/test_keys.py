"""A key holds a whole call as data, and one that was stored means the same in every later release."""

import json
import math
import re
import struct

import pytest
import stored_keys
from conftest import need
from gradient_cases import CASES

import tilewise as tw
from tilewise.functions.calling import FUNCTIONS
from tilewise.fuse.nesting import flatten
from tilewise.fuse.tracing import trace_function
from tilewise.graphs import keys
from tilewise.graphs.stored import trace_data, trace_from_data
from tilewise.primitives.graph.promotion import NUMBERS

STORED = json.loads(stored_keys.PATH.read_text())


def is_kept(now, then):
    """Whether fields or parameters begin as they did, and all that were added have defaults."""
    return now is not None and now[: len(then)] == then and all(len(x) == 2 for x in now[len(then) :])


def test_each_stored_word_has_its_fields_and_their_defaults():
    """If this fails, keep the old form working, or else raise `keys.FORMAT` and convert older keys."""
    now = stored_keys.words()
    assert [name for name, then in STORED["words"].items() if not is_kept(now.get(name), then)] == []


def test_each_word_and_array_function_is_stored():
    """If this fails, run `tests/helpers/stored_keys.py`."""
    assert stored_keys.words().keys() <= STORED["words"].keys() and FUNCTIONS.keys() <= STORED["calls"].keys()


@pytest.mark.parametrize(
    ("now", "fine"),
    [
        ([["a"], ["b", 1], ["c", 2]], True),
        ([["a"], ["b", 1], ["c"]], False),
        ([["a"], ["b", 2]], False),
        ([["a"], ["renamed", 1]], False),
        (None, False),
    ],
)
def test_a_changed_node_would_be_seen(now, fine):
    assert is_kept(now, [["a"], ["b", 1]]) is fine


def test_the_operations_keep_their_schemas():
    need("torch")
    assert stored_keys.schemas() == list(STORED["schemas"].values())


def run(call, device="cpu"):
    """Return what a stored call gives now, and what it gave when it was stored."""
    torch = need("torch")
    need("tilewise.torch")
    tensors, outs, expected = (
        [
            torch.tensor(values, dtype=getattr(torch, dtype), device=device)
            for dtype, values in call.get(x, [])
        ]
        for x in ("tensors", "outs", "results")
    )
    arguments = call["key"], call["kinds"], tensors, call["integers"], call["floats"]
    if not outs:
        return torch.ops.tilewise.call(*arguments), expected
    torch.ops.tilewise.call_into(*arguments, [], outs)
    return outs, expected


@pytest.mark.parametrize("name", STORED["calls"])
def test_a_stored_call_gives_what_it_gave(name, device):
    need("torch").testing.assert_close(*run(STORED["calls"][name], device))


def rewritten(key, old, new):
    """Return a key with other data, and the checksum of that."""
    assert old in key
    return keys.write_key(json.loads(key.split(" ", 4)[4].replace(old, new)))


@pytest.mark.parametrize(
    "damage",
    [
        lambda key: key[:-9],
        lambda key: key.replace("[0,", "[1,"),
        lambda key: "",
        lambda key: "tw.softmax(None, None, ('src',), -1, False)",
        lambda key: rewritten(key, '"graph"', '"other"'),
        lambda key: rewritten(key, "node.Slice", "builtins.print"),
        lambda key: rewritten(key, "node.Slice", "operator.add"),
        lambda key: rewritten(key, '"sources":[0]', '"sources":[999]'),
        lambda key: rewritten(key, '"key"', '"lock"'),
        lambda key: rewritten(key, '"outputs"', '"others"'),
    ],
)
def test_a_damaged_key_is_refused(damage):
    call = STORED["calls"]["a fused block"]
    with pytest.raises(tw.InvalidArguments, match="damaged"):
        run(call | {"key": damage(call["key"])})


def test_a_key_of_a_newer_format_is_refused():
    with pytest.raises(tw.Unimplemented, match=r"Tilewise 9\.9 in format 99.*upgrade"):
        run(STORED["calls"]["softmax"] | {"key": "tilewise 99 9.9 whatever that holds"})


@pytest.mark.parametrize("number", [-0.0, 5e-324, 0.1, math.inf, -math.nan, 1, True, (1 << 64) - 1])
def test_a_number_keeps_its_type_and_its_bits(number):
    found = keys.from_data(keys.read_key(keys.write_key({"n": keys.to_data(number)}))["n"])
    assert type(found) is type(number) and struct.pack("d", found) == struct.pack("d", number)


@pytest.mark.parametrize("name", CASES)
def test_a_trace_and_its_gradients_are_data_and_come_back_the_same(name):
    function, *shapes = CASES[name]

    def with_gradients(*args):
        results = function(*args)
        return tw.vjp(function)(results, *args)

    specs = [tw.MemoryDesc(shape, "f64") for shape in shapes]
    trace, _ = trace_function(with_gradients, specs, None, flatten((tuple(specs), ()), []), (), None, None)
    for node, feed in trace.feeds.items():
        if feed and not feed.function and not isinstance(feed.value, NUMBERS):  # a captured array
            trace.feeds[node] = None
            specs.append(trace.flow.inputs[node])
    key = keys.write_key(trace_data(trace, []))
    assert re.findall('"local".{80}', key) == []
    back = trace_from_data(keys.read_key(key), specs, ())
    assert back.snapshot(None).structure == trace.snapshot(None).structure
    assert (back.flow.nodes, back.flow.infos) == (trace.flow.nodes, trace.flow.infos)
    assert repr((back.feeds, back.composite_calls)) == repr((trace.feeds, trace.composite_calls))  # for NaN
