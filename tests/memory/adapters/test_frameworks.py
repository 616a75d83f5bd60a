"""The arrays of PyTorch, JAX, ml_dtypes and any DLPack producer."""

import gc
import warnings

import ml_dtypes
import numpy as np
import pytest
from children import python, script
from conftest import need
from support import assert_same, peak_bytes, put, sample

import tilewise as tw

CPU = tw.engine("cpu")
ROW = tw.MemoryDesc((4,), "f32")
NARROW = ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "uint16", "bool"]


@pytest.fixture
def jax():
    jax = need("jax")
    with jax.default_device(jax.devices("cpu")[0]):
        yield jax


@pytest.mark.parametrize("name", NARROW)
def test_torch_types_go_in_and_come_out(torch, name):
    dtype, x = getattr(torch, name), torch.arange(40.0)
    narrow = tw.reorder(x, dtype=dtype)
    assert narrow.dtype == dtype
    assert torch.equal(narrow.float(), x.to(dtype).float())
    assert torch.equal(tw.reorder(narrow, dtype="f32"), narrow.float())


def test_torch_layouts(torch):
    x = torch.from_numpy(sample((2, 3, 4, 5)))
    last = tw.reorder(x, "nhwc")
    assert last.is_contiguous(memory_format=torch.channels_last)
    assert tw.eltwise("relu", last).stride() == last.stride()
    for view in (last, x[1, 1:, ::2], x[:, :1].expand(2, 7, 4, 5), x[0, 0, 0, 1], x[:0]):
        assert torch.equal(tw.reorder(view), view)
    assert type(tw.binary("add", x, x.numpy())) is torch.Tensor
    assert type(tw.binary("add", x.numpy(), x)) is np.ndarray


def test_torch_results_ignore_the_default_device(torch):
    x = torch.ones(4)
    with torch.device("meta"):
        result = tw.reorder(x)
    assert torch.equal(result, x)


def test_lazy_flags_give_the_right_value_or_a_refusal(torch):
    x, primitive = torch.arange(4.0), CPU.primitive_desc(tw.Reorder(ROW)).create()
    for lazy, expected in [(torch._neg_view(x), -x), (torch._efficientzerotensor(4), torch.zeros(4))]:
        assert torch.equal(tw.reorder(lazy), expected)
        with pytest.raises(tw.InvalidArguments, match=r"out: .*laz"):
            tw.reorder(x, out=lazy)
        with pytest.raises(tw.InvalidArguments, match=r"input 0: .*laz"):
            primitive.bind(lazy, dst=torch.empty(4))
        with pytest.raises(tw.InvalidArguments, match="laz"):
            CPU.create_memory(ROW, lazy)
    assert torch.equal(tw.reorder(torch.complex(x, x).conj().imag), -x)


def test_gradients_are_never_dropped_silently(torch):
    weight = torch.nn.Parameter(torch.ones(4))
    with torch.no_grad():
        assert type(tw.binary("add", weight, 1.0)) is torch.Tensor
        assert tw.binary("add", weight, 1.0, out=weight) is weight
    assert weight.tolist() == [2] * 4
    assert tw.binary("add", weight, 1.0).requires_grad
    with pytest.raises(tw.InvalidArguments, match=r"a: .*gradient"):
        tw.binary("add", weight, 1.0, out=torch.ones(4))
    with pytest.raises(tw.InvalidArguments, match=r"out: .*gradient"):
        tw.reorder(torch.ones(4), out=weight)


