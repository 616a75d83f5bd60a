"""Quantise a checkpoint, a tensor at a time. Nothing is replaced, and nothing is left half-written.

A Transformers model, sharded or not, becomes a compressed-tensors model, with its config and tokenizer:

    checkpoint.py int4 hf:HuggingFaceTB/SmolLM2-135M-Instruct smol-int4

Any one safetensors file becomes a file in int8, int4 or fp8, which only `restore` reads:

    checkpoint.py int8 hf:timm/resnet18.a1_in1k/model.safetensors small.safetensors
    checkpoint.py restore small.safetensors back.safetensors
"""

import argparse
import signal
import sys
from pathlib import Path

import single_file
from compressed_format import SCHEMES
from model_files import CONFIG, UNSHARDED, UNWANTED, read_config
from targets import staging

import tilewise as tw


def split_hub_name(source: str) -> tuple[str, str]:
    """Split hf:OWNER/NAME/FILE into the repository and the file, which may be empty."""
    words = source.removeprefix("hf:").rstrip("/").split("/")
    return "/".join(words[:2]), "/".join(words[2:])


def is_model(source: str, action: str) -> bool:
    """Tell whether the source is a model's folder rather than a single file. No weights are downloaded."""
    if source.startswith("hf:"):
        from huggingface_hub import snapshot_download

        repository, file = split_hub_name(source)
        if file or action == "restore":
            return False
        return "model_type" in read_config(Path(snapshot_download(repository, allow_patterns=[CONFIG])))
    if not Path(source).exists():
        raise ValueError("there is no such file or folder; a name on Hugging Face starts with hf:")
    if not Path(source).is_dir():
        return False
    if action == "restore":
        raise ValueError("restore takes a single file; Transformers reads a folder as it is")
    if not read_config(Path(source)):
        raise ValueError(f"it has no {CONFIG}; give a Transformers model's folder, or one safetensors file")
    return True


def local_path(source: str, whole_model: bool) -> Path:
    """Return the source's path on this machine, after downloading it if it is on Hugging Face."""
    if not source.startswith("hf:"):
        return Path(source)
    from huggingface_hub import hf_hub_download, snapshot_download

    repository, file = split_hub_name(source)
    if whole_model:
        return Path(snapshot_download(repository, ignore_patterns=[".*", *UNWANTED]))
    return Path(hf_hub_download(repository, file or UNSHARDED))


def unwind_on_signals() -> None:
    """Turn a request to stop into an exit, which removes what is partial as it unwinds."""

    def stop(number: int, _frame: object) -> None:
        if not isinstance(sys.exception(), SystemExit):  # A second signal must not cut the removal short.
            sys.exit(f"stopped by {signal.Signals(number).name}")

    for number in signal.Signals:
        # Windows has no SIGHUP, and under nohup it has to stay ignored.
        if number.name in ("SIGHUP", "SIGTERM") and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, stop)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("action", choices=[*SCHEMES, "restore"])
    add("source", help="a model's folder, a safetensors file, or hf:OWNER/NAME[/FILE] on Hugging Face")
    add("target", type=Path, help="a new file for a file; a new or empty folder for a model")
    add("--group", type=int, metavar="N", help="values that share a scale, or the side of fp8's blocks")
    add("--keep", action="append", default=[], metavar="GLOB", help="copy these tensors as they are")
    args = parser.parse_args()
    if args.group is not None and args.group < 1:
        parser.error("--group must be at least 1")
    if args.action == "restore" and (args.group or args.keep):
        parser.error("restore takes neither --group nor --keep; the file records how it was quantised")
    return args


def convert(args: argparse.Namespace) -> None:
    """Check the target, download the source if need be, and write the result."""
    whole_model = is_model(args.source, args.action)
    with staging(args.target, is_folder=whole_model) as target:
        source = local_path(args.source, whole_model)
        if whole_model:
            import model_folder  # It needs Transformers, which single files do without.

            model_folder.convert(source, target, args.action, args.group, args.keep)
        elif args.action == "restore":
            single_file.restore(source, target)
        else:
            single_file.quantise(source, target, args.action, args.group, args.keep)


def main() -> None:
    args = parse_arguments()
    unwind_on_signals()
    try:
        convert(args)
    except (ImportError, OSError, ValueError, tw.Error) as error:
        sys.exit(f"cannot convert {args.source}: {error}")
    written = args.target.rglob("*") if args.target.is_dir() else [args.target]
    size = sum(path.stat().st_size for path in written if path.is_file())
    print(f"wrote {args.target}, {size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
