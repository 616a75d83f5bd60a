"""One peer in a process of its own, so that its thread pool, or its crash, touches no other."""

import contextlib
import importlib
import os
import subprocess
import sys
import traceback
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import Any

import numpy as np

from ..peers import MODULES, Job, Setup, onednn
from ..workloads.layer_cases import Layer
from ..workloads.table import Row
from . import layer_reference
from .data import POISON, random_block, tile
from .devices import device
from .reference import WrongResult
from .suite import ROOT, describe
from .timing import median_seconds, settle

TIMEOUT = 120  # Seconds for any one answer, compiling included.


class Server:
    """The worker's side: each method is a request, and returns its answer."""

    def start(self, setup: Setup) -> dict[str, Any]:
        self.setup, self.settles = setup, False
        self.peer = importlib.import_module(f"benchmarks.peers.{MODULES[setup.peer]}")
        self.device = device(setup.device)
        self.clock = self.device.clock
        return {"version": self.peer.start(setup), "device": self.device.name}

    def prepare(self, row: Row, reference_path: str) -> dict[str, Any]:
        self.job = self.buffers = None
        self.device.release()
        self.buffers = [self.device.empty(t.nbytes, self.setup.offset) for t in (*row.srcs, row.dst)]
        *srcs, dst = self.buffers
        for seed, (raw, tensor) in enumerate(zip(srcs, row.srcs, strict=True)):
            tile(raw, self.device.upload(random_block(tensor, seed)))
        dst[:] = POISON
        self.job = self.peer.prepare(row, srcs, dst, self.setup)
        returned = self.job.run()
        self.device.wait()
        self.device.check(row, srcs, self.job.fetch(returned) if self.job.fetch else dst, reference_path)
        return {"implementation": self.job.implementation}

    def prepare_function(self, problem: Any, reference_path: str) -> dict[str, Any]:
        """`problem` is an `everyday.Problem`. That module imports this one."""
        self.job, self.settles = None, True
        function, args, kwargs = problem.load()
        self.job = Job(partial(self.peer.everyday(function), *args, **kwargs))
        for _ in range(2):  # A compiler's first call may take another path than those that are timed.
            problem.check(self.job.run(), reference_path)
        settle()
        return {"implementation": ""}

    def prepare_program(self, problem: Any, reference_path: str) -> dict[str, Any]:
        """`problem` is a `whole_programs.Problem`. That module imports this one."""
        from ..suites.whole_programs import clock_on_copies

        self.job, self.settles = None, True
        function, args = problem.load(on_gpu=self.setup.device == "cuda")
        self.job = Job(self.peer.everyday(function))
        self.clock = partial(clock_on_copies, args, self.device.wait)
        problem.check(problem.outcome(self.job.run, args), reference_path)
        settle()
        return {"implementation": ""}

    def prepare_layer(self, layer: Layer, reference_path: str) -> dict[str, Any]:
        """A peer's layers are in a module of their own. On a GPU, the reference is computed here."""
        self.job = self.buffers = None
        self.device.release()
        self.buffers = raw = layer_reference.buffers(layer, self.device, self.setup.offset)
        self.job = importlib.import_module(f"{self.peer.__name__}_layers").prepare(layer, raw, self.setup)
        returned = self.job.run()
        self.device.wait()
        found = [layer_reference.logical(raw[name], tensor) for name, tensor in layer.outputs.items()]
        if self.setup.device == "cuda":
            wanted = layer_reference.expected(layer, raw)
        else:
            wanted = list(np.load(reference_path).values())
        layer_reference.check(layer, self.job.fetch(returned) if self.job.fetch else found, wanted)
        del found, wanted
        self.device.release()
        return {"implementation": self.job.implementation}

    def time(self, budget: float) -> dict[str, Any]:
        seconds = median_seconds(self.job.run, budget, self.clock)
        if self.settles:  # The next peer starts on this answer, and needs the cores that idle pools spin on.
            settle()
        return {"seconds": seconds}


def _failure(error: Exception, setup: Setup) -> dict[str, Any]:
    ours = setup.peer.startswith("tilewise")
    if isinstance(error, ImportError | NotImplementedError) and not ours:
        return {"declined": str(error)}
    if ours and not isinstance(error, ImportError | WrongResult):
        traceback.print_exception(error)
    try:
        device(setup.device).wait()
    except Exception:
        # A fault on a GPU leaves its context unusable: the next row needs a new process.
        return {"failed": describe(error), "restart": True}
    return {"failed": describe(error)}


def serve(connection: Connection) -> None:
    server = Server()
    while True:
        method, args = connection.recv()
        try:
            answer = getattr(server, method)(*args)
        except Exception as error:
            answer = _failure(error, server.setup)
        connection.send(answer)


class Worker:
    """The driver's side. Sending and receiving are apart so that all peers can prepare a row at once."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self._spawn()

    def _spawn(self) -> None:
        self.connection, theirs = Pipe()
        threads = str(self.setup.threads)
        env = os.environ | {"OMP_NUM_THREADS": threads, "NUMEXPR_MAX_THREADS": threads}
        env |= {
            "TORCHINDUCTOR_COMPILE_THREADS": "1"
        }  # A pool takes longer to start than one kernel to build.
        env |= {"NUMBA_NUM_THREADS": threads} if self.setup.peer == "njit" else {}
        env |= onednn.environment() if self.setup.peer == "oneDNN" else {}
        command = [sys.executable, "-m", __name__, str(theirs.fileno())]
        self.process = subprocess.Popen(command, cwd=ROOT, env=env, pass_fds=[theirs.fileno()])
        theirs.close()
        self.send("start", self.setup)

    def send(self, method: str, *args: object) -> None:
        if self.process.returncode is not None:
            self._spawn()
            self.receive()
        with contextlib.suppress(OSError):  # If the process is dead, `receive` says so.
            self.connection.send((method, args))

    def receive(self) -> dict[str, Any]:
        try:
            late = {"failed": f"no answer in {TIMEOUT} s", "restart": True}
            answer = self.connection.recv() if self.connection.poll(TIMEOUT) else late
        except (EOFError, OSError):
            answer = {"failed": f"its process ended with status {self.process.wait()}", "restart": True}
        if answer.pop("restart", False):
            self.close()
        return answer

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()


if __name__ == "__main__":
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        serve(Connection(int(sys.argv[1])))