def test_autograd_notices_that_a_saved_tensor_was_written(torch):
    saved = torch.ones(4)
    loss = (torch.ones(4, requires_grad=True) * saved).sum()
    tw.binary("add", saved, 1.0, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode(torch):
    with torch.inference_mode():
        x = tw.binary("add", torch.ones(4), 1.0)
        tw.binary("add", x, 1.0, out=x)
    assert tw.binary("add", x, 1.0).tolist() == [4] * 4


def freed(torch):
    tensor = torch.ones(8)[4:]
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda torch: torch.eye(2).to_sparse(), "sparse"),
        (lambda torch: torch.eye(2).to_sparse_csr(), "sparse"),
        (lambda torch: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "nested"),
        (lambda torch: torch.ones(4, device="meta"), "meta"),
        (lambda torch: torch.ones(0, device="meta"), "meta"),
        (lambda torch: torch.ones(4, dtype=torch.complex64), "complex64"),
        (lambda torch: torch.empty(4, dtype=torch.float4_e2m1fn_x2)[::2], "logical shape"),
        (lambda torch: torch.nn.UninitializedBuffer(), "no storage"),
        (freed, "no storage"),
    ],
)
def test_tensors_that_cannot_be_honoured_are_refused(torch, make, cause):
    with warnings.catch_warnings(action="ignore"):
        tensor = make(torch)
    with pytest.raises(tw.InvalidArguments, match=f"src: .*{cause}"):
        tw.reorder(tensor)


def test_a_batched_tensor_is_refused(torch):
    with pytest.raises(tw.InvalidArguments, match="no storage"):
        torch.vmap(tw.reorder)(torch.ones(2, 4))


def test_borrowed_torch_storage_outlives_a_swap_of_data(torch):
    tensor, out = torch.arange(4.0), torch.empty(4)
    storage = torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage())
    run = CPU.primitive_desc(tw.Reorder(ROW)).create().bind(tensor, dst=out)
    tensor.data = torch.zeros(4)
    gc.collect()
    assert not storage.expired()
    run()
    assert out.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("name", NARROW)
def test_jax_types_go_in_and_come_out(jax, name):
    x = jax.numpy.arange(40.0)
    narrow = tw.reorder(x, dtype=getattr(jax.numpy, name))
    assert isinstance(narrow, jax.Array)
    assert_same(np.asarray(narrow), np.asarray(x).astype(name))
    assert_same(np.asarray(tw.reorder(narrow, dtype="f32")), np.asarray(narrow).astype(np.float32))


@pytest.mark.parametrize(
    ("shape", "layout"),
    [((2, 3, 4, 5), "nhwc"), ((2, 1, 4, 1), "nhwc"), ((3, 5), "ba"), ((), None), ((0, 3), "ba")],
)
def test_a_jax_result_is_usable_in_any_layout(jax, shape, layout):
    x = np.asarray(sample(shape))
    result = tw.reorder(jax.numpy.asarray(x), layout)
    assert_same(np.asarray(result), x)
    assert_same(np.asarray(result + 1), np.asarray(x + 1))
    assert_same(np.asarray(jax.jit(lambda a: a * 2)(result)), np.asarray(x * 2))
    assert_same(np.asarray(tw.eltwise("abs", result)), np.asarray(abs(x)))


def test_jax_refusals(jax):
    x, deleted = jax.numpy.ones(4), jax.numpy.ones(4)
    deleted.delete()
    for call, cause in [
        (lambda: tw.reorder(np.zeros(4, np.float32), out=x), "out: .*immutable"),
        (lambda: tw.reorder(np.zeros(4, np.float32), out=CPU.create_memory(ROW, x)), "out: .*immutable"),
        (lambda: jax.jit(tw.reorder)(x), "tracer"),
        (lambda: tw.reorder(deleted), "deleted"),
        (lambda: tw.reorder(x, dtype="f64"), "jax_enable_x64"),
        (lambda: tw.reorder(x.astype("int4")), "4-bit"),
        (lambda: tw.reorder(jax.random.key(0)), "src: "),
    ]:
        with pytest.raises(tw.InvalidArguments, match=cause):
            call()
    assert x.tolist() == [1] * 4


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.float4_e2m1fn])
def test_one_a_byte_arrays_are_packed_and_unpacked(dtype):
    loose = np.arange(15, dtype=np.uint8).view(dtype)
    packed = tw.reorder(loose)
    assert packed.tobytes() == bytes([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0x0E])
    assert tw.reorder(packed, out=np.empty(15, dtype)).tobytes() == loose.tobytes()
    assert_same(tw.dequantize(loose[::-1], 2.0), loose[::-1].astype(np.float32) * 2)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"])
