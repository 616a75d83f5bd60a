"""Engines and optional libraries. In CI only the lack of a GPU may skip a test."""

import gc
import importlib
import os

import pytest
from hypothesis import HealthCheck, settings

import tilewise as tw
from tilewise.engines.calls import site
from tilewise.fuse.function import Fused
from tilewise.jit.frames import JitCall
from tilewise.jit.regions.region import Region

# PoCL would compile each kernel again for every size of work group.
os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
# JAX would take most of a GPU's memory from the other workers.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# PyTorch's idle threads would spin on the cores of other workers.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
gc.set_threshold(50_000)  # at Python's own, a 16th of the suite's time goes to collecting
IN_CI = bool(os.environ.get("CI"))
# Naming engines here runs the shared tests on just those, and makes a missing one a failure.
ASKED = os.environ.get("TILEWISE_TEST_ENGINES", "").replace(",", " ").split()

settings.register_profile(
    "tilewise", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("tilewise")


def pytest_collection_finish():
    gc.freeze()


def need(module):
    """An optional dependency."""
    return importlib.import_module(module) if IN_CI else pytest.importorskip(module)


def need_engine(kind):
    if tw.engine_factory(kind).count() == 0 and kind not in ASKED and not (IN_CI and kind != "cuda"):
        pytest.skip(f"there is no {kind} device")
    return tw.engine(kind)


@pytest.fixture(scope="session", params=ASKED or ["cpu", "opencl", "cuda"])
def engine(request):
    return need_engine(request.param)


@pytest.fixture(scope="session", params=ASKED or ["cpu", "cuda"])
def quick_engine(request):
    """An engine that compiles quickly. OpenCL is left out, unless it is asked for by name."""
    return need_engine(request.param)


@pytest.fixture
def plannings(monkeypatch):
    """Grows by one each time that a call is not served by a recipe."""
    noted, planned = [], site.CallSite._plan_call
    monkeypatch.setattr(site.CallSite, "_plan_call", lambda *args: noted.append(0) or planned(*args))
    return noted


@pytest.fixture
def traces(monkeypatch):
    """Grows by one each time that a fused function is traced."""
    noted, trace = [], Fused._trace_arguments
    monkeypatch.setattr(Fused, "_trace_arguments", lambda *args: noted.append(0) or trace(*args))
    return noted


@pytest.fixture
def regions(monkeypatch):
    """Grows by one each time that a region of a jitted function runs as kernels."""
    noted, run = [], Region.run
    monkeypatch.setattr(Region, "run", lambda *args: run(*args) or noted.append(0) or "")
    return noted


@pytest.fixture
def forced(monkeypatch):
    """Makes kernels of all regions, however small their arrays."""
    monkeypatch.setattr(JitCall, "is_forced", True)


@pytest.fixture(params=["unforced", "forced"])
def either_mode(request, monkeypatch):
    monkeypatch.setattr(JitCall, "is_forced", request.param == "forced")


@pytest.fixture
def torch():
    return need("torch")


@pytest.fixture
def cupy():
    need_engine("cuda")
    return need("cupy")


@pytest.fixture(params=[kind for kind in ASKED or ["cpu", "cuda"] if kind != "opencl"])
def device(request):
    """Of PyTorch's tensors."""
    return need_engine(request.param).kind
