"""Equal nodes are one value of the dataflow, whichever front end adds them."""

import numpy as np
from conftest import need
from support import assert_same, sample

import tilewise as tw
from tilewise.primitives import ops

DESC = tw.MemoryDesc((4, 8), "f32")


def test_equal_operations_give_one_value_and_others_do_not():
    x = ops.GraphBuilder().input(DESC)
    assert ops.softmax(ops.roll(x, [1], [0])).node == ops.softmax(ops.roll(x, [1], [-2])).node
    different = [ops.binary("mul", x, number) for number in (0.0, -0.0, 0, False)]
    assert len({value.node for value in different}) == 4


def test_a_fused_function_computes_what_it_spells_twice_once():
    x, twice = sample((4, 8)), tw.fuse(lambda x: (np.exp(x) + x.sum(), np.exp(x) + x.sum()))
    listing = str(twice.compile(x))
    assert listing.count("= exp(") == listing.count("= reduce_sum(") == 1
    first, second = twice(x)
    assert not np.shares_memory(first, second)
    assert_same(first, second)


def test_a_node_that_was_taken_back_is_not_found_again():
    graph = tw.Graph()
    x = graph.input(DESC)
    assert graph.validate(tw.eltwise, "abs", x) is None
    graph.output(tw.eltwise("square", x))
    graph.output(tw.eltwise("abs", x))
    values = sample((4, 8))
    assert_same(graph.compile().execute(values)[1], abs(values))


def test_a_users_kernel_runs_as_often_as_it_is_called():
    calls = []

    def run(src, dst, stream):
        calls.append(0)
        dst.numpy()[...] = len(calls)

    count = tw.CustomKernel("count", lambda src: src, run)
    assert_same(tw.fuse(lambda x: count(x) + count(x))(sample((4, 8))), np.full((4, 8), 3, np.float32))


def test_two_tensors_that_are_given_one_value_are_both_written():
    torch = need("torch")

    def fill(a, b, x):
        a.copy_(x * 2 + 1)
        b.copy_(x * 2 + 1)

    a, b, x = torch.zeros(3, 5000).unbind()
    a, b, x = a.clone(), b.clone(), x + 2
    torch.compile(fill, backend="tilewise")(a, b, x)
    assert a.eq(5).all() and b.eq(5).all()
