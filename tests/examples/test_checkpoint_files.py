"""examples/checkpoint.py loses no file, leaves no partial one, and names what is wrong with a path."""

import os
import shutil
import signal
from unittest import mock

import numpy as np
import pytest
from checkpoints import EXAMPLES, LFS_POINTER, checkpoint, loaded, tiny
from children import finished, script, started
from conftest import need

pytestmark = pytest.mark.models


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    tiny(folder := tmp_path_factory.mktemp("saved"), "LlamaForCausalLM")
    return folder


@pytest.fixture
def model(saved_model, tmp_path):
    return shutil.copytree(saved_model, tmp_path / "model")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f'"{name}"')


@pytest.mark.parametrize(
    ("action", "source", "target", "cause"),
    [
        ("int8", "model/model.safetensors", "mine", "mine exists"),
        ("restore", "model/model.safetensors", "mine", "mine exists"),
        ("int8", "model/model.safetensors", "link", "mine exists"),
        ("int8", "model/model.safetensors", "model/model.safetensors", "would replace it"),
        ("int8", "model/model.safetensors", "empty", "empty exists"),
        ("int8", "model/model.safetensors", "missing/small", "there is no folder .*missing"),
        ("int8", "model/model.safetensors", "small.GGUF", r"names a \.gguf file"),
        ("int8", "model", "mine", "mine exists"),
        ("int8", "model", "model", "not an empty folder: it holds config.json"),
        ("int8", "model", "missing/small", "there is no folder .*missing"),
        ("int8", "model", "mine/small", "there is no folder .*mine"),
        ("int4", "model", "small.gguf", r"names a \.gguf file"),
        ("int4", "model", "small.safetensors", "a model becomes a folder"),
    ],
)
def test_a_target_is_checked_before_the_weights_are_read(model, action, source, target, cause, tmp_path):
    (model / "model.safetensors").write_text("Reading this would give another error.")
    put(tmp_path, "mine")
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("mine")
    before = contents(tmp_path)
    with pytest.raises(SystemExit, match=cause):
        checkpoint(action, tmp_path / source, tmp_path / target)
    assert contents(tmp_path) == before


def test_a_file_that_appears_meanwhile_is_not_replaced(model, tmp_path):
    with (
        mock.patch("os.fsync", lambda _: (tmp_path / "small").write_text("mine")),
        pytest.raises(SystemExit, match="small exists"),
    ):
        checkpoint("int8", model / "model.safetensors", tmp_path / "small")
    assert (tmp_path / "small").read_text() == "mine"


@pytest.mark.parametrize(("source", "exists"), [(".", True), (".", False), ("model.safetensors", False)])
def test_a_linked_target_is_written_through(model, source, exists, tmp_path):
    if exists:
        (tmp_path / "disk").mkdir()
    (tmp_path / "link").symlink_to("disk")
    checkpoint("int8", model / source, tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / ("disk/config.json" if source == "." else "disk")).is_file()


def test_an_empty_folder_is_filled_and_not_replaced(model, tmp_path, monkeypatch):
    """A mount point cannot be replaced, and a shell would be left in a folder that is gone."""
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    checkpoint("int8", model, ".")
    assert sorted(os.listdir()) == sorted(os.listdir(model))
    loaded(tmp_path / "here")


def test_all_that_goes_with_the_weights_is_copied(model, tmp_path, capsys):
    needed = ["1_Pooling/config.json", "2_Dense/model.safetensors", "2_Dense/pytorch_model.bin", "README.md"]
    needed += ["additional_chat_templates/tools.jinja", "source.spm", "tokenization_own.py"]
    others = [
        "model.fp16.safetensors",
        "onnx/model.onnx",
        "original/consolidated.00.pth",
        "pytorch_model.bin",
    ]
    put(model, *needed, *others, ".git/config", ".gitattributes")
    put(tmp_path, "elsewhere/vocab.txt")
    (model / "linked").symlink_to(tmp_path / "elsewhere")
    (model / "1_Pooling" / "back").symlink_to(model)
    (model / "up").symlink_to("..")
    checkpoint("int4", model, model / "earlier")
    checkpoint("int8", model, small := model / "small")
    assert f"left out: {', '.join(others)}\n" in capsys.readouterr().out
    found = {path.relative_to(small).as_posix() for path in small.rglob("*") if path.is_file()}
    assert found == {
        *needed,
        "linked/vocab.txt",
        "config.json",
        "generation_config.json",
        "model.safetensors",
    }
    assert [(small / name).read_text() for name in needed] == [f'"{name}"' for name in needed]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model.safetensors": None, "pytorch_model.bin": "PK"}, "only in pytorch_model.bin"),
        ({"model.safetensors": None}, "neither model.safetensors nor"),
        ({"model.safetensors": None, "model.safetensors.index.json": "{}"}, "has no weight_map"),
        ({"model.safetensors": LFS_POINTER}, "model.safetensors is a Git LFS pointer"),
        ({"tokenizer.json": LFS_POINTER}, "tokenizer.json is a Git LFS pointer"),
        ({"config.json": "{"}, "config.json is not JSON"),
    ],
)
def test_what_a_folder_lacks_is_named(model, changes, cause, tmp_path):
    for name, text in changes.items():
        if text is None:
            (model / name).unlink()
        else:
            (model / name).write_text(text)
    with pytest.raises(SystemExit, match=cause):
        checkpoint("int8", model, tmp_path / "small")
    assert os.listdir(tmp_path) == ["model"]


# This runs the program, and waits for a signal when the target is all but written.
PAUSED = """
    import os, runpy, signal, sys, time

    def pause(_):
        signal.signal(signal.SIGUSR1, lambda *_: resumed.append(True))
        print("paused", flush=True)
        while not resumed:
            time.sleep(0.01)

    resumed, os.fsync = [], pause
    signal.signal(signal.SIGHUP, getattr(signal, sys.argv.pop(1)))
    sys.argv.pop(0)
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize(
    ("name", "on_hangup", "left"),
    [("SIGHUP", "SIG_DFL", []), ("SIGTERM", "SIG_DFL", []), ("SIGHUP", "SIG_IGN", ["small"])],
    ids=["hangup", "termination", "nohup"],
)
def test_a_signal_leaves_nothing_partial(name, on_hangup, left, tmp_path):
    need("tqdm")
    need("safetensors.numpy").save_file({"bias": np.ones(4)}, tmp_path / "source")
    (folder := tmp_path / "out").mkdir()
    words = EXAMPLES / "checkpoint.py", "int8", tmp_path / "source", folder / "small"
    with started("-c", script(PAUSED), on_hangup, *words) as process:
        assert process.stdout.readline() == "paused\n" and os.listdir(folder)
        process.send_signal(getattr(signal, name))
        if left:
            process.send_signal(signal.SIGUSR1)
        finished(process, status=0 if left else 1)
    assert os.listdir(folder) == left
