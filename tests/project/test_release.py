"""Programs written against a release keep working, and what was stored with one opens whole."""

import json
import pickle
import struct

import pytest
import release
from children import ROOT
from conftest import need, need_engine

import tilewise as tw

RELEASES = sorted((ROOT / "tests" / "released").glob("[0-9]*"))


@pytest.fixture(params=RELEASES, ids=lambda p: p.name)
def stored(request):
    return request.param


def table(stored, name):
    return json.loads((stored / f"{name}.json").read_text())


def accepts(now, then):
    """Whether every call that fitted the parameters `then` means the same `now`."""
    if then is None or now is None:
        return then is None
    positional = [p for p in then if p[1].startswith(("POSITIONAL", "VAR_POSITIONAL"))]
    added = [p for p in now if p not in then]
    optional = all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    return now[: len(positional)] == positional and all(p in now for p in then) and optional


def broken(promised, objects):
    found = release.signatures(objects)
    return [name for name, then in promised.items() if name not in found or not accepts(found[name], then)]


def test_public_signatures_hold(stored):
    assert broken(table(stored, "signatures"), release.public_objects()) == []


def test_signatures_of_the_runtime_hold(stored):
    assert broken(table(stored, "device_signatures"), release.device_objects(need_engine("opencl"))) == []


@pytest.mark.parametrize("stored", RELEASES[1:], ids=lambda p: p.name)
def test_signatures_of_the_pytorch_back_end_hold(stored):
    need("torch")
    assert broken(table(stored, "torch_signatures"), release.torch_objects()) == []


@pytest.mark.parametrize("stored", RELEASES[1:], ids=lambda p: p.name)
def test_signatures_of_the_recipes_hold(stored):
    assert broken(table(stored, "recipe_signatures"), release.recipes(ROOT)) == []


@pytest.mark.parametrize(
    ("changed", "fine"),
    [
        (lambda a, b=1, more=0, *, c=2: 0, True),
        (lambda a, renamed=1, *, c=2: 0, False),
        (lambda a, b=0, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, b=1, *, c=2, needed: 0, False),
    ],
)
def test_a_broken_signature_would_be_seen(changed, fine):
    assert accepts(release.parameters(changed), release.parameters(lambda a, b=1, *, c=2: 0)) is fine


def test_flags_hold(stored):
    found = release.command_lines(ROOT)
    assert [
        (k, flag) for k, then in table(stored, "flags").items() for flag in then if flag not in found[k]
    ] == []


def test_pickled_records_open_and_run(stored):
    pairs, results = pickle.loads((stored / "records.pickle").read_bytes()), table(stored, "results")
    for text, item in pairs:
        assert item == eval(text, vars(tw)) and repr(item) == text
    assert {text: release.result_of(item) for text, item in pairs if text in results} == results


def test_stored_tensors_keep_their_bytes_and_values(stored):
    memories = pickle.loads((stored / "memory.pickle").read_bytes())
    packed, values = table(stored, "bytes"), table(stored, "values")
    assert list(memories) == list(packed)
    for name, memory in memories.items():
        assert memory.tobytes().hex() == packed[name]
        assert str(tw.reorder(memory, dtype="f64").numpy().tolist()) == values[name]
        assert tw.reorder(release.VALUES, out=memory).tobytes().hex() == packed[name]


@pytest.mark.parametrize("scheme", release.SCHEMES)
def test_checkpoints_are_restored_as_before(stored, scheme, tmp_path):
    need("safetensors"), need("tqdm")
    release.convert(ROOT, "restore", stored / f"{scheme}.safetensors", tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == (stored / f"{scheme}-restored.safetensors").read_bytes()


@pytest.mark.parametrize("scheme", release.SCHEMES)
def test_checkpoints_are_written_as_before(stored, scheme, tmp_path):
    """Any scale will do for a block of zeros: the stored files have 1, and new ones 2**-126."""
    need("safetensors"), need("tqdm")
    release.convert(ROOT, scheme, stored / "source.safetensors", tmp_path / "small")
    written = (tmp_path / "small").read_bytes().replace(struct.pack("<f", 2**-126), struct.pack("<f", 1))
    assert written == (stored / f"{scheme}.safetensors").read_bytes()
