"""Life inside other people's programs: threads, forks, signals, exit and long runs."""

import os
import signal

import pytest
from children import finished, python, script, started
from conftest import need

import tilewise as tw
from tilewise.engines.cpu.threads import cpu_quotas

on_linux = pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="it looks at threads in /proc")

PRELUDE = """
    import faulthandler, itertools, os, signal, sys, threading, time
    from concurrent.futures import ThreadPoolExecutor
    import numpy as np
    import tilewise as tw

    def equal(a, b):
        "np.array_equal would take a handler's exception for a difference."
        return a.shape == b.shape and (a == b).all()

    def work(seed=0, columns=1024):
        "Enough work for several threads, checked."
        x = np.arange(seed, seed + 512 * columns, dtype=np.float32).reshape(512, columns)
        assert equal(tw.binary("add", x, float(seed)), x + seed)
        assert equal(tw.reorder(x.T), x.T)
        return seed

    def new_kernel(number):
        "Each number has a kernel of its own."
        types = "f4 f8 i1 i2 i4 i8 u1 u2 u4 u8".split()
        x, dtype = np.arange(100).astype(types[number % 10]), np.dtype(types[number // 10 % 10])
        assert equal(tw.binary("max", x, x[::-1].copy(), dtype=dtype), np.maximum(x, x[::-1]))

    def threads():
        return set(os.listdir("/proc/self/task"))

    def in_child(function):
        if not (child := os.fork()):
            faulthandler.register(signal.SIGALRM, chain=True)
            signal.alarm(120)  # shows where it hangs
            try:
                function()
                os._exit(0)
            except BaseException:
                sys.excepthook(*sys.exc_info())
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0

    def keep_calling(function):
        def loop():
            for count in itertools.count():
                begun.set()
                function(count)

        begun = threading.Event()
        threading.Thread(target=loop, daemon=True).start()
        begun.wait()
"""
QUIET = "-W", "ignore:This process:DeprecationWarning"  # Python warns of any fork with threads


def run(code, **variables):
    """What `code` prints. It must end well, and write nothing to stderr."""
    variables = {"TILEWISE_NUM_THREADS": 4} | variables
    out, err = python(*QUIET, "-c", script(PRELUDE, code), **variables)
    assert err == ""
    return out.strip()


def test_eight_threads_compile_and_call_at_once(tmp_path):
    code = """
        def calls(seed):
            barrier.wait()
            new_kernel(seed % 2)
            return sum(work(seed, 1024 + turn % 3) == seed for turn in range(20))

        barrier = threading.Barrier(8)
        sys.setswitchinterval(1e-5)
        print(sum(ThreadPoolExecutor(8).map(calls, range(8))))
    """
    assert run(code, TILEWISE_CACHE_DIR=tmp_path) == "160"


def test_eight_threads_share_one_primitive():
    code = """
        md = tw.MemoryDesc((300, 700), "f32")
        primitive = tw.engine().primitive_desc(tw.Reorder(md, tw.MemoryDesc(md.shape, "f64", "ba"))).create()

        def calls(seed):
            src, dst = np.random.default_rng(seed).random(md.shape, np.float32), np.empty(md.shape, order="F")
            bound, right = primitive.bind(src, dst=dst), 0
            for turn in range(100):
                src += 1
                bound() if turn % 2 else primitive.execute(src, dst=dst)
                right += np.array_equal(src, dst)
            return right

        print(sum(ThreadPoolExecutor(8).map(calls, range(8))))
    """
    assert run(code) == "800"


def test_a_call_releases_the_gil():
    code = """
        x = np.ones(1 << 20, np.float32)
        op = tw.Eltwise("tanh", tw.MemoryDesc(x.shape, "f32"))
        bound = tw.engine().primitive_desc(op).create().bind(x, dst=x)
        sys.setswitchinterval(1000)  # so the main thread runs only if the other lets go
        for call in (bound, lambda: tw.eltwise("tanh", x, out=x)):
            call()
            turns = list(range(10_000))

            def loop():
                while turns:
                    turns.pop()
                    call()

            (thread := threading.Thread(target=loop)).start()
            print(bool(turns))
            turns.clear()
            thread.join()
    """
    assert run(code).split() == ["True", "True"]


