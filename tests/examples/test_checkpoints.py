"""examples/checkpoint.py, on single files and on the folders of Transformers models."""

import json
import re

import pytest
from checkpoints import EXAMPLES, LFS_POINTER, checkpoint, loaded, tiny
from children import python
from conftest import need

pytestmark = pytest.mark.models

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The capital of France is Paris, and the capital of Germany is Berlin. Both are large cities in Europe."
)


def test_resnet18_in_int8_equals_the_pytorch_formula(tmp_path):
    torch, files, hub, _ = map(need, ("torch", "safetensors.torch", "huggingface_hub", "tqdm"))
    out, err = python(
        EXAMPLES / "checkpoint.py", "int8", "hf:timm/resnet18.a1_in1k", tmp_path / "int8.safetensors"
    )
    original = files.load_file(hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    found = files.load_file(tmp_path / "int8.safetensors")
    for name, weight in original.items():
        if weight.ndim > 1:
            scale = weight.flatten(1).abs().amax(1, keepdim=True) / 127
            assert torch.equal(found.pop(f"{name}.scale"), scale)
            weight = (weight.flatten(1) / scale).round().clamp(-128, 127).to(torch.int8).view(weight.shape)
        torch.testing.assert_close(found.pop(name), weight, rtol=0, atol=0)
    assert not found and out.count("RMS error") == 21 and "100%" in err


@pytest.mark.parametrize(("scheme", "largest"), [("int8", 127), ("int4", 7), ("fp8", 448)])
def test_checkpoint_there_and_back(scheme, largest, tmp_path, capsys):
    torch, files = need("torch"), need("safetensors.torch")
    torch.manual_seed(0)
    weights = {
        "odd": torch.randn(7, 3, 3, 5),
        "brain": torch.randn(33, 17).bfloat16(),
        "half": torch.randn(3, 1).half(),
        "zeros": torch.zeros(2, 5),
    }
    weights["odd"][2] = 0
    others = {"bias": torch.randn(3), "count": torch.tensor(5), "none": torch.zeros(0, 4)}
    others |= {"flags": torch.ones(3, 3, dtype=torch.bool), "mask": torch.full((2, 2), -torch.inf)}
    source, small, back = (tmp_path / name for name in ("source", "small", "back"))
    files.save_file(weights | others, source, {"format": "pt"})
    checkpoint(scheme, source, small, "--group", 16, "--keep", "ma*")
    errors = dict(re.findall(r"^(\w+) .* RMS error (.*)%", capsys.readouterr().out, re.M))
    checkpoint("restore", small, back)

    stored, expected = files.load_file(small), dict(others)
    for name, weight in weights.items():
        matrix = weight.flatten(1).float()
        rows, columns = block = (16, 16) if scheme == "fp8" else (1, 16)
        scale = torch.nn.functional.max_pool2d(matrix.abs()[None], block, ceil_mode=True)[0] / largest
        scale[scale == 0] = 2**-126
        assert torch.equal(stored[f"{name}.scale"], scale)
        scale = scale.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
        scale = scale[: matrix.shape[0], : matrix.shape[1]]
        codes = (
            (matrix / scale).to(torch.float8_e4m3fn).float() if scheme == "fp8" else (matrix / scale).round()
        )
        if scheme == "int4":
            halves = torch.nn.functional.pad(codes, (0, codes.shape[1] % 2)).int() & 15
            assert torch.equal(stored[name], (halves[:, ::2] | halves[:, 1::2] << 4).byte())
        else:
            assert torch.equal(stored[name].float(), codes.view(weight.shape))
        error = (codes * scale - matrix).norm() / (matrix.norm() or 1)
        assert float(errors[name]) == pytest.approx(100 * error.item(), abs=1e-3)
        expected[name] = (codes * scale).to(weight.dtype).view(weight.shape)
    torch.testing.assert_close(files.load_file(back), expected, rtol=0, atol=0)
    with need("safetensors").safe_open(small, "pt") as file:
        assert json.loads(file.metadata()["tilewise"])["scheme"] == scheme
    with need("safetensors").safe_open(back, "pt") as file:
        assert file.metadata() == {"format": "pt"}


@pytest.mark.parametrize(
    ("action", "source", "cause"),
    [
        ("int8", "nan", "z holds an infinity or a NaN"),
        ("int8", "cut", "cut is not a whole safetensors file"),
        ("int8", "missing", "no such file or folder"),
        ("int8", "pointer", "pointer is a Git LFS pointer"),
        ("restore", "pointer", "pointer is a Git LFS pointer"),
        ("int8", ".", "has no config.json"),
        ("restore", "nan", "did not quantise"),
        ("int8", "fp8", "quantised already, as w of type F8_E4M3"),
        ("int4", "gptq", "quantised already, as w.qweight"),
        ("int8", "largest", "w would come back with a value that float32 cannot hold"),
        ("int8 --keep b*", "nan", r"--keep b\* matches no tensor"),
        ("mxfp4", "nan", "only from a model's folder"),
    ],
)
def test_a_failed_conversion_changes_no_file(action, source, cause, tmp_path):
    torch, files = need("torch"), need("safetensors.torch")
    files.save_file({"a": torch.ones(4, 4), "z": torch.full((4, 4), torch.nan)}, tmp_path / "nan")
    (tmp_path / "cut").write_bytes((tmp_path / "nan").read_bytes()[:-5])
    files.save_file({"w": torch.ones(4, 4).to(torch.float8_e4m3fn), "s": torch.ones(4, 1)}, tmp_path / "fp8")
    files.save_file({"w.qweight": torch.ones(4, 4).int(), "w.scales": torch.ones(4, 4)}, tmp_path / "gptq")
    files.save_file({"w": torch.full((4, 4), torch.finfo().max)}, tmp_path / "largest")
    (tmp_path / "pointer").write_text(LFS_POINTER)
    before = set(tmp_path.iterdir())
    with pytest.raises(SystemExit, match=cause):
        checkpoint(*action.split(), tmp_path / source, tmp_path / "target")
    assert set(tmp_path.iterdir()) == before


def test_stacked_experts_get_a_scale_for_each_row(tmp_path):
    torch, files = need("torch"), need("safetensors.torch")
    experts = torch.randn(3, 5, 8) * torch.logspace(-3, 3, 5)[:, None]
    files.save_file({"mlp.experts.up_proj": experts}, tmp_path / "source")
    checkpoint("int8", tmp_path / "source", tmp_path / "small")
    checkpoint("restore", tmp_path / "small", tmp_path / "back")
    scale = files.load_file(tmp_path / "small")["mlp.experts.up_proj.scale"].view(3, 5, 1)
    assert torch.equal(scale, experts.abs().amax(2, True) / 127)
    assert torch.equal(
        files.load_file(tmp_path / "back")["mlp.experts.up_proj"], (experts / scale).round() * scale
    )


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    """The real model in three files."""
    transformers, folder, _ = (
        need("transformers"),
        tmp_path_factory.mktemp("model"),
        need("compressed_tensors"),
    )
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    transformers.AutoModelForCausalLM.from_pretrained(MODEL).save_pretrained(folder, max_shard_size="100MB")
    return folder, loss_of(folder)


def loss_of(folder):
    """And the weights, which the first call decompresses."""
    tokens = need("transformers").AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
    with need("torch").no_grad():
        model = loaded(folder)
        return model(tokens, labels=tokens).loss.item(), model.state_dict()


@pytest.mark.parametrize(
    ("scheme", "error", "rise"),
    [
        ("int8", 0.02, 0.05),
        ("fp8 --group 64", 0.04, 0.1),
        ("int4", 0.16, 1),
        ("mxfp4", 0.16, 1),
        ("nvfp4", 0.12, 0.5),
    ],
)
def test_transformers_loads_each_scheme(sharded, scheme, error, rise, tmp_path, capsys):
    """Its weights have the errors that were printed. A guess would have a loss of 10.8."""
    source, (loss, original) = sharded
    checkpoint(*scheme.split(), source, tmp_path / "small")
    printed = dict(re.findall(r"^(\S+) .* RMS error (.*)%", capsys.readouterr().out, re.M))
    assert len([*(tmp_path / "small").glob("*.safetensors")]) == 3 and len(printed) == 210
    found, weights = loss_of(tmp_path / "small")
    assert abs(found - loss) < rise
    for name in sorted(printed)[::9]:
        own = (weights[name].float() - original[name]).norm() / original[name].float().norm()
        assert own < error and own == pytest.approx(float(printed[name]) / 100, abs=1e-3)


@pytest.mark.parametrize(
    ("family", "scheme", "saving"),
    [
        ("ViTForImageClassification", "int8", {}),
        ("BertForMaskedLM", "fp8", {}),
        ("MixtralForCausalLM", "mxfp4", {}),
        ("MixtralForCausalLM", "int8", {"save_original_format": False}),
        ("MixtralForCausalLM", "fp8", {"save_original_format": False}),
    ],
)
def test_renamed_layers_embeddings_and_experts(family, scheme, saving, tmp_path):
    model, logits = tiny(tmp_path / "model", family, **saving)
    checkpoint(scheme, tmp_path / "model", tmp_path / "small")
    error = (logits(loaded(tmp_path / "small", family)) - logits(model)).norm() / logits(model).norm()
    assert 0 < error < (0.2 if scheme == "mxfp4" else 0.04)
    stored = need("safetensors.torch").load_file(tmp_path / "small" / "model.safetensors")
    scales = [each.shape for name, each in stored.items() if "experts" in name and name.endswith("_scale")]
    assert sorted(shape[0] for shape in scales) == [96, 96, 160, 160, 160, 160] * ("Mixtral" in family)


@pytest.mark.parametrize(
    ("family", "scheme", "packed_loads"),
    [("Falcon", "int8", False), ("Mamba", "int8", False), ("Falcon", "fp8", True), ("Llama", "int8", True)],
)
@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
def test_a_model_that_transformers_must_dequantise_is_named(family, scheme, packed_loads, tmp_path, capsys):
    model, logits = tiny(tmp_path / "model", f"{family}ForCausalLM", {"hidden_size": 64})
    checkpoint(scheme, tmp_path / "model", tmp_path / "small")
    assert ("dequantize=True" not in capsys.readouterr().err) == packed_loads
    options = {}
    if not packed_loads:
        with pytest.raises(AttributeError, match="weight"):
            loaded(tmp_path / "small")
        options["quantization_config"] = need("transformers").CompressedTensorsConfig(dequantize=True)
    error = logits(loaded(tmp_path / "small", **options)) - logits(model)
    assert 0 < error.norm() < 0.04 * logits(model).norm()


def test_experts_that_transformers_would_fill_at_random_are_refused(tmp_path):
    tiny(tmp_path / "model", "Llama4ForCausalLM", {"intermediate_size_mlp": 64, "head_dim": 48})
    with pytest.raises(SystemExit, match=r"random weights in model.layers.0.feed_forward.experts"):
        checkpoint("int8", tmp_path / "model", tmp_path / "small", "--keep", "*experts*")


def test_a_group_divides_the_rows_and_kept_layers_are_ignored(tmp_path):
    tiny(tmp_path / "model", "LlamaForCausalLM")
    checkpoint("int4", tmp_path / "model", tmp_path / "small", "--keep", "*o_proj*")
    settings = json.loads((tmp_path / "small" / "config.json").read_text())["quantization_config"]
    assert settings["config_groups"]["group_0"]["weights"]["group_size"] == 32
    assert settings["ignore"] == ["model.layers.0.self_attn.o_proj", "lm_head"]
    loaded(tmp_path / "small")


def test_a_refused_model_leaves_nothing(tmp_path):
    torch, model = need("torch"), tiny(tmp_path / "model", "LlamaForCausalLM")[0]
    tiny(tmp_path / "experts", "MixtralForCausalLM")
    checkpoint("int8", tmp_path / "model", tmp_path / "done")
    model.model.layers[0].mlp.down_proj.weight.data[3, 4] = torch.inf
    model.save_pretrained(tmp_path / "infinite", max_shard_size="50KB")
    before = set(tmp_path.rglob("*"))
    for options, source, target, cause in [
        ("int4", "done", "new", "quantised already"),
        ("int4", "model", "done", "not an empty folder"),
        ("int4 --group 64", "model", "new", "groups of 64 do not divide the rows of"),
        ("mxfp4 --group 16", "model", "new", "has groups of 32"),
        ("int8 --keep lm", "model", "new", "matches no tensor"),
        ("int8 --keep *", "model", "new", "no linear layer"),
        ("int8 --keep *w1*", "experts", "new", "experts only quantised"),
        ("nvfp4", "experts", "new", "no experts in nvfp4"),
        *((scheme, "infinite", "new", "down_proj.weight holds an infinity") for scheme in ("int8", "nvfp4")),
        ("restore", "done", "new", "single file"),
    ]:
        with pytest.raises(SystemExit, match=cause):
            checkpoint(*options.split(), tmp_path / source, tmp_path / target)
        assert set(tmp_path.rglob("*")) == before


def test_a_model_comes_from_the_hub(sharded, tmp_path):
    checkpoint("int8", f"hf:{MODEL}", tmp_path / "smol.small")
    assert abs(loss_of(tmp_path / "smol.small")[0] - sharded[1][0]) < 0.05


def test_the_source_alone_says_whether_a_file_or_a_folder_is_written(tmp_path, monkeypatch):
    tiny(tmp_path / "model", "LlamaForCausalLM")
    hub = need("huggingface_hub")
    monkeypatch.setattr(hub, "snapshot_download", lambda name, **_: tmp_path / name.removeprefix("owner/"))
    monkeypatch.setattr(
        hub, "hf_hub_download", lambda name, file: tmp_path / name.removeprefix("owner/") / file
    )
    checkpoint("int8", "hf:owner/model", tmp_path / "folder.quantised")
    checkpoint("int8", "hf:owner/model/model.safetensors", tmp_path / "file")
    assert (tmp_path / "folder.quantised" / "config.json").is_file() and (tmp_path / "file").is_file()


@pytest.mark.parametrize("option", ["--group=4", "--keep=*"])
def test_restore_refuses_options_that_it_would_ignore(option, tmp_path, capsys):
    with pytest.raises(SystemExit):
        checkpoint("restore", tmp_path / "small", tmp_path / "back", option)
    assert "restore takes neither" in capsys.readouterr().err
