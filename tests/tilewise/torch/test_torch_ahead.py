"""The kernels of a graph's regions are compiled together, before its first call."""

import pytest
from conftest import need

torch = need("torch")

from compiling import assert_as_eager, compiled  # noqa: E402

import tilewise as tw  # noqa: E402
from tilewise.engines.cpu.compiler import TOOLCHAIN  # noqa: E402
from tilewise.torch import ahead, compiler  # noqa: E402


def two_regions(x, weight, state):
    hidden = torch.softmax(x.T[:, ::2] * 1.25 + x.T[:, 1::2].sin(), -1) @ weight
    state.mul_(0.75).add_(hidden.tanh())
    return (hidden.T.cos() - hidden.T.amax(0)).half()


def test_a_first_call_finds_all_its_kernels(device, monkeypatch):
    engine, compiled_ahead = tw.engine(device), []
    toolchain = TOOLCHAIN if device == "cpu" else engine.toolchain

    def compile_ahead(fusions):
        """The back end does so only for a GPU, but the CPU can stand in for one."""
        ahead.compile_on(engine, fusions) if device == "cpu" else ahead.compile_ahead(fusions)
        compiled_ahead.extend(fusions)
        monkeypatch.setattr(toolchain, "_look_up", lambda routine: pytest.fail(f"{routine!r:.300} is new"))

    tw.eltwise("abs", torch.ones(3, device=device))  # which loads the CPU's driver
    monkeypatch.setattr(compiler, "compile_ahead", compile_ahead)
    shapes = (74, 53), (37, 29), (53, 29)
    assert_as_eager(
        compiled(two_regions), two_regions, *(torch.randn(shape, device=device) for shape in shapes)
    )
    assert len(compiled_ahead) >= 2
