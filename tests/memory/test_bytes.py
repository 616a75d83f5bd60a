"""Half bytes as whole ones and back, without a copy."""

import itertools

import numpy as np
import pytest
from support import assert_same, fetch, put

import tilewise as tw

BYTES = np.random.default_rng(0).integers(0, 256, (37, 48), np.uint8)
HALVES = np.stack([BYTES & 15, BYTES >> 4], -1).reshape(37, 96)
FP4 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def test_the_bytes_of_a_memory_are_shared(engine):
    packed = tw.reorder(HALVES, out=engine.create_memory(tw.MemoryDesc(HALVES.shape, "u4")))
    assert_same(packed.as_bytes(), BYTES)
    assert_same(packed.view((5, 20), (3, 6)).as_bytes(), BYTES[3:8, 3:13])
    tw.reorder(BYTES[::-1], out=packed.as_bytes())
    assert_same(tw.reorder(packed, dtype="u8"), HALVES[::-1])


@pytest.mark.parametrize(("shape", "layout"), [((3, 5), "ab"), ((4, 6), "ba"), ((3, 20), "Ab2a"), ((), None)])
def test_bytes_that_are_not_rows_are_flat(shape, layout):
    packed = tw.reorder(np.full(shape, 5, np.int8), dtype="s4", layout=layout)
    assert packed.as_bytes().numpy().tobytes() == packed.tobytes()
    assert packed.as_bytes().shape == (packed.desc.nbytes,)


def test_pytorch_takes_and_gives_pairs_of_fp4(torch, device):
    pairs = torch.from_numpy(BYTES).to(device).view(torch.float4_e2m1fn_x2)
    values = tw.reorder(pairs[2:, 5:], dtype="f32")
    assert_same(values.cpu().numpy(), FP4[HALVES[2:, 10:]])
    packed = tw.reorder(values, dtype="f4_e2m1")
    shared, raw = torch.from_dlpack(packed), torch.from_dlpack(packed.as_bytes())
    assert (shared.dtype, shared.shape, shared.data_ptr()) == (pairs.dtype, (35, 43), raw.data_ptr())
    assert_same(raw.cpu().numpy(), BYTES[2:, 5:])
    for rows in (35, 20, 7):
        assert tw.reorder(-values[:rows], out=shared[:rows]).dtype == pairs.dtype
        assert_same(raw[:rows].cpu().numpy(), BYTES[2 : 2 + rows, 5:] ^ 0x88)
    with pytest.raises(BufferError, match="as_bytes"):
        tw.reorder(values[:, 1:], dtype="f4_e2m1").__dlpack__()


@pytest.mark.parametrize("layout", ["ab", "ba"])
def test_a_traced_view_has_half_bytes(engine, layout):
    """In the second layout, no row is contiguous."""
    split, join = (
        tw.fuse(lambda x: x[1:, 4:].view("u4") + 0.5),
        tw.fuse(lambda x: (15 - x).astype("u4").view("u8")),
    )
    assert_same(split(put(engine, BYTES, layout)), np.float32(HALVES[1:, 8:] + 0.5))
    assert_same(join(put(engine, HALVES), layout=layout), ~BYTES)
    decode = tw.fuse(lambda x: x.view("f4_e2m1").astype("f32"))
    assert_same(decode(put(engine, BYTES.view(np.int32), layout)), FP4[HALVES])


def test_views_of_any_size_give_numpys_bytes():
    for old, new, key in itertools.product(["u1", "i4"], ["i2", "u8"], [np.s_[:], np.s_[::-2, 8:]]):
        x = BYTES.view(old)[key]

        def function(x, new=new):
            return x.view(np.dtype(new)) >> 1, (x >> 1).view(np.dtype(new))

        for found, expected in zip(tw.fuse(function)(x), function(x), strict=True):
            assert_same(found, expected)


def test_a_view_costs_no_kernel_and_may_overwrite_its_source(engine):
    @tw.fuse
    def requantise(packed):
        codes, _, _ = tw.quantize_dynamic(packed.view("u4") * 2.0, block=(32,), dtype="u4")
        return codes.view("u8")

    full = put(engine, BYTES | np.uint8(15))
    assert len(requantise.compile(full).kernels) == 1
    assert_same(requantise(full), BYTES | 15)
    flipped = tw.fuse(lambda x: x.view(np.uint16)[:, ::-1].view(np.uint8))(full, out=full)
    assert_same(fetch(flipped).view(np.uint16), (BYTES | 15).view(np.uint16)[:, ::-1])