@on_linux
def test_children_forked_after_use_start_workers_of_their_own():
    code = """
        def generation(depth):
            before = threads()
            work(depth), new_kernel(depth)
            print(len(threads() - before), flush=True)
            if depth < 2:
                in_child(lambda: generation(depth + 1))
            work()

        generation(0)
    """
    assert run(code).split() == ["3"] * 3


@pytest.mark.parametrize(
    ("background", "forks"),
    [
        pytest.param("tw.eltwise('tanh', x, out=x)", 20, id="runs"),
        pytest.param("tw.eltwise('tanh', x[: count % 50_000])", 40, id="plans"),
    ],
)
def test_a_fork_while_another_thread(background, forks):
    code = f"""
        x = np.ones(1 << 22, np.float32)
        work(), tw.eltwise("tanh", x)
        keep_calling(lambda count: {background})
        for turn in range({forks}):
            in_child(lambda: work(turn, 1000))
        print("done")
    """
    assert run(code) == "done"


def test_a_fork_while_another_thread_loads_numba_or_compiles(tmp_path):
    code = """
        keep_calling(new_kernel)
        while "numba" not in sys.modules:
            time.sleep(0.001)
        for turn in range(6):
            in_child(lambda: new_kernel(99 - turn))
            time.sleep(0.02)
        print("done")
    """
    assert run(code, TILEWISE_CACHE_DIR=tmp_path) == "done"


def test_spawned_children(tmp_path):
    code = """
        if __name__ == "__main__":
            import multiprocessing
            from concurrent.futures import ProcessPoolExecutor

            work()
            with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
                print(*pool.map(work, range(4)))
    """
    (tmp_path / "main.py").write_text(script(PRELUDE, code))
    assert python(tmp_path / "main.py") == ("0 1 2 3\n", "")


def test_dataloader_workers_and_the_thread_settings_of_others():
    need("torch")
    code = """
        import numba, torch, warnings

        def settings():
            return torch.get_num_threads(), torch.get_num_interop_threads(), numba.config.NUMBA_NUM_THREADS

        torch.set_num_threads(3)
        before = settings(), dict(os.environ)
        tw.set_num_threads(5)
        work()
        images = torch.randint(256, (8, 256, 256, 3), dtype=torch.uint8)

        def collate(image):
            return tw.reorder(image.permute(2, 0, 1), dtype="f32")

        warnings.filterwarnings("ignore", "This DataLoader will create")
        options = dict(collate_fn=collate, num_workers=2, multiprocessing_context="fork")
        loader = torch.utils.data.DataLoader(images, batch_size=None, **options)
        for epoch in range(2):
            assert torch.equal(torch.stack(list(loader)), images.permute(0, 3, 1, 2).float())
        assert (settings(), dict(os.environ)) == before
        try:
            numba.threading_layer()
        except ValueError as error:
            print(error)
    """
    assert "not initialized" in run(code)


def test_flushing_subnormals_changes_no_result(tmp_path):
    if not need("torch").set_flush_denormal(False):
        pytest.skip("this CPU has no such mode")
    code = """
        import torch

        tiny, ones = np.arange(1 << 20, dtype=np.uint32).view(np.float32), np.ones(1 << 20, np.float32)
        low, half = np.float32(-95) * ones, np.arange(1024, dtype=np.uint16).view(np.float16)

        def results():
            arrays = {
                "double": tw.binary("add", tiny, tiny),
                "widen": tw.reorder(tiny, dtype="f64"),
                "narrow": tw.reorder(tiny, dtype="bf16"),
                "half": tw.reorder(half, dtype="f32"),
                "exp": tw.eltwise("exp", low),
                "log": tw.eltwise("log", tiny),
                "scalar": tw.binary("mul", ones, 1e-40),
            }
            return {name: array.tobytes() for name, array in arrays.items()}

        torch.set_flush_denormal(True)  # before anything is compiled, and before the workers start
        flushed = results()
        assert not (tiny + tiny).view(np.uint32).any(), "the caller's mode must be put back"
        torch.set_flush_denormal(False)
        assert flushed["double"] == (tiny + tiny).tobytes()
        print([name for name, found in results().items() if found != flushed[name]])
    """
    assert run(code, TILEWISE_CACHE_DIR=tmp_path) == "[]"