def test_ml_dtypes_arrays_come_out(name):
    x = np.array([0.25, 1, 8], np.float32)
    assert_same(tw.reorder(x, dtype=name), x.astype(name))


class Producer:
    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class Namespaced(Producer):
    def __array_namespace__(self):
        return self

    def from_dlpack(self, source):
        if source.dtype == "bf16":  # whether NumPy takes it depends on its version
            raise BufferError("this library has no bf16")
        return Namespaced(np.from_dlpack(source))


@pytest.mark.parametrize("wrap", [Producer, OldProducer])
def test_a_bare_dlpack_producer(wrap):
    x, out = sample((512, 512)), np.empty((512, 512), np.float32)
    assert peak_bytes(lambda: tw.reorder(wrap(x[::-1]), out=wrap(out))) < x.nbytes / 50
    assert_same(out, x[::-1])
    assert type(tw.reorder(wrap(x))) is tw.Memory
    assert_same(tw.reorder(wrap(np.array(3.0))), np.array(3.0))


def test_a_producer_with_a_namespace_gets_its_own_kind_back():
    assert_same(tw.eltwise("abs", Namespaced(sample(4))).array, abs(sample(4)))
    with pytest.raises(tw.InvalidArguments, match="cannot hold"):
        tw.reorder(Namespaced(sample(4)), dtype="bf16")


def test_producers_that_cannot_be_honoured_are_refused():
    x = sample(4)
    copying = type("Copying", (Producer,), {"__dlpack__": lambda self, **k: x.__dlpack__(**k, copy=True)})
    for out in (Producer(np.broadcast_to(x, 4)), copying(x)):
        with pytest.raises(tw.InvalidArguments, match="out: it is read-only"):
            tw.reorder(x, out=out)
    for methods in ({"__dlpack_device__": lambda self: (8, 0)}, {"__dlpack__": lambda self, **k: None}):
        with pytest.raises(tw.InvalidArguments, match=r"src: .*DLPack"):
            tw.reorder(type("Broken", (Producer,), methods)(x))


def test_memory_exports_dlpack(torch):
    memory = put(CPU, sample((4, 6), ml_dtypes.bfloat16), "ba")
    tensor = torch.from_dlpack(memory.view((2, 3), (1, 2)))
    assert (tensor.dtype, tensor.stride()) == (torch.bfloat16, (1, 4))
    tensor.fill_(99)
    assert (memory.numpy()[1:3, 2:5] == 99).all()
    assert torch.from_dlpack(put(CPU, sample((0, 3)))).shape == (0, 3)


def test_dlpack_export_keeps_read_only_and_refuses_blocks():
    assert not np.from_dlpack(CPU.create_memory(ROW, bytes(16))).flags.writeable
    for desc in (tw.MemoryDesc((4,), "s4"), tw.MemoryDesc((4,), "u8", "A2a")):
        with pytest.raises(BufferError, match="cannot express"):
            np.from_dlpack(CPU.create_memory(desc))


@pytest.mark.parametrize("layout", ["ab", "ba"])
def test_dlpack_gives_a_copy_when_asked(layout):
    values = sample((4, 6))
    memory = put(CPU, values, layout).view((2, 3), (1, 2))
    copy = np.from_dlpack(memory, copy=True)
    assert_same(copy, values[1:3, 2:5])
    assert copy.flags.writeable and not np.shares_memory(copy, memory.numpy())
    assert np.shares_memory(np.from_dlpack(memory, copy=False), memory.numpy())
    assert np.from_dlpack(CPU.create_memory(ROW, bytes(16)), copy=True).flags.writeable


def test_a_numpy_that_keeps_its_pointer_elsewhere_is_refused_at_import():
    moved = """
        import numpy, types
        class Moved(numpy.ndarray):
            ctypes = types.SimpleNamespace(data=1)
        numpy.empty = Moved
        import tilewise
    """
    assert "ImportError: Tilewise cannot read the arrays of NumPy" in python("-c", script(moved), status=1)[1]
