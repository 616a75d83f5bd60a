"""numexpr, on the fused rows and the everyday functions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numexpr
import numpy as np

from ..harness.data import Array, view
from ..workloads.table import STEP, Row
from . import Job, Setup


def start(setup: Setup) -> str:
    numexpr.set_num_threads(setup.threads)
    return numexpr.__version__


def everyday(function: Callable[..., Any]) -> Callable[..., Any]:
    from . import everyday_expressions

    return getattr(everyday_expressions, function.__name__)


def prepare(row: Row, srcs: list[Array], dst: Array, setup: Setup) -> Job:
    names = dict(zip("abcd", map(view, srcs, row.srcs), strict=False))
    # Literals would be doubles, and would widen the whole expression.
    names |= {"step": np.float32(STEP), "low": np.float32(0), "high": np.float32(127)}
    if row.op == "normalise":
        text, names["a"] = "(a - b) / c", names["a"][:, ::-1]
    elif row.op == "residual":
        text = "round(minimum(maximum((a * b + c + d) / step, low), high))"
    else:
        raise NotImplementedError("no bf16" if row.op == "swiglu" else "only fused rows are compared")
    return Job(partial(numexpr.evaluate, text, names, out=view(dst, row.dst), casting="unsafe"))
