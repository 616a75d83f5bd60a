"""Writes a Transformers model in the compressed-tensors format. Linear layers and experts change."""

import json
import shutil
from typing import NamedTuple

import numpy as np
from safetensors_files import FLOATS, progress, read, report, size_of, staging, wanted, writer

import tilewise as tw

INDEX, WHOLE = "model.safetensors.index.json", "model.safetensors"
BESIDE = "*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "LICENSE*"  # the tokenizer and its kin


class Scheme(NamedTuple):
    format: str
    codes: str  # Tilewise's type
    scales: str | None = None  # their type in the file, if not the weight's
    group: int | None = None  # if the format fixes it


SCHEMES = {
    "int8": Scheme("pack-quantized", "s8"),
    "int4": Scheme("pack-quantized", "s4"),
    "fp8": Scheme("float-quantized", "f8_e4m3"),
    "mxfp4": Scheme("mxfp4-pack-quantized", "f4_e2m1", "U8", 32),
    "nvfp4": Scheme("nvfp4-pack-quantized", "f4_e2m1", "F8_E4M3", 16),
}


def block_for(name, group, shapes):
    """One block serves the whole model. -1 is a whole row."""
    scheme = SCHEMES[name]
    if scheme.group and group not in (None, scheme.group):
        raise ValueError(f"{name} has groups of {scheme.group}, not {group}")
    group = scheme.group or group
    if name == "int4" and group is None:
        sizes = (n for n in (128, 64, 32, 16, 8) if not any(columns % n for _, columns in shapes.values()))
        group = next(sizes, None)
    for key, (_, columns) in shapes.items():
        if group and name != "fp8" and columns % group:
            raise ValueError(
                f"groups of {group} do not divide the rows of {columns} in {key}; pass --keep {key}"
            )
    return (group if name == "fp8" else 1, group) if group else (1, -1)


def settings(name, block, ignored):
    """What config.json gains."""
    scheme = SCHEMES[name]
    weights = {
        "num_bits": 8 if "8" in name else 4,
        "type": "int" if "int" in name else "float",
        "symmetric": True,
    }
    if block[1] < 0:
        weights |= {"strategy": "channel"}
    elif name == "fp8":
        weights |= {"strategy": "block", "block_structure": block}
    else:
        weights |= {"strategy": "tensor_group" if name == "nvfp4" else "group", "group_size": block[1]}
    if scheme.scales:
        weights["scale_dtype"] = "torch.uint8" if name == "mxfp4" else "torch.float8_e4m3fn"
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": scheme.format,
        "config_groups": {"group_0": {"targets": ["Linear"], "format": scheme.format, "weights": weights}},
        "ignore": ignored,
    }


