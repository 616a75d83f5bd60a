"""Quantise a checkpoint, a tensor at a time. Nothing is left half-written.

A Transformers model, sharded or not, becomes a compressed-tensors model, with its config and tokenizer:

    checkpoint.py int4 hf:HuggingFaceTB/SmolLM2-135M-Instruct smol-int4

Any one safetensors file becomes a file in int8, int4 or fp8, which only `restore` reads:

    checkpoint.py int8 hf:timm/resnet18.a1_in1k small.safetensors
    checkpoint.py restore small.safetensors back.safetensors
"""

import argparse
import json
import signal
import sys
from pathlib import Path

import model_folder
import safetensors
import single_file

import tilewise as tw


def located(source, target, action):
    """A repository is taken whole if it holds a Transformers model and the target is no file's name."""
    if not source.startswith("hf:"):
        return Path(source)
    from huggingface_hub import hf_hub_download, snapshot_download

    name = source.removeprefix("hf:")
    if not (action == "restore" or target.is_file() or (target.suffix[1:].isalpha() and not target.is_dir())):
        folder = Path(snapshot_download(name, allow_patterns=list(model_folder.BESIDE)))
        config = folder / "config.json"
        if config.exists() and "model_type" in json.loads(config.read_text()):
            return Path(snapshot_download(name, allow_patterns=[*model_folder.BESIDE, "model*.safetensors"]))
    return Path(hf_hub_download(name, model_folder.WHOLE))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("action", choices=[*model_folder.SCHEMES, "restore"])
    add("source", help="a model's folder, a safetensors file, or hf:REPOSITORY on Hugging Face")
    add("target", type=Path)
    add("--group", type=int, metavar="N", help="values that share a scale, or the side of fp8's blocks")
    add("--keep", action="append", default=[], metavar="GLOB", help="copy these tensors as they are")
    args = parser.parse_args()
    if args.group is not None and args.group < 1:
        parser.error("--group must be at least 1")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # unwinding removes what is partial
    try:
        source = located(args.source, args.target, args.action)
        if args.target.exists() and source.exists() and args.target.samefile(source):
            raise ValueError("the target would replace it")
        if args.action == "restore" and source.is_dir():
            raise ValueError("restore takes a single file; Transformers reads a folder as it is")
        if args.action == "restore":
            single_file.restore(source, args.target)
        elif source.is_dir():
            model_folder.convert(source, args.target, args.action, args.group, args.keep)
        else:
            single_file.quantise(source, args.target, args.action, args.group or 128, args.keep)
    except (ImportError, OSError, ValueError, safetensors.SafetensorError, tw.Error) as error:
        sys.exit(f"cannot convert {args.source}: {error}")
    written = args.target.iterdir() if args.target.is_dir() else [args.target]
    print(f"wrote {args.target}, {sum(path.stat().st_size for path in written) / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
