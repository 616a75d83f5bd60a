"""The partition stores a value where that is quicker than computing it again, and plans in linear time."""

import numpy as np
from support import count_calls, sample

import tilewise as tw


def kernels(function, *args):
    np.testing.assert_allclose(tw.fuse(function)(*args), function(*args), rtol=1e-4, atol=1e-4)
    return tw.fuse(function).compile(*args).kernels


def diffuse(u):
    p = np.pad(u, 1)
    return u + 0.1 * (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u)


def test_steps_of_a_stencil_move_what_they_would_one_at_a_time():
    u = sample((300, 301))
    (single,) = kernels(diffuse, u)
    four = kernels(lambda u: diffuse(diffuse(diffuse(diffuse(u)))), u)
    assert [kernel.nbytes for kernel in four] == [single.nbytes] * 4


def test_a_cheap_value_is_computed_again_and_a_costly_one_is_stored():
    def differences(function):
        return lambda x: (y := function(x))[2:] - 2 * y[1:-1] + y[:-2]

    x = sample(200_000) / 8
    assert len(kernels(differences(lambda x: x * x), x)) == 1
    assert len(kernels(differences(lambda x: np.tanh(np.sin(x))), x)) == 2
    assert len(kernels(differences(lambda x: np.tanh(np.sin(x))), x[:100])) == 1  # a launch would cost more


def test_a_costly_vector_is_stored_only_if_it_varies_along_the_rows():
    x, v = sample((500, 500)), sample(500) / 8
    assert len(kernels(lambda x, v: x * np.exp(v), x, v)) == 2
    assert len(kernels(lambda x, v: x * np.exp(v)[:, None], x, v)) == 1


def test_planning_reshapes_takes_work_in_proportion_to_their_number():
    def shuffled(count):
        def function(u):
            for _ in range(count):
                u = np.swapaxes(u, 0, 1).reshape(60, 90) * 0.5
            return u

        return function

    u = sample((60, 90))
    kernels(shuffled(12), u)
    few, many = (count_calls(lambda n=n: tw.fuse(shuffled(n)).compile(u)) for n in (6, 18))
    assert many < 4 * few
