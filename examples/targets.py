"""Stages a conversion's target, which is checked first, replaces nothing, and appears only when complete."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from model_files import CONFIG

OTHER_FORMATS = ".bin", ".ckpt", ".gguf", ".npz", ".onnx", ".pt", ".pth"


def _check_name(target: Path, is_folder: bool) -> None:
    """Refuse a name that promises what will not be written."""
    suffix = target.suffix.lower()
    if suffix in OTHER_FORMATS:
        raise ValueError(f"{target} names a {suffix} file, and this program writes only safetensors")
    if is_folder and suffix == ".safetensors":
        raise ValueError(
            f"{target} names a file, but a model becomes a folder; for a file, give a file as the source"
        )


def _check_free(place: Path, is_folder: bool, ours: Path | None = None) -> None:
    """Refuse a place that holds anything other than `ours`."""
    if is_folder and place.is_dir():
        if others := [entry for entry in place.iterdir() if entry != ours]:
            raise ValueError(f"{place} is not an empty folder: it holds {min(others).name}")
    elif os.path.lexists(place):
        raise ValueError(f"{place} exists, and the result would replace it")


@contextlib.contextmanager
def staging(target: Path, is_folder: bool) -> Iterator[Path]:
    """Yield a path for a file or a folder, which becomes `target` if the block ends without error."""
    _check_name(target, is_folder)
    place = Path(os.path.realpath(target))  # A link stays, and what it points to is written.
    _check_free(place, is_folder)
    # An empty folder is filled from within, as it may be a mount point or the working directory.
    parent = place if place.is_dir() else place.parent
    if not parent.is_dir():
        raise ValueError(f"there is no folder {parent} to hold {place.name}")
    try:
        scratch = tempfile.TemporaryDirectory(dir=parent, prefix=".partial-")
    except OSError as error:
        raise ValueError(f"nothing can be written in {parent}: {error.strerror}") from None

    with scratch:
        staged = Path(scratch.name, "staged")
        yield staged
        _check_free(place, is_folder, ours=parent / staged.parent.name)  # Hours may have passed.
        if parent == place:
            # No loader takes the folder for a model until it has its config.
            for entry in sorted(staged.iterdir(), key=lambda entry: entry.name == CONFIG):
                entry.rename(place / entry.name)
        else:
            staged.rename(place)
