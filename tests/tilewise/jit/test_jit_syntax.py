"""All of Python's statements work under `tw.jit`, with the user's own lines in a traceback."""

import asyncio
import contextlib
import functools
import importlib
import sys
import traceback
import warnings

import numba
import numpy as np
import pytest
from same import assert_alike, assert_as_numpy, defined
from support import sample

import tilewise as tw

pytestmark = pytest.mark.usefixtures("either_mode")
SIZE = 70_001  # Large enough for kernels when they are not forced.
CALLS = 0


def loops(x):
    total, rounds = x * 0, 0
    for k in range(40):
        if k % 3 == 0:
            continue
        total = total + (x * k - 1) * 2
        if total.max() > 9000:
            break
    else:
        total = -total
    while (total * total - 1).max() > 1e4:
        total = total / 2 + x * 0
        rounds += 1
    else:
        rounds += 100
    return total, k, rounds


def nested_loops(x):
    found = []
    for row in range(3):
        for column in range(20):
            if column > 2 * row:
                break
            x = (x + row) * 1 - column
        else:
            return None
        found.append((x * 2 + 1).sum())
    for found_nothing in ():
        return found_nothing
    return x, found


def handlers(x, index=10**9):
    log = []
    for divisor in (0, 2, 0):
        try:
            y = x * 2 + 1
            y = y * (1 / divisor) + x
            y = y - x[index]
        except ZeroDivisionError:
            log.append(y * 3 - 1)
        except IndexError as error:
            log.append((y + 1, str(error)))
        else:
            log.append(None)
        finally:
            log.append(y.max())
    return log


@contextlib.contextmanager
def shifted(x):
    x += 1
    try:
        yield x * 2 + 1
    finally:
        x -= 1


def contexts(x):
    with shifted(x) as y, np.errstate(divide="ignore"):
        z = np.floor(y / (x * 0 + 2)) + x
    with contextlib.suppress(KeyError):
        z = z * 2 + 1
        z = {}["missing"] + z
    return z - x


def smoothing(x):
    for _ in range(3):
        x = (x + np.roll(x, 1)) * 0.5
        gain = yield x
        x = x * (gain or 1) + 1
    return x


def generators(x):
    steps = smoothing(x)
    return next(steps), steps.send(2), [each * 2 - 1 for each in steps], sum(x * k for k in range(4))


def closures(x):
    scale = x * 2 + 1

    def grow(by):
        nonlocal scale
        scale = scale * by + 1

    late = [lambda: scale - 1]
    grow(2), grow(3)
    scale = scale * 2 - x
    return late[0](), (lambda y, k=3, *, j=x: y * k + j)(scale)


class Base:
    gain = 2

    def apply(self, x):
        return x * self.gain + 1


class Derived(Base):
    def __init__(self, x):
        self.__offset = x * 3 - 1

    def apply(self, x):
        return super().apply(x) * 2 + self.__offset

    @classmethod
    def of(cls, x):
        return cls(x * cls.gain + 1)

    @staticmethod
    def twice(x):
        return x + x


def classes(x):
    class Local(Derived):
        gain = 4

    return Local.of(x).apply(Local.twice(x) - 1), functools.partial(Base().apply, x=x)()


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        global CALLS
        CALLS += 1
        return function(*args, **kwargs) * 2 + 1

    return wrapper


@logged
def decorated(x, /, *rest, gain=2, **options):
    return (x * gain + len(rest)) * options.get("k", 3)


def patterns(x, option=("scale", 2)):
    match option:
        case ("scale", int(k)) if (y := x * k + 1).max() > 0:
            first, *others = y, (y * 2 - 1) * y, y * 3 + x
            return f"{first.sum():.1f}", {n: each + n for n, each in enumerate(others)}
    return None


def recursive(x, depth=3):
    return x * 2 + 1 if not depth else recursive(x * 2 - 1, depth - 1) - recursive(x + 1, depth - 1)


@numba.njit
def running_maximum(x):
    found = x.copy()
    for n in range(1, len(x)):
        found[n] = max(found[n], found[n - 1])
    return found


def libraries(x):
    import scipy.ndimage

    y = running_maximum(x * 2 + 1) * 2 - x
    y = scipy.ndimage.maximum_filter1d(y * 2 + 1, 3) - np.sort(x * x + 1)
    del x
    return np.cumsum(y > 0) * 2 + 1


