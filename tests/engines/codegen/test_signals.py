"""Signals, and exit at any moment."""

import signal

import pytest
from children import finished, script, started
from programs import PRELUDE, run


def test_a_handler_that_raises_just_as_a_compile_ends_is_put_back():
    code = """
        from tilewise.engines.codegen.compile_lock import compiling

        def handler(*_):
            raise TimeoutError

        def interrupt(frame, event, arg):
            if event == "call" and frame.f_code.co_qualname == "_BaseExitStack.__init__":
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

        signal.signal(signal.SIGINT, handler)
        try:
            with compiling():
                sys.setprofile(interrupt)
        except TimeoutError:
            print(signal.getsignal(signal.SIGINT) is handler)
    """
    assert run(code) == "True"


def test_a_handler_may_raise_or_call_us_at_any_moment(tmp_path):
    code = """
        def handler(*_):
            if turn % 2:
                raise TimeoutError
            new_kernel(0)

        signal.signal(signal.SIGALRM, handler)
        sys.unraisablehook = id  # the handler may raise inside a finaliser
        raised, took = 0, 0.03
        for turn in range(400):
            try:  # the first turns compile; the rest are interrupted at each twentieth of a warm turn
                signal.setitimer(signal.ITIMER_REAL, 0.03 if turn < 12 else took * (1 + turn // 20) / 20)
                new_kernel(turn % 12), work(turn, 1 + turn % 40)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except TimeoutError:
                raised += 1
            start = time.perf_counter()
            new_kernel(turn % 12), work(turn, 1 + turn % 40)
            took = time.perf_counter() - start
        print(raised > 20, signal.getsignal(signal.SIGALRM) is handler)
    """
    assert run(code, TILEWISE_CACHE_DIR=tmp_path) == "True True"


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
        # While Numba loads, before it optimises, before it has code, on the way to disk, and during linking.
        compiling = ["npytypes.py", "numba_internals.py:optimise", "numba_internals.py:emit"]
        places = [*compiling, "mkstemp", "add_object_file"]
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
