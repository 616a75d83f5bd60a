"""Graphs of concats: nested, sharing inputs, and with seams inside blocks."""

import numpy as np
import pytest
from harness import budget
from strategies import for_random
from support import assert_same, count_calls, fetch, put, sample

import tilewise as tw


@pytest.fixture(scope="module")
def reference():
    """An engine that compiles nothing, so that many graphs can be tried."""
    engine = tw.Engine(0, tw.engine("cpu").implementation_list()[-2:-1])
    engine.kind = "reference"
    return engine


def on(engine, array, layout=None):
    return engine.create_memory(
        tw.MemoryDesc(array.shape, array.dtype, layout), put(tw.engine(), array, layout).handle
    )


def random_program(random, inputs, steps):
    """Concats along the channels, and sums of those that fit. The inputs of each are shared freely."""
    widths, program = list(inputs), []
    for _ in range(steps):
        picks = [random.randrange(len(widths)) for _ in range(random.choice((2, 2, 3)))]
        if sum(widths[n] for n in picks) < 12_000:
            program.append((picks, random.sample(picks, len(picks))))
            widths.append(sum(widths[n] for n in picks))

    def run(*values):
        values = list(values)
        for first, second in program:
            joined = [np.concatenate([values[n] for n in picks], 1) for picks in (first, second)]
            values.append(joined[0] - joined[1] * 2 if first != second else abs(joined[0]))
        return values[-1] + 0

    return run


def check_random_program(engine, place, random, steps):
    widths = [random.choice((1, 3, 16, 17, 100, 1000, 2051, 4096)) for _ in range(random.randint(1, 3))]
    arrays = [sample((2, width, 2), seed=width) for width in widths]
    layouts = "abc", "acb", "aBc16b", "aBc16b", "aBc48b", "aBc4b8b"
    run = random_program(random, widths, steps)
    found = tw.fuse(run)(
        *(place(engine, a, random.choice(layouts)) for a in arrays), layout=random.choice(layouts)
    )
    return found, run(*arrays)


def test_random_nests_of_concats_on_the_reference(reference):
    def check(random):
        found, expected = check_random_program(reference, on, random, random.randint(1, 6))
        assert_same(fetch(tw.engine().create_memory(found.desc, found.tobytes())), expected)

    for_random(budget(tw.engine(), 40), check, "nests")


def test_random_nests_of_concats(engine):
    for_random(
        budget(engine, 8, 2), lambda random: assert_same(*check_random_program(engine, put, random, 2))
    )


def test_a_seam_inside_a_block_at_thousands_of_channels(engine):
    a, b = sample((1, 3, 2, 2)), sample((1, 8192, 2, 2), seed=1)
    assert_same(
        tw.concat([put(engine, a, "nChw16c"), put(engine, b, "nChw16c")], 1), np.concatenate([a, b], 1)
    )


def test_concats_that_share_an_input_keep_within_a_kernels_operands():
    def join(head, groups):
        for _ in range(49):
            head = abs(head)
        return sum(np.concatenate([head, sum(group[1:], group[0])]) for group in groups)

    head, *rest = (sample((30, 60), seed=seed)[:, ::2] for seed in range(129))
    groups = [rest[start : start + 16] for start in range(0, 128, 16)]
    assert_same(tw.fuse(join)(head, groups), join(head, groups))
    assert not any("reference" in kernel.type for kernel in tw.fuse(join).compile(head, groups).kernels)


def doubling(x, pads):
    for pad in pads:
        x = np.concatenate([x, pad]) + np.concatenate([pad, x])
    return x


@pytest.mark.parametrize("graph", ["doubling", "crossing"])
def test_planning_grows_with_the_graph(reference, graph):
    def problem(size):
        if graph == "doubling":
            return doubling, (sample(2000) % 7, [np.zeros(2**n % 1001, np.float32) for n in range(size)])
        rows, columns = (
            [sample(shape, seed=n) for n in range(8 * size)] for shape in ((1, 8 * size), (8 * size, 1))
        )
        return (lambda rows, columns: np.concatenate(rows, 0) + np.concatenate(columns, 1)), (rows, columns)

    def work(size):
        function, args = problem(size)
        placed = [
            [on(reference, a) for a in arg] if isinstance(arg, list) else on(reference, arg) for arg in args
        ]
        found = tw.fuse(function)(*placed)
        assert found.tobytes() == function(*args).tobytes()
        return count_calls(lambda: tw.fuse(function).compile(*placed))

    assert work(18) < 4 * work(6)
