"""Small programs that use the library, each run in a process of its own."""

import os

import pytest
from children import python, script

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