def parts(name, block, dtype, shape):
    """The type and shape of each tensor that stands for a weight, by what it adds to the weight's name."""
    scheme, (rows, columns) = SCHEMES[name], shape
    grid = [-(-rows // block[0]), -(-columns // block[1]) if block[1] > 0 else 1]
    found = {"_scale": (scheme.scales or dtype, grid)}
    if name == "fp8":
        return found | {"": ("F8_E4M3", shape)}
    if "int" in name:
        return found | {"_packed": ("I32", [rows, -(-columns * int(name[-1]) // 32)]), "_shape": ("I64", [2])}
    found["_packed"] = "U8", [rows, columns // 2]
    return found | ({"_global_scale": ("F32", [1])} if name == "nvfp4" else {})


@tw.fuse
def _nvfp4(weight, lift):
    return tw.quantize_dynamic(weight * lift, block=(16,), dtype="f4_e2m1", scale_dtype="f8_e4m3")[:2]


def quantised(name, block, weight):
    """The tensors of `parts`, and the values that they stand for."""
    if name == "nvfp4":  # one factor lifts the blocks' scales into the range of fp8
        peak = float(tw.reduce("absmax", weight, dtype="f32"))
        lift = np.float32([min(448 * 6 / peak, 2.0**100) if peak else 1])
        codes, scales = _nvfp4(weight, lift)
        values = tw.dequantize(codes, tw.binary("div", scales, lift, dtype="f32"), block=block).numpy()
        return {"_packed": codes.as_bytes().numpy(), "_scale": scales, "_global_scale": lift}, values
    # Readers multiply in the weight's type. A scale that was rounded up to it never clips.
    options = (
        {"scale_dtype": "e8m0"} if name == "mxfp4" else {"scale_dtype": weight.dtype, "scale_rounding": "up"}
    )
    codes, scales, _ = tw.quantize_dynamic(
        weight, block=block, dtype=SCHEMES[name].codes, layout="ab", **options
    )
    values = np.asarray(tw.dequantize(codes, scales, block=block))
    if "int" not in name:
        stored = {"": codes} if name == "fp8" else {"_packed": codes.as_bytes().numpy()}
        return {"_scale": scales} | stored, values
    # Each row is whole 32-bit words of unsigned codes.
    (rows, columns), bits = weight.shape, int(name[-1])
    words = np.zeros((rows, -(-columns * bits // 32)), np.int32)
    desc = tw.MemoryDesc(weight.shape, f"u{bits}", strides=(words.shape[1] * 32 // bits, 1))
    tw.binary("add", codes, 1 << bits - 1, out=tw.engine().create_memory(desc, words))
    return {"_packed": words, "_scale": scales, "_shape": np.int64(weight.shape)}, values


def _shards(source):
    if (source / WHOLE).exists() or not (source / INDEX).exists():  # as Transformers chooses
        return {WHOLE: read(source / WHOLE)}
    files = sorted(set(json.loads((source / INDEX).read_text())["weight_map"].values()))
    if outside := [file for file in files if (source / file).parent != source]:
        raise ValueError(f"{INDEX} names {outside[0]}, which is not in the folder")
    return {file: read(source / file) for file in files}


def _unstack(tensors, names, model):
    """Replace each tensor of stacked experts among `names` by one for each expert."""
    for key in [key for key in names if key in tensors and len(tensors[key][1]) == 3 and "expert" in key]:
        dtype, shape, raw = tensors.pop(key)
        if not (experts := model.unstacked(key, shape)):
            raise ValueError(f"Transformers cannot load the experts in {key} quantised; pass --keep {key}")
        rows = raw.reshape(shape[0] * shape[1], -1)
        tensors |= {
            name: (dtype, [len(at), shape[2]], rows[at.start : at.stop].ravel())
            for name, at in experts.items()
        }


def _chosen(shards, keep, model):
    """The shape of each matrix to quantise."""
    every = {key: tensor for _, tensors in shards.values() for key, tensor in tensors.items()}
    allowed = wanted(every, keep)
    if kept := model.experts.intersection(every).difference(allowed):
        raise ValueError(f"Transformers loads experts only quantised, so {min(kept)} cannot be kept")
    for _, tensors in shards.values():
        _unstack(tensors, allowed, model)
    names = model.experts.union(filter(model.layers.get, allowed))
    return {key: each[1] for _, tensors in shards.values() for key, each in tensors.items() if key in names}


def convert(source, target, name, group, keep):
    from architecture import Architecture  # it needs Transformers, which single files do without

    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ValueError(f"{target} exists, and is not an empty folder")
    config, shards = json.loads((source / "config.json").read_text()), _shards(source)
    if "quantization_config" in config or any("tilewise" in metadata for metadata, _ in shards.values()):
        raise ValueError("it is quantised already")
    if not (shapes := _chosen(shards, keep, model := Architecture(source))):
        raise ValueError("it has no linear layer to quantise")
    if model.experts.intersection(shapes) and (name == "nvfp4" or (name == "fp8" and group)):
        raise ValueError("Transformers loads no experts in nvfp4, or in blocks of fp8")
    every = {key: tensor for _, tensors in shards.values() for key, tensor in tensors.items()}
    block, done, files, total = block_for(name, group, shapes), set(map(model.layers.get, shapes)), {}, 0
    config["quantization_config"] = settings(
        name, block, [layer for layer in model.linear if layer not in done]
    )

    with staging(target) as folder, progress(every) as bar:
        folder.mkdir()
        for file, (metadata, tensors) in shards.items():
            contents = {}
            for key, (dtype, shape, _) in tensors.items():
                own = parts(name, block, dtype, shape) if key in shapes else {"": (dtype, shape)}
                contents |= {key + suffix: part for suffix, part in own.items()}
            with writer(folder / file, {"format": "pt"} | metadata, contents) as write:
                for key, (dtype, shape, raw) in tensors.items():
                    arrays = {"": raw}
                    if key in shapes:
                        weight = raw.view(FLOATS[dtype]).reshape(shape)
                        arrays, values = quantised(name, block, weight)
                        report(key, shape, weight, values)
                    for suffix, array in arrays.items():
                        write(key + suffix, array)
                    bar.update(raw.size)
            files |= dict.fromkeys(contents, file)
            total += sum(size_of(*part) for part in contents.values())
        for path in {path for pattern in BESIDE for path in source.glob(pattern) if path.is_file()}:
            if not path.name.endswith(".index.json"):
                shutil.copyfile(path, folder / path.name)
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        if WHOLE not in shards:
            index = {"metadata": {"total_size": total}, "weight_map": files}
            (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")
    share = sum(every[key][2].size for key in shapes) / bar.total
    print(f"quantised {len(shapes)} matrices, which were {share:.0%} of the bytes")
