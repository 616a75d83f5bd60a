"""python -m tilewise"""

import re

import pytest
from children import python

import tilewise as tw
from tilewise.cli.main import main


def test_info_shows_engines_target_threads_and_cache(tmp_path):
    (tmp_path / "kernels").mkdir(0o700)
    (tmp_path / "kernels" / "entry").write_bytes(bytes(3 << 19))
    settings = {"TILEWISE_CACHE_DIR": tmp_path, "TILEWISE_NUM_THREADS": 3, "NUMBA_CPU_NAME": "generic"}
    out, _ = python("-m", "tilewise", "info", **settings)
    assert re.search(r"^threads +3$", out, re.M) and re.search(r"^target +generic .* 128-bit", out, re.M)
    assert str(tmp_path) in out and re.search(r"\d+ entries, 1\.5 of at most", out)
    for kind in ("cpu", "cuda", "opencl"):
        row = rf"{kind}:0 +\S" if tw.engine_factory(kind).count() else rf"{kind} +not available: \S"
        assert re.search(f"^{row}", out, re.M)


@pytest.mark.parametrize(
    ("flags", "shown"),
    [
        ("reorder --src f32:nchw --dst bf16:nChw16c", "aBcd16b"),
        ("reorder --src s8 --dst s4", "s4"),
        ("swish --src f16:nhwc --alpha 1.5", "alpha=1.5"),
        ("pow --alpha 2 --beta 3", "Eltwise"),
        ("pow --src f32 --src u8", "Binary"),
        ("add --src f32:nhwc --src u8::19,1,1 --dst s8", "(19, 1, 1)"),
        ("concat --axis 1 --src f32 --src f16:nhwc:2x3x5x7", "(2, 22, 5, 7)"),
        ("sum --scales 1 -2 0.5", "(1.0, -2.0, 0.5)"),
        ("select --src bool --src f32", "Select"),
    ],
)
def test_bench_gives_a_verdict_on_every_implementation(engine, flags, shown, capsys, monkeypatch):
    monkeypatch.setattr("tilewise.cli.bench._SECONDS", 1e-3)
    assert main(["bench", *flags.split(), "--shape", "2,19,5,7", "--engine", repr(engine)]) == 0
    heading, table = capsys.readouterr().out.split("\n\n")
    assert shown in heading and "GB/s" in table
    for line, entry in zip(table.splitlines(), engine.implementation_list()[:-1], strict=True):
        assert re.fullmatch(rf"{entry.name} +(correct +[\d,.]+ us +[\d.]+ GB/s|declines: .+)", line)


@pytest.mark.parametrize(
    ("flags", "shown"),
    [
        ("reduce_var --src f32:nChw16c --axis 0,2,3", "axis=(0, 2, 3)"),
        ("reduce_argmax --src bf16 --block 2,3", "block=(2, 3)"),
        ("log_softmax --axis 1 --dst f16", "log=True"),
        ("layer_norm --src bf16 --src f32::7", "weight=MemoryDesc((7,)"),
    ],
)
def test_bench_takes_reductions(flags, shown, capsys, monkeypatch):
    monkeypatch.setattr("tilewise.cli.bench._SECONDS", 1e-3)
    assert main(["bench", *flags.split(), "--shape", "2,19,5,7"]) == 0
    heading, table = capsys.readouterr().out.split("\n\n")
    assert shown in heading and table.count(" correct ") == 3


def test_bench_catches_an_implementation_that_writes_nothing(capsys):
    class Idle(tw.Implementation):
        name = "idle"

        def decline(self, op, engine):
            return None

        def create(self, op, engine):
            return lambda *inputs, dst, stream: None

    tw.engine().register_implementation("sum", idle := Idle())
    try:
        assert main(["bench", "sum", "--shape", "100"]) == 1
    finally:
        tw.engine().unregister_implementation(idle)
    assert re.search(r"idle +WRONG in 100 elements\ncpu:vector +correct", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("rellu", "rellu"),
        ("reduce_mode", "unknown reduction 'mode'"),
        ("relu --src f33", "f33"),
        ("relu --src f32:nchw", "nchw"),
        ("relu --src f32 --src f32", "takes 1 --src"),
        ("relu --axis 1", "takes no --axis"),
        ("relu --dst f32::9", "--dst has shape"),
        ("add --src f32 --src f32::5", "broadcast"),
        ("relu --engine abacus", "abacus"),
        ("relu --engine cpu:first", "cpu:first"),
    ],
)
def test_bench_explains_a_bad_request(flags, cause, capsys):
    assert main(["bench", *flags.split(), "--shape", "3,4"]) == 2
    assert cause in capsys.readouterr().err
