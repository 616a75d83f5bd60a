"""The programs in examples/, run as a user would."""

import re

import numpy as np
import pytest
from children import ROOT, python
from conftest import need

EXAMPLES = ROOT / "examples"


def example(name, *args, **options):
    return python(EXAMPLES / f"{name}.py", *args, OMP_WAIT_POLICY="passive", **options)


@pytest.fixture
def pictures(tmp_path):
    """Files that each hold a flat colour, by that colour."""
    need("skimage")
    image = need("PIL.Image")
    image.new("L", (31, 17), 50).save(tmp_path / "grey.png")
    image.new("RGBA", (1, 1), (10, 20, 30, 128)).save(tmp_path / "alpha.png")
    image.new("I;16", (40, 300), 100 * 257).save(tmp_path / "deep.png")
    image.new("F", (9, 9), 0.8).save(tmp_path / "float.tiff")
    image.new("RGB", (8, 8), (255, 0, 51)).convert("P").save(tmp_path / "palette.gif")
    colours = (50,) * 3, (10, 20, 30), (100,) * 3, (204,) * 3, (255, 0, 51)
    names = "grey.png", "alpha.png", "deep.png", "float.tiff", "palette.gif"
    return {colour: tmp_path / name for colour, name in zip(colours, names, strict=True)}


@pytest.mark.parametrize("own", [0, 3])
def test_demo_runs_every_step_on_a_generated_kernel(pictures, own):
    out, _ = example("demo", *list(pictures.values())[:own])
    steps = re.findall(r"^(\w+).* cpu:(?:vector|transpose|rows) .*x$", out, re.M)
    assert steps == ["reorder", "swish", "sum", "concat", "channel"]
    assert f"({own or 4}, 48, 256, 256)" in out and "agrees with NumPy" in out


@pytest.mark.parametrize("name", ["missing.png", "text.png", "cut.png"])
def test_demo_names_a_file_that_it_cannot_read(pictures, tmp_path, name):
    (tmp_path / "text.png").write_text("not a picture")
    (tmp_path / "cut.png").write_bytes((tmp_path / "deep.png").read_bytes()[:60])
    _, err = example("demo", tmp_path / "grey.png", tmp_path / name, status=1)
    assert f"cannot read {tmp_path / name}" in err and "Traceback" not in err


def test_normalise_agrees_with_transformers_and_keeps_each_colour(pictures, tmp_path):
    need("transformers")
    photograph = tmp_path / "coffee.png"
    need("PIL.Image").fromarray(need("skimage.data").coffee()).save(photograph)
    files = [*pictures.values(), photograph]
    out, _ = example("normalise", *files, "--mirror", "--output", tmp_path / "batch.npy")
    assert "400x600 to float32 (6, 1024, 588)" in out and "agrees with Transformers" in out
    channels = np.load(tmp_path / "batch.npy")[:5].reshape(5, 1024, 3, 14 * 14)
    expected = (np.array(list(pictures)) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    np.testing.assert_allclose(
        channels, np.broadcast_to(expected[:, None, :, None], channels.shape), atol=1e-6
    )


def test_two_processes_train_as_one_does():
    need("torch")
    assert re.findall(r"rank (\d): .* agree", example("gradients")[0]) == ["0", "1"]


def assert_quantised(folder, start, block):
    scales = np.abs(block).max(axis=1) / np.float32(127)
    scales[scales == 0] = 1
    rows = slice(start, start + len(block))
    np.testing.assert_array_equal(np.load(folder / "scales.npy")[rows], scales)
    np.testing.assert_array_equal(np.load(folder / "values.npy", "r")[rows], np.rint(block / scales[:, None]))


def test_two_workers_quantise_more_than_they_can_hold(tmp_path):
    need("distributed")
    out, _ = example("cluster", tmp_path, "--workers", 2, "--memory-limit", "500MB")
    shares = re.findall(r"127\.0\.0\.1:\d+: (\d+) blocks within 500 MB", out)
    assert "1074 MB" in out and len(shares) == 2 and "0" not in shares and "error: 0.500" in out
    for start in (0, 31 * 1024, 63 * 1024):
        assert_quantised(tmp_path, start, np.random.default_rng(start).random((1024, 4096), np.float32) - 0.5)
    (tmp_path / "values.npy").unlink()  # pytest keeps its folders


def test_a_running_cluster_quantises_a_file(tmp_path):
    matrix = np.asfortranarray(np.random.default_rng(0).standard_normal((1100, 4099), np.float32))
    matrix[5] = 0
    np.save(tmp_path / "matrix.npy", matrix)
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://"}
    with need("distributed").LocalCluster(n_workers=1, processes=False, **local) as cluster:
        example(
            "cluster", "out", "--source", "matrix.npy", "--scheduler", cluster.scheduler_address, cwd=tmp_path
        )
    assert_quantised(tmp_path / "out", 0, matrix)


@pytest.mark.models
def test_the_language_model_answers_as_eager_pytorch_does(tmp_path):
    """On the real tokenizer and the first two layers of the real model."""
    transformers, name = need("transformers"), "HuggingFaceTB/SmolLM2-135M-Instruct"
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(tmp_path)
    transformers.AutoModelForCausalLM.from_pretrained(name, num_hidden_layers=2).save_pretrained(tmp_path)
    out, _ = example("language_model", "--model", tmp_path, "--tokens", 5, "--explain")
    assert "fused in 1: silu mul" in out and "This is the same as eager" in out
