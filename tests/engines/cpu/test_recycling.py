"""Large results reuse memory that was dropped, and stay ordinary arrays."""

import pickle
import threading
import weakref

import numpy as np
import pytest
from children import python, script
from conftest import need

import tilewise as tw
from tilewise.engines.cpu.runtime.recycling import KEPT_BYTES

N = 1_500_001


def filled(value, count=N):
    return tw.binary("add", np.zeros(count, np.float32), value)


def test_a_large_result_is_an_ordinary_array():
    result = tw.reorder(np.arange(N * 2, dtype=np.float32).reshape(2, N), "ba")
    assert result.flags.owndata and result.flags.f_contiguous and result.ctypes.data % 4096 == 2048
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(result)), result)
    grown = filled(3.0)
    grown.resize(3 * N, refcheck=False)
    assert (grown[:N] == 3).all() and not grown[N:].any()
    grown.resize(5, refcheck=False)
    assert grown.tolist() == [3] * 5
    alive = weakref.ref(result)
    del result
    assert alive() is None
    assert np._core.multiarray.get_handler_name(np.empty(N)) == "default_allocator"


def test_memory_is_reused_once_its_last_view_has_gone():
    tw.engine("cpu").release_unused()
    view = filled(1.0)[5:]
    address, other = view.ctypes.data - 20, filled(2.0)
    assert other.ctypes.data != address and (view == 1).all()
    del view
    assert filled(3.0, N + 999).ctypes.data == address


def test_threads_never_share_a_block():
    wrong = []

    def work(value):
        held = []
        for turn in range(12):
            held = [*held[-1:], filled(value, N + 70_000 * turn)]
            wrong.extend(value for each in held if (each != value).any())

    threads = [threading.Thread(target=work, args=(float(n),)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


def test_a_result_that_cannot_be_allocated_is_an_error():
    with pytest.raises(tw.OutOfMemory, match="cannot allocate"):
        tw.eltwise("relu", np.broadcast_to(np.float32(1), (1 << 30, 1 << 28)))


def test_what_is_kept_is_bounded_and_can_be_released():
    code = script(
        """
        import numpy as np, tilewise as tw
        resident = lambda: int(open("/proc/self/statm").read().split()[1]) * 4096
        make = lambda: tw.eltwise("relu", np.broadcast_to(np.float32(1), (25_000_000,)))
        make(), tw.engine("cpu").release_unused()
        before, results = resident(), [make() for _ in range(9)]
        del results
        print(resident() - before)
        tw.engine("cpu").release_unused()
        print(resident() - before)
        freed_at_exit = make()
        """
    )
    kept, released = map(int, python("-c", code)[0].split())
    assert 200e6 < kept <= KEPT_BYTES and released < 20e6


@pytest.mark.parametrize("setting", [0, 1])
def test_huge_pages_are_asked_for_where_numpy_asks(setting):
    need("torch")
    code = script(
        """
        import numpy as np, torch, tilewise as tw

        def is_advised(array):
            middle, inside = array[array.size // 2 :].ctypes.data, False
            for first, *rest in map(str.split, open("/proc/self/smaps")):
                if not first.endswith(":"):
                    start, stop = (int(bound, 16) for bound in first.split("-"))
                    inside = start <= middle < stop
                elif inside and first == "VmFlags:":
                    return "hg" in rest

        x = np.ones(10_000_000, np.float32)
        print(*map(is_advised, (x, tw.eltwise("relu", x), tw.eltwise("relu", torch.from_numpy(x)).numpy())))
        """
    )
    numpys, *ours = python("-c", code, NUMPY_MADVISE_HUGEPAGE=setting)[0].split()
    assert ours == [numpys] * 2 and (setting or numpys == "False")
