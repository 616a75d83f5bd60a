"""Calls on PyTorch's tensors run on its threads, and stay safe around forks and other callers."""

from pathlib import Path

import pytest
from children import python, script
from conftest import need
from programs import QUIET, on_linux, run

pytestmark = on_linux
TENSORS = """
    import torch
    torch.set_num_threads(4)
    matrix = torch.ones(256, 256)

    def on_tensors(seed=0):
        x = np.arange(seed, seed + (1 << 20), dtype=np.float32)
        assert equal(tw.binary("add", torch.from_numpy(x), 1.0).numpy(), x + 1)
"""


@pytest.fixture(autouse=True)
def with_pytorch():
    need("torch")


def test_no_thread_is_started_or_ended_beside_pytorchs():
    code = """
        torch.ones(1 << 20).exp_()
        before = threads()
        for count in (4, 2, 4):
            tw.set_num_threads(count)
            on_tensors()
        assert threads() == before
        torch.set_num_threads(1)
        on_tensors()
        print(len(threads() - before))
    """
    assert run(script(TENSORS, code)) == "3"


def test_a_preloaded_runtime_is_the_one_that_both_libraries_use(tmp_path):
    """A copy of PyTorch's own runtime, under another name, stands for Intel's."""
    mapped = {Path(line.split()[-1]) for line in Path("/proc/self/maps").read_text().splitlines()}
    own = next(path for path in mapped if path.name.startswith("libgomp") and "torch" in path.parts)
    other = tmp_path / "libother.so"
    other.write_bytes(own.read_bytes().replace(b"\0libgomp", b"\0libpomg"))
    code = """
        torch.ones(1 << 20).exp_()
        before = threads()
        on_tensors()
        print(len(threads() - before))
        in_child(on_tensors)
    """
    assert run(script(TENSORS, code), LD_PRELOAD=other) == "0"


def test_a_pinned_team_runs_every_call_on_all_the_cpus():
    code = """
        cpus = tw.get_num_threads()
        import torch
        tw.set_num_threads(None)
        assert len(os.sched_getaffinity(0)) == 1 and tw.get_num_threads() == cpus
        torch.set_num_threads(4), tw.set_num_threads(4)
        torch.ones(1 << 20).exp_()
        before = threads()
        for count in (4, 4, 4, 4, 1):  # a repeated call takes a shortcut
            torch.set_num_threads(count)
            work()
        print(len(threads() - before))
    """
    assert run(code, TILEWISE_NUM_THREADS="", OMP_PROC_BIND="close", OMP_PLACES="threads") == "0"


def test_both_libraries_work_in_forked_children():
    code = """
        def generation(depth):
            on_tensors(depth), torch.ones(1 << 20).exp_()
            if depth < 2:
                in_child(lambda: generation(depth + 1))
            on_tensors(depth)

        generation(0)
        print("done")
    """
    assert run(script(TENSORS, code)) == "done"


def test_a_child_that_is_the_first_to_import_us_does_not_wait_for_lost_threads():
    code = """
        import os, signal, torch
        torch.set_num_threads(4)
        x = torch.ones(1 << 20).exp_()
        if not os.fork():
            signal.alarm(120)
            import tilewise as tw
            print(tw.binary("mul", x, 0.0).numpy().max(), flush=True)
            os._exit(0)
        assert os.wait()[1] == 0
    """
    assert python(*QUIET, "-c", script(code), TILEWISE_NUM_THREADS=4)[0] == "0.0\n"


def test_many_callers_between_products_and_forks():
    code = """
        keep_calling(lambda count: (matrix @ matrix, on_tensors(count)) if count < 60 else time.sleep(1))
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(on_tensors, range(30)))
        in_child(on_tensors)
        print("done", flush=True)
        os._exit(0)
    """
    assert run(script(TENSORS, code)) == "done"
