"""The gradient bucket."""

import ml_dtypes
import numpy as np
import pytest
from conftest import need
from support import assert_same, fetch, peak_bytes, put, sample

import tilewise as tw
from tilewise.engines.cpu import launcher
from tilewise.engines.cpu.schedule import jobs

SHAPES = [(3, 5), (), (0, 4), (70,), (2, 3, 4)]


def gradients(dtype=np.float32):
    return [np.asarray(sample(shape, dtype, seed)) for seed, shape in enumerate(SHAPES)]


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_pack_scale_and_view(engine, dtype):
    arrays = gradients(dtype)
    tensors = [put(engine, array) for array in arrays]
    bucket = tw.Bucket(tensors)
    bucket.pack(tensors, 0.5)
    other = bucket.scale(4, out=engine.create_memory(bucket.buffer.desc))
    assert bucket.scale(0.25) is bucket.buffer
    for array, view, doubled in zip(arrays, bucket.views(), bucket.views(other), strict=True):
        assert view.engine is engine
        assert view.desc.offset * array.itemsize % 64 == 0
        assert_same(view, np.asarray(array / 8, dtype))
        assert_same(doubled, np.asarray(array * 2, dtype))
    assert np.count_nonzero(fetch(bucket.buffer)) == sum(map(np.count_nonzero, arrays))


@pytest.mark.parametrize("name", ["float64", "float16", "float8_e4m3fn", "float8_e5m2"])
def test_any_floating_type_from_mixed_types_and_layouts(name):
    arrays = [sample((6, 20)).T, sample(40, np.float16)[::-2], sample(3, np.int8)]
    bucket = tw.Bucket(arrays, name, alignment=16)
    bucket.pack(arrays)
    bucket.scale(0.5)
    assert bucket.buffer.ctypes.data % 64 == 0
    for array, view in zip(arrays, bucket.views(), strict=True):
        assert np.shares_memory(view, bucket.buffer)
        assert_same(view.astype(np.float64), array.astype(name).astype(np.float64) / 2)


def test_many_tensors_take_one_launch_and_a_new_scale_compiles_nothing(monkeypatch):
    launches, launch = [], launcher.CpuLauncher.launch
    monkeypatch.setattr(launcher.CpuLauncher, "launch", lambda *args: launches.append(launch(*args)))
    arrays = [sample(1000 + n, seed=n) for n in range(300)]
    bucket = tw.Bucket(arrays)
    assert peak_bytes(lambda: bucket.pack(arrays, 1.0)) < bucket.buffer.nbytes / 10
    bucket.scale(1.0)
    launches.clear()
    monkeypatch.delattr(jobs, "_step_address")  # through which every kernel is compiled or found
    bucket.pack(arrays, 3)
    assert len(launches) == 1
    bucket.scale(0.125)
    for array, view in zip(arrays, bucket.views(), strict=True):
        assert_same(view, array * 0.375)


def test_the_buckets_own_views_may_be_packed_in_another_order():
    arrays = [sample(20, seed=seed) for seed in range(3)]
    bucket = tw.Bucket(arrays)
    bucket.pack(arrays)
    bucket.pack(bucket.views()[::-1], 2.0)
    assert_same(np.stack(bucket.views()), np.stack(arrays[::-1]) * 2)


def test_torch_tensors_give_a_torch_buffer():
    torch = need("torch")
    tensors = [torch.from_numpy(array) for array in gradients()]
    bucket = tw.Bucket(tensors)
    bucket.pack(tensors)
    bucket.buffer += 1
    assert all(torch.equal(view, tensor + 1) for view, tensor in zip(bucket.views(), tensors, strict=True))


def test_refusals_write_nothing():
    arrays = gradients()
    bucket = tw.Bucket(arrays)
    for call, cause in [
        (lambda: bucket.pack(arrays[1:]), "holds 5 tensors, not 4"),
        (lambda: bucket.pack([*arrays[:4], arrays[0]]), r"tensors\[4\].*room for \(2, 3, 4\)"),
        (lambda: bucket.pack([*arrays[:4], None]), r"tensors\[4\]"),
        (lambda: bucket.views(arrays[0]), "must be an array of shape"),
        (lambda: tw.Bucket([]), "tensors must be a list"),
        (lambda: tw.Bucket([arrays[0], 1.0]), r"tensors\[1\] is a number"),
        (lambda: tw.Bucket(arrays, "s32"), "floating type"),
        (lambda: tw.Bucket(arrays, alignment=48), "power of two"),
    ]:
        with pytest.raises(tw.InvalidArguments, match=cause):
            call()
    assert not bucket.buffer.any()