@on_linux
def test_idle_workers_sleep_and_wake_for_work():
    code = """
        def states():
            rows = [open(f"/proc/self/task/{n}/stat").read().rpartition(")")[2].split() for n in workers]
            return {row[0] for row in rows}, sum(int(row[11]) + int(row[12]) for row in rows)  # CPU ticks

        before = threads()
        work()
        workers = threads() - before
        while states()[0] != {"S"}:
            time.sleep(0.01)
        asleep = states()
        time.sleep(0.5)
        print(len(workers), states() == asleep)
        while states()[1] < asleep[1] + 3:
            work()
    """
    assert run(code) == "3 True"


@on_linux
def test_affinity_sets_the_thread_count_and_binds_the_workers():
    code = """
        from pathlib import Path
        from tilewise.engines.cpu.threads import cpu_quotas

        most = min(len(os.sched_getaffinity(0)), 256, *cpu_quotas(Path('/')))
        print(tw.get_num_threads() == most, flush=True)

        def confined():
            before = threads()
            work()
            print(tw.get_num_threads(), len(threads() - before))
            tw.set_num_threads(3)
            work()
            print([os.sched_getaffinity(int(task)) == cpu for task in threads() - before], flush=True)

        os.sched_setaffinity(0, cpu := {max(os.sched_getaffinity(0))})
        in_child(confined)
    """
    assert run(code, TILEWISE_NUM_THREADS="").splitlines() == ["True", "1 0", "[True, True]"]


@on_linux
def test_the_thread_count_applies_to_primitives_that_exist():
    code = """
        before = threads()
        for count in (1, None, np.int64(5), 2):
            tw.set_num_threads(count)
            work()
            print(tw.get_num_threads(), len(threads() - before))
    """
    assert run(code, TILEWISE_NUM_THREADS=3).splitlines() == ["1 0", "3 2", "5 4", "2 4"]


@pytest.mark.parametrize(
    ("groups", "files", "quotas"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, [2]),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000"}, [2]),
        ("0::/seen/from/the/host", {"cpu.max": "10000 100000"}, [1]),
        (
            "5:cpuset:/\n4:cpu,cpuacct:/x",
            {"cpu/x/cpu.cfs_quota_us": "300", "cpu/x/cpu.cfs_period_us": "100"},
            [3],
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
        (None, {}, []),
    ],
)
def test_a_containers_quota_is_found(groups, files, quotas, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups} if groups else {}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert list(cpu_quotas(tmp_path)) == quotas


def test_the_default_thread_count_keeps_within_the_quota():
    code = """
        from tilewise.engines.cpu import threads
        os.sched_getaffinity, threads.cpu_quotas = lambda pid: range(16), lambda root: [5, 3]
        print(tw.get_num_threads())
    """
    assert run(code, TILEWISE_NUM_THREADS="") == "3"


def test_small_thread_stacks_serve_callers_and_leave_workers_alone():
    code = """
        def calls():
            x = np.ones((2001, 2001), np.float32)
            return (tw.sum([x, x.T, x.T, x[::-1].T]) == 4).all() and (tw.reorder(x.T, dtype="f16") == 1).all()

        threading.stack_size(64 << 10)
        print(calls(), ThreadPoolExecutor(1).submit(calls).result(), threading.stack_size() >> 10)
    """
    assert run(code) == "True True 64"


