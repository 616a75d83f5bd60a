"""Writes a Transformers model in the compressed-tensors format. Only linear layers and experts change."""

import json
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import vllm_limits
from architecture import Architecture, block_number
from compressed_format import SCHEMES, Block, quantised, settings, tensor_types
from model_files import CONFIG, INDEX, UNSHARDED, Shards, copy_other_files, read_config, read_shards
from safetensors_files import (
    FLOATS,
    StoredTensor,
    Tensors,
    finite_peak,
    progress,
    quantisable,
    report,
    size_of,
    writer,
)

Shapes = dict[str, list[int]]  # of the matrices to quantise, by their keys


def _all_tensors(shards: Shards) -> Tensors:
    return {key: tensor for _, tensors in shards.values() for key, tensor in tensors.items()}


def _matrix(tensors: Tensors, key: str) -> np.ndarray:
    dtype, shape, raw = tensors[key]
    return raw.view(FLOATS[dtype]).reshape(shape)


def _unstack(tensors: Tensors, names: list[str], model: Architecture) -> None:
    """Replace each tensor of stacked experts among `names` by one for each expert."""
    for key in [key for key in names if key in tensors and len(tensors[key].shape) == 3 and "expert" in key]:
        dtype, shape, raw = tensors.pop(key)
        experts = model.unstacked(key, shape)
        if not experts:
            raise ValueError(f"Transformers cannot load the experts in {key} quantised; pass --keep {key}")
        rows = raw.reshape(shape[0] * shape[1], -1)
        for name, span in experts.items():
            tensors[name] = StoredTensor(dtype, [len(span), shape[2]], rows[span.start : span.stop].ravel())


def _choose_matrices(shards: Shards, keep: list[str], model: Architecture) -> Shapes:
    """Return the matrices to quantise. Stacked experts among them are split, in `shards` too."""
    all_tensors = _all_tensors(shards)
    allowed = quantisable(all_tensors, keep)
    if kept := model.experts.intersection(all_tensors).difference(allowed):
        raise ValueError(f"Transformers loads experts only quantised, so {min(kept)} cannot be kept")
    for _, tensors in shards.values():
        _unstack(tensors, allowed, model)
    keys = model.experts.union(filter(model.layers.get, allowed))
    shapes = {key: tensor.shape for key, tensor in _all_tensors(shards).items() if key in keys}
    if not shapes:
        raise ValueError("it has no linear layer to quantise")
    return shapes


def _without_odd_layers(shapes: Shapes, model: Architecture) -> Shapes:
    """Leave out the layers whose rows none of vLLM's groups divides, unless the model cannot do without.

    One such layer, often in a vision tower, would otherwise give the whole model a smaller group.
    """
    odd = {key for key, (_, columns) in shapes.items() if columns % min(vllm_limits.GROUPS)}
    if not odd or len(odd) == len(shapes) or odd & model.experts:
        return shapes
    print(f"keeping {len(odd)} matrices whose rows no group of {min(vllm_limits.GROUPS)} divides: {min(odd)}")
    return {key: shape for key, shape in shapes.items() if key not in odd}


def _choose_block(scheme: str, group: int | None, shapes: Shapes) -> Block:
    """Return the rows and columns that share a scale, throughout the model."""
    fixed = SCHEMES[scheme].group
    if fixed and group not in (None, fixed):
        raise ValueError(f"{scheme} has groups of {fixed}, not {group}")
    group = fixed or group
    if scheme == "int4" and group is None:
        sizes = (n for n in (128, 64, 32, 16, 8) if not any(columns % n for _, columns in shapes.values()))
        group = next(sizes, None)
    if group is None:
        return 1, -1
    if scheme == "fp8":
        return group, group
    for key, (_, columns) in shapes.items():
        if columns % group:
            raise ValueError(
                f"groups of {group} do not divide the rows of {columns} in {key}; pass --keep {key}"
            )
    return 1, group


def _ignored_layers(tensors: Tensors, shapes: Shapes, model: Architecture) -> list[str]:
    """Name all that a loader could take for a linear layer, and that is not quantised.

    Transformers looks for its own names, and vLLM for those in the files. vLLM also counts routers and
    experts as linear layers, and asks about a block's experts by a name such as layers.3.mlp.experts.0.w1.
    """
    done = {model.layers.get(key) for key in shapes}
    names = [layer for layer in model.linear if layer not in done]
    for key, (_, shape, _) in tensors.items():
        if key.endswith(".weight") and len(shape) == 2 and key not in shapes and key not in model.embeddings:
            names.append(key.removesuffix(".weight"))
    if blocks := {block_number(key) for key in tensors if key in model.stacked_experts} - {None}:
        names.append(rf"re:.*\.({'|'.join(sorted(blocks, key=int))})\.(.*\.)?experts\..*")
    return list(dict.fromkeys(names))


