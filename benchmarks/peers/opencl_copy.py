"""The OpenCL driver's own buffer copy, which sets the limit on that engine."""

from functools import partial

import pyopencl as cl

from ..harness.data import Array
from ..harness.devices import device
from ..workloads.table import Row
from . import Job, Setup


def start(setup: Setup) -> str:
    return cl.VERSION_TEXT


def prepare(row: Row, srcs: list[Array], dst: Array, setup: Setup) -> Job:
    if row.op != "reorder" or row.srcs[0] != row.dst:
        raise NotImplementedError("it only copies")
    queue = device("opencl").queue
    source, target = (cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, dst.nbytes) for _ in range(2))
    cl.enqueue_copy(queue, source, srcs[0])

    def fetch(_: object) -> Array:
        cl.enqueue_copy(queue, dst, target)
        return dst

    return Job(partial(cl.enqueue_copy, queue, target, source), fetch)