def test_a_handler_may_raise_or_call_us_at_any_moment(tmp_path):
    code = """
        def handler(*_):
            if turn % 2:
                raise TimeoutError
            new_kernel(0)

        signal.signal(signal.SIGALRM, handler)
        sys.unraisablehook = id  # the handler may raise inside a finaliser
        raised = 0
        for turn in range(400):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.03 if turn < 12 else 2e-6 * turn)
                new_kernel(turn % 12), work(turn, 1 + turn % 40)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except TimeoutError:
                raised += 1
            new_kernel(turn % 12), work(turn, 1 + turn % 40)
        print(raised > 20, signal.getsignal(signal.SIGALRM) is handler)
    """
    assert run(code, TILEWISE_CACHE_DIR=tmp_path) == "True True"


@pytest.mark.parametrize("count", [0, -1, 1.5, "2", True])
def test_a_bad_thread_count_is_refused(count):
    with pytest.raises(tw.InvalidArguments, match="positive integer"):
        tw.set_num_threads(count)


def test_a_bad_thread_variable_is_named():
    _, err = python("-c", script(PRELUDE, "work()"), status=1, TILEWISE_NUM_THREADS="many")
    assert "TILEWISE_NUM_THREADS must be a positive integer, not 'many'" in err


def test_ctrl_c_stops_a_run_and_leaves_the_pool_usable():
    code = """
        work()
        for turn in range(10):
            try:
                print("running", flush=True)
                while True:
                    work()
            except KeyboardInterrupt:
                work(turn)
        print("done")
    """
    handler = "signal.signal(signal.SIGINT, signal.default_int_handler)"
    with started("-c", script(PRELUDE, handler, code), TILEWISE_NUM_THREADS=4) as process:
        for _ in range(10):
            assert process.stdout.readline() == "running\n"
            process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == "done\n" and finished(process) == ("", "")


def test_ctrl_c_during_a_compile_is_raised_and_breaks_nothing(tmp_path):
    code = """
        def interrupt(frame, event, arg):
            if event == "call" and place in f"{frame.f_code.co_filename}:{frame.f_code.co_name}":
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        # While Numba loads, before it has code, once it has, in a callback from LLVM, and on the way to disk.
        places = "npytypes.py add_llvm_module _finalize_final_module _object_compiled_hook mkstemp".split()
        for number, place in enumerate(places):
            try:
                sys.setprofile(interrupt)
                new_kernel(number)
                print("lost in", place)
            except KeyboardInterrupt:
                new_kernel(number)
        print(signal.getsignal(signal.SIGINT) is signal.default_int_handler)
    """
    assert run(code, TILEWISE_CACHE_DIR=tmp_path) == "True"


@pytest.mark.parametrize(
    "code",
    [
        pytest.param("work()", id="workers spin"),
        pytest.param("work(); keep_calling(work); time.sleep(0.05)", id="a daemon runs"),
        pytest.param("work(); keep_calling(new_kernel); time.sleep(0.05)", id="a daemon compiles"),
        pytest.param("import atexit; atexit.register(work)", id="an exit handler starts the pool"),
    ],
)
def test_exit_is_clean_while(code, tmp_path):
    assert run(f"{code}; print('done')", TILEWISE_CACHE_DIR=tmp_path) == "done"


def test_a_long_run_leaves_memory_flat():
    code = """
        import gc, resource
        from tilewise.engines.calls import cache
        from tilewise.engines.cpu import compiler

        x = np.random.default_rng(0).random((64, 256), np.float32)
        blend = tw.fuse(lambda a, weight: a * weight + 1)

        def run(shapes):
            for shape in shapes:
                view = x[: 2 + shape % 60, : 70 + shape // 60]
                for turn in range(20):
                    scale = 1 + shape + turn / 20
                    tw.quantize(view, scale), blend(view, scale)
            gc.collect()
            unit = 1 if sys.platform == "darwin" else 1024
            peak = unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            return peak, sys.getallocatedblocks(), len(compiler._loaded)

        first, last = run(range(1250)), run(range(1250, 2500))  # 50,000 calls each
        print(*(after - before for before, after in zip(first, last)))
        caches = [found for found in gc.get_objects() if type(found) is cache.Cache]
        assert max(len(found.entries) for found in caches) == 2 * cache.KEPT
    """
    nbytes, objects, kernels = map(int, run(code).split())
    assert nbytes < 4 << 20 and objects < 5000 and kernels == 0
