"""Reads and copies the files in a Transformers model's folder: its config, its weights and the rest."""

import fnmatch
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors_files import Tensors, read, refuse_lfs_pointer

CONFIG, INDEX, UNSHARDED = "config.json", "model.safetensors.index.json", "model.safetensors"
# These paths hold the same weights for other loaders, or what only training needs.
UNWANTED = (
    *("pytorch_model*", "tf_model*", "flax_model*", "consolidated*", "openvino_model*", "optimizer.pt"),
    *("*.gguf", "*.h5", "*.msgpack", "*.onnx", "*.onnx_data", "*.ot", "*.tflite"),
    *("checkpoint-*/*", "coreml/*", "metal/*", "onnx/*", "openvino/*", "original/*", "runs/*"),
)
# Beside the shards that are read, these are stale or of another type, and a loader might take them.
_OTHER_SHARDS = "model[-.]*.safetensors", "model.safetensors.index.*.json"
Shards = dict[str, tuple[dict[str, str], Tensors]]  # each file's metadata and tensors, by its name


def _read_json(path: Path) -> Any:
    refuse_lfs_pointer(path)
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON ({error})") from None


def read_config(folder: Path) -> dict[str, Any]:
    """Return a folder's config.json, or an empty dictionary if it has none."""
    return _read_json(folder / CONFIG) if (folder / CONFIG).exists() else {}


def read_shards(folder: Path) -> Shards:
    """Map a model's weights into memory. Like Transformers, this prefers a single file to an index."""
    if (folder / UNSHARDED).exists():
        return {UNSHARDED: read(folder / UNSHARDED)}
    if not (folder / INDEX).exists():
        if pickles := sorted(folder.glob("pytorch_model*.bin")):
            raise ValueError(
                f"its weights are only in {pickles[0].name}, and this program reads only safetensors; "
                "load the model in Transformers, and write it with save_pretrained"
            )
        raise ValueError(f"it has neither {UNSHARDED} nor {INDEX}, and this program reads only safetensors")
    index = _read_json(folder / INDEX)
    if "weight_map" not in index:
        raise ValueError(f"{INDEX} has no weight_map")
    files = sorted(set(index["weight_map"].values()))
    if outside := [file for file in files if (folder / file).parent != folder]:
        raise ValueError(f"{INDEX} names {outside[0]}, which is not in the folder")
    return {file: read(folder / file) for file in files}


def _visible_files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files in a folder and below it, without hidden ones, or models that were quantised into it.

    Links are followed, unless they lead back to a folder that holds them.
    """
    above = (*above, folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if not path.is_dir():
            yield path
            continue
        leads_back = any(parent.is_relative_to(path.resolve()) for parent in above)
        if not leads_back and "quantization_config" not in read_config(path):
            yield from _visible_files(path, above)


def copy_other_files(source: Path, target: Path, shards: Shards) -> None:
    """Copy all that goes with the weights, such as the tokenizer, the licence and pooling layers."""
    left_out = []
    for path in _visible_files(source):
        name = path.relative_to(source).as_posix()
        if name in (CONFIG, INDEX, *shards):
            continue
        if any(fnmatch.fnmatch(name, pattern) for pattern in (*UNWANTED, *_OTHER_SHARDS)):
            left_out.append(name)
            continue
        refuse_lfs_pointer(path)
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target / name)
    if left_out:
        print("left out:", ", ".join(left_out))