def _shared_peaks(tensors: Tensors, shapes: Shapes) -> dict[str, float]:
    """Return the magnitude that sets each matrix's global scale in nvfp4.

    vLLM joins layers that read one input, such as q, k and v, and keeps one global scale for them all. Which
    it joins depends on the model, so all the layers of a module that have rows of one length share a scale.
    """
    siblings = defaultdict(list)
    for key, (_, columns) in shapes.items():
        module = key.rsplit(".", 2)[0]
        siblings[module, columns].append(key)
    peaks = {}
    for keys in siblings.values():
        peaks |= dict.fromkeys(keys, max(finite_peak(key, _matrix(tensors, key)) for key in keys))
    return peaks


def _contents(
    tensors: Tensors, shapes: Shapes, scheme: str, block: Block
) -> dict[str, tuple[str, list[int]]]:
    """Return the type and shape of each tensor that a shard holds once it is quantised."""
    contents = {}
    for key, (dtype, shape, _) in tensors.items():
        if key in shapes:
            for suffix, type_and_shape in tensor_types(scheme, block, dtype, shape).items():
                contents[key + suffix] = type_and_shape
        else:
            contents[key] = dtype, shape
    return contents


def _write_shards(folder: Path, shards: Shards, shapes: Shapes, scheme: str, block: Block) -> None:
    """Write each file of weights under its old name, and an index if there was one."""
    all_tensors = _all_tensors(shards)
    weight_map = {}
    total_size = 0
    peaks = _shared_peaks(all_tensors, shapes) if scheme == "nvfp4" else {}
    with progress(all_tensors) as bar:
        for file, (metadata, tensors) in shards.items():
            contents = _contents(tensors, shapes, scheme, block)
            with writer(folder / file, {"format": "pt"} | metadata, contents) as write:
                for key, (_, shape, raw) in tensors.items():
                    arrays = {"": raw}
                    if key in shapes:
                        weight = _matrix(tensors, key)
                        arrays, values = quantised(scheme, block, weight, peaks.get(key))
                        report(key, shape, weight, values)
                    for suffix, array in arrays.items():
                        write(key + suffix, array)
                    bar.update(raw.size)
            weight_map |= dict.fromkeys(contents, file)
            total_size += sum(size_of(dtype, shape) for dtype, shape in contents.values())
    if UNSHARDED not in shards:
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")
    share = sum(all_tensors[key].raw.size for key in shapes) / bar.total
    print(f"quantised {len(shapes)} matrices, which were {share:.0%} of the bytes")


def convert(source: Path, target: Path, scheme: str, group: int | None, keep: list[str]) -> None:
    """Write the model in `source` to the new folder `target`."""
    shards, config = read_shards(source), read_config(source)
    if "quantization_config" in config or any("tilewise" in metadata for metadata, _ in shards.values()):
        raise ValueError("it is quantised already")
    model = Architecture(source)
    shapes = _choose_matrices(shards, keep, model)
    if model.experts.intersection(shapes) and (scheme == "nvfp4" or (scheme == "fp8" and group)):
        raise ValueError("Transformers loads no experts in nvfp4, or in blocks of fp8")
    if scheme == "int4" and group is None:
        shapes = _without_odd_layers(shapes, model)
    block = _choose_block(scheme, group, shapes)
    tensors = _all_tensors(shards)
    config["quantization_config"] = settings(scheme, block, _ignored_layers(tensors, shapes, model))
    objections = vllm_limits.objections(scheme, block, tensors, shapes, model.hidden_size)
    if scheme != "fp8" and not model.loads_packed(shapes):
        objections.append(
            "Transformers will load this model only with "
            "quantization_config=CompressedTensorsConfig(dequantize=True); fp8 needs no such option"
        )
    warnings = "".join(f"warning: {objection}\n" for objection in objections)

    sys.stderr.write(warnings)
    target.mkdir()
    copy_other_files(source, target, shards)
    _write_shards(target, shards, shapes, scheme, block)
    (target / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    sys.stderr.write(warnings)  # The lines for the tensors have pushed the first copy off the screen.
