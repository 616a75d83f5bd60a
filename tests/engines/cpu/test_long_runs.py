"""What a program keeps for as long as it runs: its floating-point mode, and its memory."""

import pytest
from conftest import need
from programs import run


def test_flushing_subnormals_changes_no_result(tmp_path):
    if not need("torch").set_flush_denormal(False):
        pytest.skip("this CPU has no such mode")
    code = """
        import torch

        tiny, ones = np.arange(1 << 20, dtype=np.uint32).view(np.float32), np.ones(1 << 20, np.float32)
        low, half = np.float32(-95) * ones, np.arange(1024, dtype=np.uint16).view(np.float16)

        def results():
            arrays = {
                "double": tw.binary("add", tiny, tiny),
                "widen": tw.reorder(tiny, dtype="f64"),
                "narrow": tw.reorder(tiny, dtype="bf16"),
                "half": tw.reorder(half, dtype="f32"),
                "exp": tw.eltwise("exp", low),
                "log": tw.eltwise("log", tiny),
                "scalar": tw.binary("mul", ones, 1e-40),
            }
            return {name: array.tobytes() for name, array in arrays.items()}

        torch.set_flush_denormal(True)  # before anything is compiled, and before the workers start
        flushed = results()
        assert not (tiny + tiny).view(np.uint32).any(), "the caller's mode must be put back"
        torch.set_flush_denormal(False)
        assert flushed["double"] == (tiny + tiny).tobytes()
        print([name for name, found in results().items() if found != flushed[name]])
    """
    assert run(code, TILEWISE_CACHE_DIR=tmp_path) == "[]"


def test_a_long_run_leaves_memory_flat():
    code = """
        import gc, resource
        from tilewise.engines.calls import cache
        from tilewise.engines.cpu import compiler

        x = np.random.default_rng(0).random((64, 256), np.float32)
        blend = tw.fuse(lambda a, weight: a * weight + 1)

        def run(shapes):
            for shape in shapes:
                view = x[: 2 + shape % 60, : 70 + shape // 60]
                for turn in range(20):
                    scale = 1 + shape + turn / 20
                    tw.quantize(view, scale), blend(view, scale)
            gc.collect()
            unit = 1 if sys.platform == "darwin" else 1024
            peak = unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            return peak, sys.getallocatedblocks(), len(compiler.TOOLCHAIN.loaded)

        # Both end on the same shapes, as the size of what the bounded caches hold depends on those.
        first, last = run(range(1250)), run([*range(1250, 2500), *range(1250)])  # 40 calls a shape
        print(*(after - before for before, after in zip(first, last)))
        caches = [found for found in gc.get_objects() if type(found) is cache.Cache]
        assert max(len(found.entries) for found in caches) == 2 * cache.QUEUE_LENGTH
    """
    nbytes, objects, kernels = map(int, run(code).split())
    assert nbytes < 4 << 20 and objects < 5000 and kernels == 0
