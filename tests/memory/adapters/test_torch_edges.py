"""PyTorch tensors whose storage changes under us, and calls that PyTorch would not record."""

import warnings

import numpy as np
import pytest
from children import python, script
from conftest import need

import tilewise as tw

CPU = tw.engine("cpu")
DESC = tw.MemoryDesc((64,), "f32")


@pytest.fixture
def torch():
    with warnings.catch_warnings(action="ignore"):
        yield need("torch")


def regrow(tensor):
    tensor.untyped_storage().resize_(0)
    others = [tensor.new_zeros(64) for _ in range(8)]  # one of them takes its place
    tensor.untyped_storage().resize_(256)
    return others


@pytest.mark.parametrize(
    "change",
    [
        lambda tensor: tensor.share_memory_(),
        lambda tensor: tensor.resize_(1 << 16),
        lambda tensor: tensor.untyped_storage().resize_(0),
        lambda tensor: tensor.untyped_storage().resize_(252),
        regrow,
    ],
)
def test_a_borrowed_tensor_that_moves_or_shrinks_is_refused(torch, change):
    tensor, out = torch.ones(64), np.zeros(64, np.float32)
    memory, primitive = CPU.create_memory(DESC, tensor), CPU.primitive_desc(tw.Reorder(DESC)).create()
    part, again = memory.view((64,), (0,)), CPU.create_memory(DESC, memory)
    calls = [
        primitive.bind(tensor, dst=out),
        primitive.bind(memory, dst=out),
        primitive.bind(out, dst=tensor),
        lambda: primitive.execute(out, dst=memory),
        *(lambda source=source: tw.reorder(source, out=out) for source in (memory, part, again)),
        memory.tobytes,
        memory.numpy,
        lambda: np.from_dlpack(memory),
    ]
    for call in calls * 3:
        call()
    before, kept = tensor.data_ptr(), change(tensor)
    assert tensor.data_ptr() != before, kept
    for call in calls:
        with pytest.raises(tw.InvalidArguments, match="moved or shrunk"):
            call()


def writers(engine, source, target):
    """Each way to write `target`, which is a tensor or a Memory."""
    primitive = engine.primitive_desc(tw.Eltwise("square", DESC)).create()
    fused, graph = tw.fuse(lambda x: x * x), tw.Graph()
    graph.output(tw.eltwise("square", graph.input(DESC)))
    compiled = graph.compile(engine)
    return {
        "function": lambda: tw.eltwise("square", source, out=target),
        "from the host": lambda: tw.reorder(np.full(64, 4, np.float32), out=target),
        "primitive": lambda: primitive.execute(source, dst=target),
        "bound": primitive.bind(source, dst=target),
        "fused": lambda: fused(source, out=target),
        "graph": lambda: compiled.execute(source, out=target),
    }


@pytest.mark.parametrize("held", ["tensor", "memory", "view", "memory of memory"])
def test_every_write_advances_the_version_and_no_read_does(torch, device, held):
    engine, source, target = tw.engine(device), *(torch.full((64,), 2.0, device=device) for _ in range(2))
    hold = {
        "tensor": lambda x: x,
        "memory": lambda x: engine.create_memory(DESC, x),
        "view": lambda x: engine.create_memory(DESC, x).view((64,), (0,)),
        "memory of memory": lambda x: engine.create_memory(DESC, engine.create_memory(DESC, x)),
    }[held]
    with torch.inference_mode():  # what is retained in it must still share the tensor's counter
        calls = writers(engine, hold(source), hold(target))
    for name, write in [*calls.items()] * 3:  # a repeated call takes a shortcut
        loss = (torch.ones_like(target, requires_grad=True) * target.zero_()).sum()
        write()
        assert (target == 4).all() and source._version == 0, name
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_moved_tensor_can_be_attached_again(torch):
    tensor = torch.ones(64)
    memory = CPU.create_memory(DESC, tensor)
    memory.attach(tensor.share_memory_().fill_(2))
    assert (memory.numpy() == 2).all()


@pytest.mark.parametrize("view", [lambda t: t, lambda t: t[60:], lambda t: t.view(8, 8).T, lambda t: t[3::4]])
def test_a_tensor_that_reaches_past_its_storage_is_refused(torch, view):
    whole = torch.ones(64)
    tensor = view(whole)
    good = tensor.clone()
    calls = [lambda: tw.eltwise("relu", good, out=tensor), lambda: tw.eltwise("relu", tensor)]
    for call in calls * 3:
        call()
    whole.untyped_storage().resize_(252)
    for call in calls:
        with pytest.raises(tw.InvalidArguments, match="past its storage, which has 252 bytes"):
            call()


