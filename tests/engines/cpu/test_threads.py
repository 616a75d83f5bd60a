"""Callers on many threads, and the workers that serve them."""

import pytest
from children import python, script
from programs import PRELUDE, on_linux, run

import tilewise as tw
from tilewise.memory.system import cpu_quotas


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
        from tilewise.memory.system import cpu_quotas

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
        from tilewise.memory import system
        os.sched_getaffinity, system.cpu_quotas = lambda pid: range(16), lambda root: [5, 3]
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


@pytest.mark.parametrize("count", [0, -1, 1.5, "2", True])
def test_a_bad_thread_count_is_refused(count):
    with pytest.raises(tw.InvalidArguments, match="positive integer"):
        tw.set_num_threads(count)


def test_a_bad_thread_variable_is_named():
    _, err = python("-c", script(PRELUDE, "work()"), status=1, TILEWISE_NUM_THREADS="many")
    assert "TILEWISE_NUM_THREADS must be a positive integer, not 'many'" in err