@pytest.mark.parametrize(
    "function",
    [
        loops,
        nested_loops,
        handlers,
        contexts,
        generators,
        closures,
        classes,
        decorated,
        patterns,
        recursive,
        libraries,
    ],
)
def test_it_gives_what_python_gives_with_kernels(function, regions):
    compiled = tw.jit(function)
    for seed in range(2):
        assert_as_numpy(compiled, sample(SIZE, np.float64, seed), slack=0)
    assert regions


def test_a_generator_and_a_coroutine_may_be_jitted_themselves(regions):
    async def delayed(x):
        y = (x * 2 + 1) * x
        await asyncio.sleep(0)
        return (y - x) * 3

    x = sample(SIZE)
    assert_alike(list(tw.jit(smoothing)(x)), list(smoothing(x)))
    assert_alike(asyncio.run(tw.jit(delayed)(x)), asyncio.run(delayed(x)))
    assert regions


def test_a_function_sees_its_own_variables():
    def function(x):
        y = x * 2 + 1
        z = y * y
        return sorted(locals()), eval("y + z")

    assert_as_numpy(tw.jit(function), sample(SIZE))


def test_a_name_with_no_value_raises():
    def function(x, is_set):
        if is_set:
            y = x * 2 + 1
        return (x * 2 + 1) * y

    assert_as_numpy(tw.jit(function), sample(SIZE), True)
    with pytest.raises(UnboundLocalError, match="'y'"):
        tw.jit(function)(sample(SIZE), False)


def mismatched(x, other):
    return (x * 2 + 1) * other


def outer(x):
    x += x * 2 + 1
    y = np.sqrt(abs(x)) + 1
    return mismatched(y, x[1:]) - 1


def test_an_error_has_the_users_lines_and_follows_the_writes_before_it():
    seen = []
    for function in (outer, tw.jit(outer)):
        with pytest.raises(ValueError, match="broadcast") as caught:
            function(x := sample(SIZE))
        frames = [each for each in traceback.extract_tb(caught.tb)[1:] if each.filename == __file__]
        seen.append(([(each.name, each.lineno, each.colno, each.end_colno) for each in frames], x))
    assert len(seen[0][0]) == 2
    assert_alike(*seen)


@pytest.mark.parametrize("action", ["raise", "call"])
def test_numpy_does_the_work_under_an_errstate_that_asks_for_more_than_a_warning(action):
    compiled, noted = tw.jit(lambda x: np.log(x * x - 1) * 2 + 1), []
    with warnings.catch_warnings(action="ignore"):
        compiled(np.ones(SIZE))
    with np.errstate(all=action, call=lambda *_: noted.append(0)), contextlib.suppress(FloatingPointError):
        compiled(np.ones(SIZE))
        assert noted == [0]


def test_a_notebooks_cell_is_compiled(regions):
    assert_as_numpy(
        tw.jit(defined("import numpy\ndef f(x):\n    return numpy.abs(x * 2 + 1) - x\n")), sample(SIZE)
    )
    assert regions


def test_two_lambdas_on_one_line_are_told_apart(regions):
    for function in (lambda x: (x * 2 + 1) * x, lambda x: (x * 3 + 1) * x):
        assert_as_numpy(tw.jit(function), sample(SIZE))
    assert len(regions) == 2


def test_a_function_with_no_source_runs_as_it_is_and_warns_once():
    compiled = tw.jit(eval("lambda x: x * 2 + 1"))
    with pytest.warns(UserWarning, match="source cannot be found") as caught:
        for _ in range(2):
            assert_as_numpy(compiled, sample(SIZE))
    assert [each.filename for each in caught] == [sys.modules["same"].__file__]


def test_a_file_that_was_edited_since_its_import_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (path := tmp_path / "edited.py").write_text("def f(x):\n    return (x * 2 + 1) * x\n")
    function = importlib.import_module("edited").f
    del sys.modules["edited"]
    path.write_text("def f(x):\n    return (x * 3 + 1) * x\n")
    with pytest.warns(UserWarning, match="changed"):
        assert_as_numpy(tw.jit(function), sample(SIZE))