@pytest.fixture(params=["function", "fused", "memory", "bound"])
def double(request, torch):
    """A call that has been repeated. The last two work on a tensor of their own."""
    own, fused = torch.ones(64), tw.fuse(lambda x: x * 2.0)
    memory = CPU.create_memory(DESC, own)
    bound = CPU.primitive_desc(tw.Binary("mul", DESC, 2.0)).create().bind(own, dst=own)
    call = {
        "function": lambda x: tw.binary("mul", x, 2.0),
        "fused": fused,
        "memory": lambda x: (tw.binary("mul", memory, 2.0, out=memory), own + x)[1],
        "bound": lambda x: (bound(), own + x)[1],
    }[request.param]
    for _ in range(3):
        call(torch.ones(64))
    return call


@pytest.mark.parametrize("tracer", ["jit.trace", "make_fx", "pre_dispatch", "fake"])
def test_a_call_that_a_tracer_would_miss_is_recorded_or_refused(torch, double, tracer, request):
    from torch.fx.experimental.proxy_tensor import make_fx

    x = torch.ones(64)
    if tracer != "jit.trace" and request.node.callspec.params["double"] in ("function", "fused"):
        with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
            assert isinstance(double(x), torch._subclasses.FakeTensor)
        assert (
            make_fx(lambda x: double(x), pre_dispatch=tracer == "pre_dispatch")(x)(x * 3).tolist() == [6] * 64
        )
        return
    with pytest.raises(tw.Unimplemented, match="fake" if tracer == "fake" else "is tracing"):
        if tracer == "jit.trace":
            torch.jit.trace(lambda x: double(x), x, check_trace=False)
        elif tracer == "fake":
            with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
                double(x)
        else:
            make_fx(lambda x: double(x), pre_dispatch=tracer == "pre_dispatch")(x)
    assert double(x).shape == (64,)


@pytest.mark.parametrize("transform", ["grad", "functionalize"])
def test_a_transform_that_would_wrap_the_result_is_refused(torch, transform):
    plain = torch.ones(64)
    with pytest.raises(tw.Error, match="no storage"):
        getattr(torch.func, transform)(lambda x: (tw.eltwise("relu", plain) * x).sum())(torch.ones(64))


def test_a_tangent_is_never_dropped(torch):
    forward_ad, x = torch.autograd.forward_ad, torch.ones(4)
    for call in [tw.fuse(lambda x: x * 2.0), lambda x: tw.binary("mul", x, 2.0)]:
        with forward_ad.dual_level():
            for _ in range(3):
                assert call(x).tolist() == [2] * 4
            with pytest.raises(tw.InvalidArguments, match="forward-mode gradient"):
                call(forward_ad.make_dual(x.clone(), x))


def test_modes_that_only_watch_change_nothing(torch, double):
    from torch.utils.flop_counter import FlopCounterMode

    for mode in (FlopCounterMode(display=False), torch.device("cpu"), torch.autocast("cpu")):
        with mode:
            assert double(torch.ones(64)).min() >= 2


def test_torch_compile_runs_our_calls(torch):
    fused = tw.fuse(lambda x: x * 3.0)
    compiled = torch.compile(lambda x: fused(tw.binary("mul", x + 1, 2.0)) + 1, backend="aot_eager")
    for size in (4, 4, 7, 9):
        x = torch.arange(float(size))
        assert torch.equal(compiled(x), (x + 1) * 6 + 1)


def test_a_sliced_dtensor_is_named(torch, tmp_path):
    code = f"""
        import torch, tilewise as tw
        from torch.distributed.tensor import DeviceMesh, Replicate, distribute_tensor

        torch.distributed.init_process_group("gloo", "file://{tmp_path}/store", rank=0, world_size=1)
        whole = distribute_tensor(torch.ones(64), DeviceMesh("cpu", [0]), [Replicate()])
        for tensor in (whole, whole[8:]):
            try:
                tw.reorder(tensor)
            except tw.InvalidArguments as error:
                print(error)
        print(tw.reorder(whole[8:].to_local()).sum().item())
    """
    *errors, total = python("-c", script(code))[0].splitlines()
    assert (
        errors == ["tw.reorder: src: the DTensor has no storage of its own (on cpu)"] * 2 and total == "56.0"
    )


def test_a_rocm_tensor_is_named(torch, monkeypatch):
    class OnRocm(torch.Tensor):
        device = torch.device("cuda", 0)

    monkeypatch.setattr(torch.version, "hip", "6.4")
    with pytest.raises(tw.InvalidArguments, match="src: the tensor is on a ROCm device"):
        tw.reorder(torch.ones(4).as_subclass(OnRocm))
